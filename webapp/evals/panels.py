"""What other apps' pages show of benchmarks."""

from django.http import HttpRequest
from django.template.loader import render_to_string

from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets.models import DatasetKind, Version
from webapp.evals.forms import SuiteForm
from webapp.evals.models import Evaluation
from webapp.http import pages
from webapp.jobs.models import Job

MAX_RUNS = 40


def render_model_panel(request: HttpRequest, model: LanguageModel) -> str:
    if model.kind == Kind.ENCODER:
        return ""
    runs = model.evaluations.current().order_by("-regressed", "-pk")[:MAX_RUNS]
    form = SuiteForm(initial={"suite": "held-out" if model.method else "repeat"}, auto_id="suite_%s")
    return render_to_string("evals/_model.html", {"model": model, "runs": runs, "form": form}, request)


def render_job_panel(request: HttpRequest, job: Job) -> str:
    runs = list(job.evaluations.select_related("model", "job").order_by("pk"))
    return render_to_string("evals/_runs.html", {"runs": runs, "with_model": True}) if runs else ""


def render_version_panel(request: HttpRequest, version: Version) -> str:
    task = {"preferences": "preferences", "text": "bits_per_byte"}.get(version.kind, "rubric")
    if version.is_test_set and version.kind != DatasetKind.TEXT:
        task = "rubric"
    return render_to_string("evals/_version.html", {"version": version, "task": task}, request)


def describe_result_count() -> str:
    return pages.format_count(Evaluation.objects.current().count(), "result")
