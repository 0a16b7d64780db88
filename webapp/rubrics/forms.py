import json
from typing import Any

from django import forms
from django.http import QueryDict

from evaluation.rubrics.schema import MAX_CRITERIA, MAX_FILE_BYTES, Criterion, Rubric, parse_rubric, validate_rubric
from inference.errors import Refused
from webapp.datasets.models import Version
from webapp.jobs.forms import JobForm
from webapp.rubrics.lookup import list_judge_choices
from webapp.rubrics.options import AgreementOptions, FitOptions

# A choice of the editor: its label, and an example of its value.
CHECK_CHOICES = {
    "question": ("Judge says Yes", "Does the reply offer a next step?"),
    "question:no": ("Judge says No", "Does the reply promise a refund?"),
    "contains": ("Contains", "order number"),
    "not_contains": ("Does not contain", "unfortunately"),
    "regex": ("Matches the regex", r"^Dear \w+"),
    "regex:no": ("Does not match the regex", r"\d{16}"),
    "max_words": ("Max words", "40"),
    "language": ("Is in the language", "German"),
    "json_schema": ("Is JSON for the schema", "Blank: the record's own schema"),
    "matches_expected": ("Matches the expected answer", "Needs no value"),
    "tests": ("Passes unit tests", "Blank: the record's own tests"),
    "style": ("Style feature (reward only)", "length"),
}
ROW_FIELDS = ("name", "check", "value", "weight", "when", "unless", "where", "original")
BLANK_ROW = dict.fromkeys(ROW_FIELDS, "") | {"check": "question", "weight": "1"}
_CONDITIONS = ("when", "unless", "where")


class FitForm(JobForm[FitOptions]):
    schema = FitOptions


class AgreementForm(JobForm[AgreementOptions]):
    schema = AgreementOptions
    exclude = ("rubric",)


class ImportForm(forms.Form):
    name = forms.CharField(max_length=100, help_text="An existing name gets a new version.")
    file = forms.FileField(help_text="YAML or JSON, as Export writes it.")

    def parse_rubric(self) -> Rubric:
        return parse_rubric(self.cleaned_data["file"].read(MAX_FILE_BYTES + 1))


class CorrectionForm(forms.Form):
    pair = forms.IntegerField()
    side = forms.IntegerField()
    criterion = forms.CharField()
    field = forms.CharField()
    answer = forms.ChoiceField(choices=[("yes", "Yes"), ("no", "No")])


class EditorForm(forms.Form):
    """The editor's fields beside its rows of criteria, which `read_rows` reads."""

    name = forms.CharField(max_length=100, required=False)
    judge = forms.ChoiceField(required=False, help_text="Answers the questions, unless a job names another.")
    previous_number = forms.IntegerField(widget=forms.HiddenInput)
    dataset = forms.ChoiceField(required=False, label="Replies from a dataset")
    prompt = forms.CharField(required=False, label="Or a prompt", widget=forms.Textarea({"rows": 2}))
    reply = forms.CharField(required=False, label="And a reply", widget=forms.Textarea({"rows": 2}))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        datasets = Version.objects.published().exclude(kind__in=("prompts", "text")).defer("statistics")
        self.fields["judge"].choices = [("", "None"), *list_judge_choices()]  # type: ignore[attr-defined]
        self.fields["dataset"].choices = [("", "None"), *((str(entry), str(entry)) for entry in datasets)]  # type: ignore[attr-defined]


def build_row(criterion: Criterion) -> dict[str, str]:
    """Return the editor's fields for `criterion`. `original` carries what the editor does not show."""
    row = {field: getattr(criterion, field) or "" for field in _CONDITIONS}
    return row | {
        "name": criterion.name,
        "check": _get_check_choice(criterion.kind, criterion.expect),
        "value": _format_value(getattr(criterion, criterion.kind)),
        "weight": f"{criterion.weight:.12g}",
        "original": json.dumps(criterion.to_data()),
    }


def read_rows(data: QueryDict) -> list[dict[str, str]]:
    columns = [data.getlist(f"criterion_{field}")[: MAX_CRITERIA + 1] for field in ROW_FIELDS]
    return [dict(zip(ROW_FIELDS, values, strict=True)) for values in zip(*columns, strict=False)]


def parse_rows(rows: list[dict[str, str]]) -> Rubric:
    if not rows:
        raise Refused("Add at least one criterion.")
    return validate_rubric({"criteria": [_parse_row(row, number) for number, row in enumerate(rows, 1)]})


def _format_value(value: Any) -> str:
    if value is True:
        return ""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def _get_check_choice(kind: str, expect: bool) -> str:
    return f"{kind}:no" if not expect and f"{kind}:no" in CHECK_CHOICES else kind


def _parse_row(row: dict[str, str], number: int) -> dict[str, Any]:
    kind, _, negation = row["check"].partition(":")
    value: Any = row["value"].replace("\r\n", "\n").strip()
    try:
        original = json.loads(row["original"] or "{}")
        if kind == "json_schema" and value:
            value = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise Refused(f"Criterion {number}: the schema is not JSON ({error}).") from None
    if kind == "matches_expected" or (kind in ("json_schema", "tests") and value == ""):
        value = True
    if row["check"] not in CHECK_CHOICES or value == "" or not isinstance(original, dict):
        raise Refused(f"Criterion {number} needs a check and a value.")
    data = original if kind in original else {}  # The hidden fields belong to one kind of check.
    if kind in data and _format_value(data[kind]).strip() == _format_value(value):
        value = data[kind]
    else:
        data = {field: entry for field, entry in data.items() if field not in ("calibration", "rule", "fitted")}
    if f"{kind}:no" in CHECK_CHOICES:
        data["expect"] = not negation
    for field in _CONDITIONS:
        if data.get(field, "") != row[field].strip():
            data.pop(f"{field}_calibration", None)
        data[field] = row[field].strip() or None
    return data | {"name": row["name"].strip() or f"criterion-{number}", kind: value, "weight": row["weight"] or 1}
