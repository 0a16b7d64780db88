from collections.abc import Callable
from functools import partial

from django.contrib import messages
from django.core.files.storage import default_storage
from django.db import transaction
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.views.decorators.http import require_POST

from inference.errors import NotFound
from webapp.accounts.access import Request, Role, requires
from webapp.catalog import actions, default_deployment
from webapp.catalog.models import LanguageModel
from webapp.http.downloads import download_file
from webapp.http.forms import report_errors_on
from webapp.http.pages import format_count, paginate
from webapp.jobs.models import Job

CHANGES: dict[str, tuple[Callable[[LanguageModel], None], str]] = {
    "publish": (actions.publish, "Everyone can now use {}."),
    "unpublish": (partial(actions.publish, published=False), "Only admins can now use {}."),
    "archive": (actions.archive, "{} is archived."),
    "unarchive": (partial(actions.archive, archived=False), "{} is back in use."),
    "default": (actions.make_default, "New chats now start with {}."),
    "roll-back": (actions.roll_back, "The promotion of {} is taken back, and only admins can use it."),
    "delete": (actions.delete, "{} is deleted."),
}


@requires(Role.ADMIN)
def model_list(request: Request) -> HttpResponse:
    page = paginate(request, LanguageModel.objects.select_related("job", "parent").order_by("archived", "name"))
    live = any(not (model.is_ready or model.failed) for model in page)
    return render(request, "catalog/list.html", {"page": page, "live": live, "default": actions.get_default_model()})


@requires(Role.ADMIN)
def add(request: Request) -> HttpResponse:
    """With `?retry=`, the form starts from a model whose adding failed."""
    from webapp.catalog.forms import AddForm  # The forms load pydantic, which start-up does without.

    retried_name = request.GET.get("retry", "").replace("\0", "")
    failed_model = LanguageModel.objects.filter(name=retried_name, is_ready=False).first()
    form = AddForm(request.POST or None, initial=AddForm.get_initial_values(failed_model) if failed_model else None)
    if form.is_valid():
        values = form.cleaned_data
        if failed_model and values["source"] == failed_model.location:  # A key never goes to another address unasked.
            values = values | {"api_key": values["api_key"] or failed_model.api_key, "dtype": failed_model.dtype}
        with report_errors_on(form), transaction.atomic():
            if failed_model and failed_model.failed:
                actions.delete(failed_model)
            actions.add(**values, user=request.user)
            return redirect("catalog:list")
    return render(request, "catalog/add.html", {"form": form, "earlier": failed_model})


@requires(Role.ADMIN)
def detail(request: Request, pk: int) -> HttpResponse:
    from webapp.catalog.forms import SystemPromptForm

    model = get_object_or_404(LanguageModel.objects.select_related("job", "parent"), pk=pk)
    prompt_form = SystemPromptForm(request.POST or None, initial={"system_prompt": model.system_prompt})
    if prompt_form.is_valid():
        with report_errors_on(prompt_form):
            actions.set_system_prompt(model, prompt_form.cleaned_data["system_prompt"])
            messages.success(request, f"The system prompt of {model} is saved.")
            return redirect(model)
    context = {
        "model": model,
        "is_default": model == actions.get_default_model(),
        "was_promoted": default_deployment.was_promoted(model),
        "ancestors": model.get_lineage()[:0:-1],
        "exportable": bool(actions.list_export_formats(model)),
        "deleted_with": actions.list_cascaded_deletions(model),
        "prompt_form": prompt_form,
    }
    return render(request, "catalog/detail.html", context)


@requires(Role.ADMIN)
@require_POST
def change(request: Request, pk: int) -> HttpResponse:
    model = get_object_or_404(LanguageModel, pk=pk)
    if request.POST.get("change") not in CHANGES:
        raise Http404
    action, outcome = CHANGES[request.POST["change"]]
    if action is actions.make_default:
        action = partial(actions.make_default, user=request.user)
    action(model)
    messages.success(request, outcome.format(model))
    return redirect(model if model.pk else "catalog:list")


@requires(Role.ADMIN)
def export(request: Request, pk: int) -> HttpResponse:
    from webapp.catalog.forms import ExportForm

    model = get_object_or_404(LanguageModel.objects.ready(), pk=pk)
    if not actions.list_export_formats(model):
        raise Http404
    form = ExportForm(request.POST or None, model)
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.start_export(form.get_options(model=model.name), request.user))
    return render(request, "catalog/export.html", {"model": model, "form": form})


@requires(Role.ADMIN)
def download(request: Request, pk: int) -> StreamingHttpResponse:
    key = get_object_or_404(Job, pk=pk, kind="export").result.get("download")
    if not (key and default_storage.exists(key)):
        raise NotFound("This export is no longer kept. Export the model again.")
    return download_file(default_storage.open(key), key.rpartition("/")[2], "application/zip")


def render_job_panel(request: Request, job: Job) -> str:
    if job.kind == "export":
        return render_to_string("catalog/_exported.html", {"job": job}) if job.result else ""
    created_models = list(job.made.filter(is_ready=True))
    return render_to_string("catalog/_made.html", {"made": created_models}) if created_models else ""


def describe_ready_models() -> str:
    return format_count(LanguageModel.objects.visible_to(None).ready().count(), "model")
