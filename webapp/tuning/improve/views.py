from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect, render

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets.models import DatasetKind, Version
from webapp.http.forms import report_errors_on
from webapp.jobs.forms import JobForm
from webapp.jobs.models import Job
from webapp.tuning.forms import VersionField
from webapp.tuning.improve import actions
from webapp.tuning.improve.estimate import estimate_tokens
from webapp.tuning.improve.options import ImproveOptions
from webapp.tuning.options import TrainJob
from webapp.tuning.views import parse_ids

FIELD_GROUPS = {
    "data": ("model", "dataset", "prompts"),
    "rules": ("rubric", "guidelines", "teacher", "judge"),
    "advanced": ("name", "test_set", "baseline", "margin", "earlier", "seed"),
}


class ImproveForm(JobForm[ImproveOptions]):
    schema = ImproveOptions
    exclude = ("datasets",)
    model = forms.ModelChoiceField(
        LanguageModel.objects.visible_to(None).ready().filter(kind=Kind.CAUSAL),
        to_field_name="name",
        label="Model to improve",
        empty_label=None,
    )
    dataset = VersionField(DatasetKind.PREFERENCES, ranked=True, label="Rankings", required=False, empty_label="None")
    prompts = VersionField(
        DatasetKind.PROMPTS,
        DatasetKind.INSTRUCTIONS,
        label="Prompts",
        help_text="For rollouts. With rules, answers among them that pass are learned too.",
        required=False,
        empty_label="None",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """An initial choice that is no longer offered is named, so that no other stands in for it unnoticed."""
        super().__init__(*args, **kwargs)
        for name in "model", "rubric", "teacher", "judge", "test_set", "baseline":
            field: Any = self.fields[name]
            value = self.initial.get(name)
            if value and value not in {str(choice) for choice, _ in field.choices}:
                notice = f"Choose one: {value} is not available"
                if name == "model":
                    field.empty_label = notice
                else:
                    field.choices = [("", notice), *field.choices[1:]]
                self.initial[name] = ""

    def group_fields(self) -> dict[str, list[forms.BoundField]]:
        return {group: [self[name] for name in names] for group, names in FIELD_GROUPS.items()}

    def get_options(self, **overrides: Any) -> ImproveOptions:
        data = self.cleaned_data
        references = {
            "model": data["model"].name,
            "datasets": [str(data["dataset"])] if data["dataset"] else [],
            "prompts": str(data["prompts"]) if data["prompts"] else None,
        }
        return super().get_options(**references | overrides)


@requires(Role.ADMIN)
def start_improve(request: Request) -> HttpResponse:
    form = ImproveForm(request.POST or None, initial=_get_initial(request))
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.submit(form.get_options(), request.user))
    return render(request, "tuning/improve/new.html", {"form": form, "groups": form.group_fields()})


@requires(Role.ADMIN)
def estimate_improve(request: Request) -> HttpResponse:
    """The form is posted, since guidelines can be too long for a URL. Nothing is changed."""
    form = ImproveForm(request.POST)
    if not form.is_valid():
        text = f"Check “{form[next(iter(form.errors))].label}”."
    else:
        try:
            text = str(estimate_tokens(actions.build_recipe(form.get_options())))
        except Refused as error:
            text = str(error)
    return render(request, "tuning/improve/_estimate.html", {"text": text})


def _get_initial(request: Request) -> dict[str, Any]:
    """`clone` names a job whose choices to start from."""
    if original := Job.objects.filter(pk__in=parse_ids(request, "clone"), kind="train").first():
        return _get_clone_initial(original.get_options(TrainJob))
    selected = Version.objects.published().filter(pk__in=parse_ids(request, "dataset")).first()
    rubric = request.GET.get("rubric", "")
    latest_rankings = Version.objects.published().filter(pairs__gt=0).order_by("-pk").first()
    version = selected or (None if rubric else latest_rankings)
    model = request.GET.get("model") or (actions.infer_model(version) if version else catalog.get_default_model())
    field = "dataset" if version and version.pairs else "prompts"
    return {field: version, "model": str(model or ""), "rubric": rubric, "earlier": True}


def _get_clone_initial(stored: TrainJob) -> dict[str, Any]:
    datasets = Version.objects.filter(pk__in=stored.versions).order_by("-pk")
    sources = stored.improve.model_dump() if stored.improve else {}
    return sources | {
        "rubric": sources.get("rubric", "").partition("@")[0],
        "model": stored.model,
        "dataset": datasets.filter(pairs__gt=0).first(),
        "prompts": datasets.filter(pairs=0).first(),
        "seed": stored.settings.seed,
        "earlier": True,
    }
