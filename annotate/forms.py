import re
from typing import Any

from django import forms

from annotate import actions, criteria, intake
from annotate.models import MAX_OVERLAP, Project
from annotate.options import RECORD_KINDS, FreezeOptions, JudgeOptions, TasksOptions
from annotate.results import Selection
from inference.errors import Refused
from webapp.accounts.models import Role, User
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets.models import DatasetKind, Version
from webapp.jobs.forms import JobForm
from webapp.jobs.models import Job
from webapp.serving import routing
from webapp.storage import files

MAX_PASTED = 1_000_000


def _list_judge_choices() -> list[tuple[str, str]]:
    return [(model.name, model.name) for model in LanguageModel.objects.visible_to(None).filter_judges().ready()]


def _list_generator_choices() -> list[tuple[str, str]]:
    models = LanguageModel.objects.visible_to(None).filter_generative().ready()
    names = [model.name for model in models] + [deployment.name for deployment in routing.list_deployments(None)]
    return [(name, name) for name in names]


class ProjectForm(forms.ModelForm):
    members = forms.ModelMultipleChoiceField(
        User.objects.filter_by_role(Role.ANNOTATOR),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="Tick nobody to let every annotator in. Admins are always in.",
    )
    criteria_lines = forms.CharField(
        label="Criteria",
        required=False,
        max_length=100_000,
        widget=forms.Textarea({"rows": 2, "placeholder": "Correct: yes, no\nTone: 1-5"}),
        help_text="Asked about each response. One on a line: labels, a scale from 1, or @ and the name of a rubric.",
    )

    class Meta:
        model = Project
        fields = ["name", "guidelines", "system_prompt", "thinking", "overlap", "adaptive", "gold_percent"]
        fields += ["lease_minutes", "paused", "archived"]
        labels = {
            "overlap": "Annotators per task",
            "adaptive": "Adaptive: stop asking once the answers agree",
            "gold_percent": "Gold tasks mixed in (%)",
            "lease_minutes": "Minutes until an untouched task goes back",
            "paused": "Paused: hand out no more tasks",
            "archived": "Archived: closed, and out of everybody's lists",
        }
        help_texts = {
            "guidelines": "What makes one response better than another. Shown above each task, as Markdown.",
            "system_prompt": "Put before each new prompt that has none. Annotators see it, and datasets hold it.",
            "thinking": "For models that can reason before they answer.",
            "adaptive": "Two people see each task. More are asked, up to the number above, only where they differ.",
            "gold_percent": "Tasks with a known answer, which measure each annotator. Each person sees each one once.",
        }
        widgets = {
            "guidelines": forms.Textarea({"rows": 4}),
            "system_prompt": forms.Textarea({"rows": 2}),
            "thinking": forms.Select(choices=[("", "As each model does by default"), (True, "On"), (False, "Off")]),
            "overlap": forms.NumberInput({"max": MAX_OVERLAP}),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["criteria_lines"] = "\n".join(dict.fromkeys(map(criteria.as_line, self.instance.criteria)))
        if self.instance.pk:
            self.initial["members"] = list(self.instance.members.all() & User.objects.filter_by_role(Role.ANNOTATOR))

    def clean_criteria_lines(self) -> list[criteria.Criterion]:
        try:
            return criteria.parse_criteria(self.cleaned_data["criteria_lines"].splitlines())
        except Refused as error:
            raise forms.ValidationError(str(error)) from None

    def commit(self, user: User) -> Project:
        self.instance.criteria = self.cleaned_data["criteria_lines"]
        members = list(self.cleaned_data["members"])
        # Members whose accounts were closed are not on the form, and their leaving must not open the project to all.
        self.instance.everyone = not members and (self.instance.everyone or "members" in self.changed_data)
        return actions.save_project(self.instance, members, user)


class TasksForm(JobForm[TasksOptions]):
    schema = TasksOptions
    origin = forms.ChoiceField(
        label="Prompts",
        choices=[("starter", "Starter set"), ("paste", "Paste"), ("file", "Upload a file"), ("dataset", "A dataset")],
        initial="starter",
        widget=forms.RadioSelect,
    )
    prompts = forms.CharField(
        label="Your prompts",
        required=False,
        max_length=MAX_PASTED,
        widget=forms.Textarea({"rows": 7}),
        help_text="One per line. For prompts of several lines, put a line of --- between them.",
    )
    file = forms.FileField(
        required=False,
        help_text="Text with one prompt per line, or any file that datasets can import, with or without responses.",
    )
    dataset = forms.ModelChoiceField(Version.objects.published().exclude(kind=DatasetKind.TEXT), required=False)
    models = forms.MultipleChoiceField(required=False, widget=forms.CheckboxSelectMultiple)
    temperatures = forms.CharField(
        initial=actions.DEFAULT_TEMPERATURE, max_length=100, help_text="One, or several such as 0.7 1.0"
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        default = catalog.get_default_model()
        self.fields["models"].choices = _list_generator_choices()  # type: ignore[attr-defined]
        self.initial["models"] = [default.name] if default else []

    def clean_temperatures(self) -> list[float]:
        try:
            return [float(part) for part in re.split(r",\s+|[;\s]+|,(?=\d*\.)", self.cleaned_data["temperatures"])]
        except ValueError:
            raise forms.ValidationError("Write numbers with a point, such as 0.7, with spaces between them.") from None

    def clean(self) -> None:
        needed = {"paste": "prompts", "file": "file", "dataset": "dataset"}.get(self.cleaned_data.get("origin", ""))
        if needed and not self.cleaned_data.get(needed) and needed not in self.errors:
            self.add_error(needed, "This is where the prompts come from, so it cannot be empty.")

    def commit(self, project: Project, user: User) -> Job:
        data = self.cleaned_data
        has_responses = data["origin"] in ("file", "dataset")
        arguments = (self.get_options() if has_responses else self.get_options(responses=intake.KEEP)).to_arguments()
        origin: dict[str, Any]
        if data["origin"] == "file":
            label, origin = data["file"].name, {"file": files.store_upload(data["file"])}
        elif data["origin"] == "dataset":
            label, origin = f"dataset {data['dataset']}", {"version": data["dataset"].pk}
        else:
            pasted = data["origin"] == "paste"
            prompts = actions.split_prompts(data["prompts"]) if pasted else actions.load_starter_prompts()
            label, origin = "pasted prompts" if pasted else "the starter prompts", {"prompts": prompts}
        return actions.add_tasks(project, label, origin, user=user, **arguments)


class SelectionForm(JobForm[FreezeOptions]):
    schema = FreezeOptions
    kind = forms.ChoiceField(label="Records", choices=list(RECORD_KINDS.items()), widget=forms.RadioSelect)

    def __init__(self, project: Project, data: Any) -> None:
        kind = Selection.get_default_kind(project)
        super().__init__(data, initial={"name": actions.choose_dataset_name(project, kind), "kind": kind})
        if project.criteria:
            first = project.criteria[0]
            example = f">= {first['options'][-2]}" if criteria.is_scale(first) else f'== "{first["options"][0]}"'
            self.fields["where"].widget.attrs["placeholder"] = f"{first['name']} {example}"
        else:
            del self.fields["where"]


class JudgeForm(JobForm[JudgeOptions]):
    schema = JudgeOptions
    model = forms.ChoiceField(label="Judge", choices=_list_judge_choices)
