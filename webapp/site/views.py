"""Pages that belong to no app."""

from typing import Any

from django.conf import settings
from django.db import connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.utils.crypto import constant_time_compare
from django.utils.module_loading import import_string
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from webapp.accounts.access import Request, Role, public, requires
from webapp.http.metrics import REGISTRY
from webapp.http.pages import STEPS
from webapp.jobs.models import Job
from webapp.site import health
from webapp.storage import files

OVERVIEW_PATHS = {
    "rules": ("Teach it your rules", "Write down what a reply must do, and get a small model that does it."),
    "hosted": (
        "Replace a hosted model",
        "Keep one name while your own model takes over its traffic, and can give it back.",
    ),
    "ranking": (
        "Teach it your preferences",
        "Rank a model’s answers, tune it on the rankings, and see whether it got better.",
    ),
}


@requires(Role.USER)
def start(request: Request) -> HttpResponse:
    return redirect("overview" if request.user.is_admin else "chat:new")


@requires(Role.ADMIN)
def overview(request: Request) -> HttpResponse:
    context = {
        "paths": [path for path in map(_describe_path, OVERVIEW_PATHS) if path["steps"]],
        "jobs": Job.objects.filter(status__in=Job.ACTIVE).order_by("pk")[:8],
    }
    return render(request, "overview.html", context)


def _describe_path(name: str) -> dict[str, Any]:
    steps = [(step, import_string(step.achieved)()) for step in sorted(STEPS) if step.path == name]
    title, about = OVERVIEW_PATHS[name]
    next_step = next((step for step, achieved in steps if not achieved), None)
    return {"name": name, "title": title, "about": about, "steps": steps, "next": next_step}


@requires(Role.ADMIN)
def status(request: Request) -> HttpResponse:
    services = {
        "Database": connection.display_name,
        "Broker": {"sqla+sqlite": "SQLite", "redis": "Redis", "amqp": "RabbitMQ"}.get(
            scheme := settings.BROKER_URL.partition(":")[0], scheme
        ),
        "Live updates": "Redis" if settings.REDIS_URL else "In this process",
        "Files": "This disk" if files.is_local() else "S3",
    }
    return render(request, "status.html", health.collect_status() | {"services": services, "home": settings.HOME})


@public
def healthz(request: HttpRequest) -> HttpResponse:
    """Whether this process can serve pages. A database that does not answer makes it 503."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    return JsonResponse({"status": "ok"})


@public
def metrics(request: HttpRequest) -> HttpResponse:
    token = settings.METRICS_TOKEN
    if not token or not constant_time_compare(request.headers.get("Authorization", ""), f"Bearer {token}"):
        return HttpResponse("Set METRICS_TOKEN, and send it as a bearer token.", status=401, content_type="text/plain")
    return HttpResponse(generate_latest(REGISTRY), content_type=CONTENT_TYPE_LATEST)
