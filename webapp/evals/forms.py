from pathlib import PurePath
from typing import Any

from django import forms
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import UploadedFile

from evaluation import tasks
from webapp.accounts.models import User
from webapp.evals import actions, data, planning
from webapp.evals.models import Evaluation
from webapp.evals.options import EvaluationOptions, SuiteOptions, list_model_choices
from webapp.jobs.forms import JobForm

OTHER = "other"
_TASKS = [
    ("On your data", [(task.name, task.label) for task in tasks.TASKS.values() if task.source != "hub"]),
    ("Published", [(task.name, task.label) for task in tasks.TASKS.values() if task.source == "hub"]),
    (OTHER, "Another task, by name"),
]


class MultipleFileField(forms.FileField):
    class widget(forms.FileInput):
        allow_multiple_selected = True

    def clean(self, data: Any, initial: Any = None) -> list[UploadedFile]:
        return [forms.FileField.clean(self, upload) for upload in data or ()]


class RunForm(JobForm[EvaluationOptions]):
    schema = EvaluationOptions
    field_order = ["models", "task", "name", "dataset", "uploads", "rubric", "against", "judge", "baseline", "margin"]

    task = forms.ChoiceField(choices=_TASKS)
    name = forms.CharField(
        label="Task's name", required=False, help_text="Such as mmlu_astronomy, mmmlu_de_de, or any task of lm-eval."
    )
    uploads = MultipleFileField(
        label="Files",
        required=False,
        help_text="In place of a dataset: your own table with the columns question and answer, or the publisher's "
        "files. With none, a published task is fetched from the hub.",
    )

    def start(self, user: User) -> list[Evaluation]:
        values = self.cleaned_data
        task = tasks.find_task(values["name"] if values["task"] == OTHER else values["task"])
        is_shown = {
            "dataset": task.source != "hub",
            "rubric": task.name == "rubric",
            "judge": task.judged or task.name == "rubric",
            "against": task.has_opponent,
            "samples": task.sampled,
            "temperature": task.is_served,
            "choices_only": task.choices,
        }
        hidden = dict.fromkeys(name for name, shown in is_shown.items() if not shown)  # None takes the default
        options = self.get_options(task=task.name, **hidden)
        names = [default_storage.get_valid_name(PurePath(file.name).name[-120:]) for file in values["uploads"]]
        data_name = data.describe_uploads(names, sum(file.size for file in values["uploads"]))
        planned = planning.plan_options(options, data_name)
        return actions.start_evaluations(planned, zip(names, values["uploads"], strict=True), user)


class SuiteForm(JobForm[SuiteOptions]):
    schema = SuiteOptions
    exclude = ("model",)


class ModelForm(forms.Form):
    model = forms.ChoiceField(choices=list_model_choices, label="Run the same on")
