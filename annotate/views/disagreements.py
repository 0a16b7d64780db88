"""Making a project of the stored requests on which the arms of a rollout disagree."""

from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from annotate import actions
from annotate.models import Project
from webapp.accounts.access import Request, Role, requires
from webapp.catalog.models import Deployment


@requires(Role.ADMIN)
@require_POST
def rank_disagreements(request: Request, pk: int) -> HttpResponse:
    """A candidate has one project, to which a later click adds the new cases."""
    from webapp.deployments.replies import freeze_disagreements

    deployment = get_object_or_404(Deployment, pk=pk)
    version = freeze_disagreements(deployment, request.user)
    name = f"{deployment.name[:60]}: disagreements of revision {deployment.candidate and deployment.candidate.number}"
    with transaction.atomic():
        project = Project.objects.filter(name=name).first() or actions.save_project(
            Project(name=name), user=request.user
        )
        actions.add_tasks(project, str(version), {"version": version.pk}, user=request.user)
    return redirect(project)
