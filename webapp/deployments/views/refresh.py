"""Starting and scheduling a refresh, and its notices on the overview."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.catalog.models import Deployment
from webapp.deployments.models import RefreshRun
from webapp.http.forms import report_errors_on

SHOWN_NOTICES = 5


@requires(Role.ADMIN)
@require_POST
def start_refresh(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import refresh

    deployment = get_object_or_404(Deployment, pk=pk)
    try:
        refresh.find_base_model(refresh.get_recipe(deployment))
    except Refused:
        messages.info(request, "Choose the model to tune first.")
        return redirect("deployments:recipe", pk)
    refresh.start_refresh(deployment, request.user)
    return redirect(deployment)


@requires(Role.ADMIN)
def edit_recipe(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import forms, refresh

    deployment = get_object_or_404(Deployment, pk=pk)
    form = forms.RecipeForm(request.POST or None, initial=vars(refresh.get_recipe(deployment)))
    if form.is_valid():
        with report_errors_on(form):
            refresh.save_recipe(deployment, form.get_options(**form.cleaned_data))
            messages.success(request, f"The refresh recipe of {deployment} is saved.")
            return redirect(deployment)
    return render(request, "deployments/settings_form.html", {"form": form, "title": f"Refresh of {deployment}"})


@requires(Role.ADMIN, logged=False)
@require_POST
def dismiss_notice(request: Request, pk: int) -> HttpResponse:
    RefreshRun.objects.filter(pk=pk).update(dismissed=True)
    return redirect("overview")


def render_notices(request: Request, subject: None) -> str:
    unread = RefreshRun.objects.filter(dismissed=False).exclude(outcome__in=["", RefreshRun.Outcome.UNCHANGED])
    context = {"refresh_runs": unread.select_related("deployment")[:SHOWN_NOTICES]}
    return render_to_string("deployments/_notices.html", context, request)
