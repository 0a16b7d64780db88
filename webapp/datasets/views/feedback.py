"""Reviewing what people shared, and freezing it. Liked and disliked answers are reviewed in annotation queues."""

from collections import Counter

from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.datasets import sharing
from webapp.datasets.forms import FeedbackForm
from webapp.datasets.models import SharedExchange
from webapp.datasets.views.display import build_record_context
from webapp.http.pages import paginate
from webapp.jobs import actions as jobs

Kind, Status = SharedExchange.Kind, SharedExchange.Status
REVIEWED_HERE = (Kind.REWRITTEN, Kind.PICKED, Kind.ARENA)


@requires(Role.ADMIN)
def show_feedback(request: Request) -> HttpResponse:
    groups = SharedExchange.objects.values_list("status", "kind").annotate(Count("pk")).order_by()
    counts = Counter({(status, kind): count for status, kind, count in groups})
    form = FeedbackForm(request.POST or None, {kind: counts[Status.APPROVED, kind] for kind in Kind})
    if form.is_valid():
        statuses = [Status.APPROVED] + [Status.PENDING] * form.cleaned_data["unreviewed"]
        if any(counts[status, kind] for status in statuses for kind in form.cleaned_data["kinds"]):
            title = f"Freeze {form.cleaned_data['name']}"
            return redirect(jobs.submit("feedback-freeze", title, form.get_options(), user=request.user))
        form.add_error("kinds", "No exchange of these kinds has been approved yet.")
    status = request.GET.get("status", "")
    status = status if status in Status.values else Status.PENDING
    # Paging over ids alone keeps the sort inside the index.
    ids = (
        SharedExchange.objects.filter(status=status, kind__in=REVIEWED_HERE)
        .order_by("-pk")
        .values_list("pk", flat=True)
    )
    page = paginate(request, ids, 10)
    exchanges = SharedExchange.objects.filter(pk__in=list(page)).order_by("-pk")
    context = {
        "form": form,
        "status": status,
        "tabs": [(tab_status, sum(counts[tab_status, kind] for kind in REVIEWED_HERE)) for tab_status in Status],
        "for_annotators": counts[Status.PENDING, Kind.LIKED] + counts[Status.PENDING, Kind.DISLIKED],
        "page": page,
        "exchanges": [(exchange, build_record_context(exchange.record, clip=False)) for exchange in exchanges],
    }
    return render(request, "datasets/feedback.html", context)


@requires(Role.ADMIN)
@require_POST
def review(request: Request) -> HttpResponse:
    """`approve` or `reject` names one exchange. `approve_until` takes all that were pending when the page was drawn."""
    verb = next((verb for verb in ("approve", "reject", "approve_until") if verb in request.POST), "")
    number = request.POST.get(verb, "")
    if not number.isdecimal() or len(number) > 18:
        raise Refused("Say which exchange to approve or reject.")
    if verb == "approve_until":
        sharing.approve_pending(REVIEWED_HERE, request.user, until=int(number))
    else:
        sharing.review(int(number), request.user, approve=verb == "approve")
    return redirect(f"{reverse('datasets:feedback')}?{request.GET.urlencode()}")
