"""The page that starts the labelling job on a dataset, and the job's panel."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.loader import render_to_string

from training.config.descriptions import PROMPTS
from webapp.accounts.access import Request, Role, requires
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets.models import Version
from webapp.http.forms import report_errors_on
from webapp.jobs.forms import JobForm
from webapp.jobs.models import Job
from webapp.tuning.forms import RewardField, VersionField
from webapp.tuning.labelling import actions
from webapp.tuning.labelling.options import LabelJob, LabelOptions


def _list_generator_choices() -> list[tuple[str, str]]:
    models = LanguageModel.objects.visible_to(None).filter_generative().ready()
    return [*((model.name, model.name) for model in models), ("", "The dataset itself")]


class LabelForm(JobForm[LabelOptions]):
    schema = LabelOptions
    exclude = ("judge", "checker", "rubric", "dataset", "model")
    field_order = ["reward_model", "pairwise", "version", "writer"]

    reward_model = RewardField()
    version = VersionField(*PROMPTS.dataset_kinds, label="Prompts from", empty_label=None)
    writer = forms.ChoiceField(label="Answers from", required=False, choices=_list_generator_choices)

    def build_options(self) -> LabelOptions:
        reward = self.cleaned_data["reward_model"]
        overrides: dict[str, Any] = {"reward_model": "", reward.kind: reward.name}
        return self.get_options(
            dataset=str(self.cleaned_data["version"]), model=self.cleaned_data["writer"], **overrides
        )


@requires(Role.ADMIN)
def start_labelling(request: Request) -> HttpResponse:
    initial = {
        "reward_model": request.GET.get("model"),
        "version": request.GET.get("dataset"),
        "writer": catalog.get_default_model(),
    }
    form = LabelForm(request.POST or None, initial=initial)
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.submit(form.build_options(), request.user))
    return render(request, "tuning/label.html", {"form": form})


def render_job_panel(request: HttpRequest, job: Job) -> str:
    """A project's own app shows the result of labelling its tasks."""
    if job.kind != "label" or job.get_options(LabelJob).project:
        return ""
    version = Version.objects.published().filter(pk=job.result.get("version")).first()
    return render_to_string("tuning/_labelled.html", {"version": version}) if version else ""
