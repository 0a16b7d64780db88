"""The generation form, and the preview that leads to the whole job. pydantic is imported where a view needs it."""

from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.views.decorators.http import require_http_methods, require_POST

from training.records import from_json
from webapp.accounts.access import Request, Role, requires
from webapp.datasets.models import Version
from webapp.documents.models import Collection
from webapp.generation import actions
from webapp.http.forms import report_errors_on
from webapp.jobs.models import Job

DEFAULT_COUNT = 200


@require_http_methods(["GET", "POST"])
@requires(Role.ADMIN)
def start_preview(request: Request) -> HttpResponse:
    """`?job=` fills the form with an earlier job's options, and `?collection=` selects a collection."""
    from webapp.generation.forms import GenerateForm

    initial = {"count": DEFAULT_COUNT, "collection": request.GET.get("collection", "")}
    job_id = request.GET.get("job", "")[:18]
    if job_id.isdecimal():
        initial = get_object_or_404(Job, pk=job_id, kind=actions.JOB_KIND).get_options(GenerateForm.schema).model_dump()
        initial["rubric"] = str(initial["rubric"]).partition("@")[0]
    form = GenerateForm(request.POST) if request.method == "POST" else GenerateForm(initial=initial)
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.start_generation(form.get_options(preview=True), request.user))
    return render(request, "generation/form.html", {"form": form})


@require_POST
@requires(Role.ADMIN)
def confirm_preview(request: Request, pk: int) -> HttpResponse:
    from webapp.generation.options import GenerateOptions

    options = get_object_or_404(Job, pk=pk, kind=actions.JOB_KIND).get_options(GenerateOptions)
    return redirect(actions.start_generation(options.model_copy(update={"preview": False}), request.user))


def render_job_result(request: Request, job: Job) -> str:
    if job.kind != actions.JOB_KIND or job.status != Job.Status.DONE:
        return ""
    from webapp.generation.options import GenerateOptions

    options, result = job.get_options(GenerateOptions), job.result
    if not options.preview:
        version = Version.objects.published().filter(pk=result["version_id"]).first()
        return render_to_string("datasets/_job.html", {"version": version, "result": result})
    context = {"job": job, "options": options, "tokens": result["estimated_tokens"], "dropped": result["dropped"]}
    records = [from_json(data) for data in result["preview"]]
    return render_to_string("generation/_preview.html", context | {"records": records}, request)


def render_collection_button(request: Request, collection: Collection) -> str:
    return render_to_string("generation/_button.html", {"collection": collection}) if collection.passage_count else ""
