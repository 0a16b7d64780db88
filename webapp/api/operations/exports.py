"""Taking a model away: as a download, or pushed to the Hugging Face Hub."""

from django.http import HttpResponseBase

from webapp.accounts.access import Request
from webapp.api.routing import JobOut, Router
from webapp.catalog import actions
from webapp.catalog.options import ExportOptions
from webapp.catalog.views import download
from webapp.jobs.models import Job

router = Router()


@router.post("", response={201: JobOut})
def export_model(request: Request, body: ExportOptions) -> Job:
    return actions.start_export(body, request.user)


@router.get("/{int:job}")
def download_export(request: Request, job: int) -> HttpResponseBase:
    """The ZIP file that a finished export job made."""
    return download(request, job)
