from django.db.models import F
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from webapp.accounts.access import Request, Role, requires
from webapp.http.pages import paginate
from webapp.jobs import actions
from webapp.jobs.kinds import KINDS
from webapp.jobs.models import Job


@requires(Role.ADMIN)
def list_jobs(request: Request) -> HttpResponse:
    jobs = Job.objects.select_related("user").defer("params", "state", "result").order_by("-pk")
    page = paginate(request, jobs.annotate(no_model_reason=F("result__reason")))
    return render(request, "jobs/list.html", {"page": page, "live": any(job.active for job in page)})


@requires(Role.ADMIN)
def show_job(request: Request, pk: int) -> HttpResponse:
    job = get_object_or_404(Job.objects.select_related("after", "user"), pk=pk)
    context = {
        "job": job,
        "waiting": actions.describe_wait_reason(job),
        "lines": list(job.lines.order_by("-pk")[:200])[::-1],
        "navigation_path": reverse(KINDS[job.kind].list_page) if job.kind in KINDS else "",
    }
    return render(request, "jobs/_live.html" if request.htmx else "jobs/detail.html", context)


@requires(Role.ADMIN)
@require_POST
def cancel(request: Request, pk: int) -> HttpResponse:
    job = get_object_or_404(Job, pk=pk)
    actions.cancel(job)
    return redirect(job)


@requires(Role.ADMIN)
@require_POST
def resume(request: Request, pk: int) -> HttpResponse:
    job = get_object_or_404(Job, pk=pk)
    actions.resume(job)
    return redirect(job)
