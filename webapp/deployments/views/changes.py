"""The forms and buttons that change a deployment. Schemas are imported on use, to keep start-up light."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.catalog.models import Deployment
from webapp.http.forms import report_errors_on

INVALID_REQUEST = "That request is not valid. Reload the page."


@requires(Role.ADMIN)
def create_deployment(request: Request) -> HttpResponse:
    from webapp.deployments import actions, forms

    form = forms.CreateForm(request.POST or None, request.GET.get("model", "")[:100])
    if form.is_valid():
        with report_errors_on(form):
            result = actions.create_deployment(form.cleaned_data["name"], form.get_changes(), request.user)
            return redirect(result.deployment)
    return render(request, "deployments/edit.html", {"form": form})


@requires(Role.ADMIN)
def edit_revision(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import actions, forms

    deployment = get_object_or_404(Deployment, pk=pk)
    base = deployment.live or deployment.revisions.last()
    form = forms.RevisionForm(request.POST or None, deployment, base, request.GET.get("model", "")[:100])
    if form.is_valid():
        with report_errors_on(form):
            actions.update_deployment(deployment, form.get_changes(), request.user)
            return redirect(deployment)
    return render(request, "deployments/edit.html", {"form": form, "deployment": deployment})


@requires(Role.ADMIN)
def edit_settings(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import actions, forms

    deployment = get_object_or_404(Deployment, pk=pk)
    initial = {name: getattr(deployment, name) for name in actions.DEPLOYMENT_SETTINGS}
    form = forms.SettingsForm(request.POST or None, initial=initial)
    if form.is_valid():
        with report_errors_on(form):
            actions.update_deployment(deployment, form.get_changes(), request.user)
            messages.success(request, f"The settings of {deployment} are saved.")
            return redirect(deployment)
    return render(request, "deployments/settings_form.html", {"form": form, "title": f"Settings of {deployment}"})


@requires(Role.ADMIN)
@require_POST
def roll_out(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import actions, forms, options

    deployment, form = get_object_or_404(Deployment, pk=pk), forms.TrafficForm(request.POST)
    if not form.is_valid():
        raise Refused("The share of traffic must be a percentage from 0 to 100.")
    changes = options.DeploymentChanges.parse(form.cleaned_data | {"traffic": form.cleaned_data["percent"] / 100})
    actions.update_deployment(deployment, changes, request.user)
    return redirect(deployment)


@requires(Role.ADMIN)
@require_POST
def roll_back(request: Request, pk: int) -> HttpResponse:
    """The button names its revision, so that two admins who press it do not go back twice."""
    from webapp.deployments import actions

    deployment, number = get_object_or_404(Deployment, pk=pk), request.POST.get("revision", "")
    if not (number.isdecimal() and len(number) < 10):
        raise Refused(INVALID_REQUEST)
    actions.roll_back(deployment, int(number))
    messages.success(request, f"Revision {number} answers all requests now.")
    return redirect(deployment)


@requires(Role.ADMIN)
@require_POST
def discard_candidate(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import actions

    deployment = get_object_or_404(Deployment, pk=pk)
    actions.discard_candidate(deployment)
    return redirect(deployment)


@requires(Role.ADMIN)
@require_POST
def score_replies(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import replies

    deployment = get_object_or_404(Deployment, pk=pk)
    if not replies.submit_scoring(deployment, request.user):
        messages.info(request, "No stored reply is waiting to be scored.")
    return redirect(deployment)


@requires(Role.ADMIN)
@require_POST
def delete_deployment(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import actions

    deployment = get_object_or_404(Deployment, pk=pk)
    actions.delete_deployment(deployment)
    messages.success(request, f"{deployment} is deleted.")
    return redirect("deployments:list")
