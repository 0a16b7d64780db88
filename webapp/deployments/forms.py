import json
from collections.abc import Iterable
from typing import Any

from django import forms

from webapp.catalog.models import Deployment, Revision
from webapp.deployments import actions, diffs, reports
from webapp.deployments.options import DeploymentChanges, KeyLimits, NewDeployment, Prices, RecipeOptions
from webapp.deployments.revision_settings import SAMPLING_SETTINGS
from webapp.jobs.forms import JobForm

RELEASES: dict[str, tuple[str, dict[str, Any]]] = {
    "shadow": ("As a candidate, with shadow traffic", {"traffic": 0, "shadow": True}),
    "none": ("As a candidate, with no traffic yet", {"traffic": 0}),
    "all": ("Live, with all traffic", {}),
}
REVISION_SECTIONS = {
    "Fallback and confidence threshold": ("fallback", "timeout", "min_accuracy"),
    "Sampling defaults, documents and tools": (*SAMPLING_SETTINGS, "collection", "tools"),
}


def _exclude_others(included: Iterable[str]) -> set[str]:
    return set(NewDeployment.model_fields) - set(included)


class _SectionedForm(JobForm[DeploymentChanges]):
    """A blank field clears its setting, where the command and the API leave a missing option unchanged."""

    schema: type[DeploymentChanges] = DeploymentChanges
    sections: dict[str, tuple[str, ...]] = {}  # by title; one that is empty is never folded away

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, field in self.fields.items():
            # A command may have set a value that is not offered, such as one version of a test set.
            value = self.initial.get(name)
            if isinstance(field, forms.ChoiceField) and value and not field.valid_value(value):
                field.choices = [*field.widget.choices, (value, value)]

    def list_sections(self) -> list[tuple[str, list[forms.BoundField], bool]]:
        """Return each section's title, its fields, and whether it holds a value or an error."""
        sections = []
        for title, names in self.sections.items():
            fields = [self[name] for name in names]
            is_open = any(field.errors or (field.value() and field.name != "timeout") for field in fields)
            sections.append((title.strip(), fields, is_open))
        return sections

    def get_changes(self, **overrides: Any) -> DeploymentChanges:
        values = dict(self.cleaned_data)
        if "min_accuracy" in values:
            values["min_accuracy"] = values["min_accuracy"] or 0
        values["unset"] = [name for name in SAMPLING_SETTINGS if name in values and values[name] is None]
        return self.schema.parse(values | overrides)


class CreateForm(_SectionedForm):
    schema = NewDeployment
    sections = {
        "": ("name", "model", "system_prompt"),
        **REVISION_SECTIONS,
        "Test set": ("test_set", "rubric", "judge"),
    }
    exclude = _exclude_others(name for names in sections.values() for name in names)

    def __init__(self, data: Any, model: str) -> None:
        super().__init__(data, initial={"model": model})
        self.fields["model"].required = True


class RevisionForm(_SectionedForm):
    sections = {"": ("model", "system_prompt"), **REVISION_SECTIONS, " ": ("note", "release", "force")}
    exclude = _exclude_others(name for names in sections.values() for name in names)
    revision = forms.IntegerField(widget=forms.HiddenInput, required=False)  # which the form started from
    release = forms.ChoiceField(
        label="Release it", choices=[(name, label) for name, (label, _) in RELEASES.items()], widget=forms.RadioSelect
    )

    def __init__(self, data: Any, deployment: Deployment, base: Revision | None, model: str = "") -> None:
        initial = diffs.describe_settings(base) | {"revision": base and base.number}
        initial["release"] = "shadow" if deployment.live else "all"
        initial["model"] = model or initial.get("model")
        if "tools" in initial:
            initial["tools"] = json.dumps(initial["tools"], indent=2, ensure_ascii=False)
        super().__init__(data, initial=initial)
        self.fields["model"].required = True
        if not deployment.test_set:
            self.sections = self.sections | {" ": ("note", "release")}

    def get_changes(self, **overrides: Any) -> DeploymentChanges:
        return super().get_changes(**RELEASES[self.cleaned_data["release"]][1])


class SettingsForm(_SectionedForm):
    exclude = _exclude_others(actions.DEPLOYMENT_SETTINGS)
    published = forms.BooleanField(label="Every user may call it", required=False, help_text="Otherwise only admins.")


class TrafficForm(forms.Form):
    revision = forms.IntegerField(min_value=1, max_value=2**31 - 1)
    percent = forms.FloatField(min_value=0, max_value=100)
    shadow = forms.BooleanField(required=False)
    force = forms.BooleanField(required=False)


class RecipeForm(JobForm[RecipeOptions]):
    schema = RecipeOptions


class PriceForm(JobForm[Prices]):
    schema = Prices


class KeyLimitForm(JobForm[KeyLimits]):
    schema = KeyLimits


class UsageFilterForm(forms.Form):
    span = forms.ChoiceField(choices=[(name, span.label) for name, span in reports.SPANS.items()], required=False)
    deployment = forms.CharField(max_length=100, required=False)
    model = forms.CharField(max_length=100, required=False)
    key = forms.IntegerField(min_value=1, max_value=2**63 - 1, required=False)
