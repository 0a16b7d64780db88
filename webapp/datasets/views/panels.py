"""What this app shows on pages that it does not own."""

from django.http import HttpRequest
from django.template.loader import render_to_string

from webapp.datasets.models import Version
from webapp.datasets.uploads import Upload
from webapp.http.pages import format_count
from webapp.jobs.models import Job


def render_job_result(request: HttpRequest, job: Job) -> str:
    if job.status != Job.Status.DONE:
        return ""
    if job.kind == "dataset-download":
        return render_to_string("datasets/_job.html", {"upload": Upload(**job.result["upload"])})
    if job.kind in ("dataset-import", "dataset-derive", "feedback-freeze"):
        version = Version.objects.published().filter(pk=job.result["version_id"]).first()
        return render_to_string("datasets/_job.html", {"version": version, "result": job.result})
    return ""


def format_version_count() -> str:
    return format_count(Version.objects.published().count(), "version")
