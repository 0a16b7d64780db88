from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django import forms

from inference.errors import Refused
from webapp.datasets import formats, versions
from webapp.datasets.formats import shapes, side_by_side, templates, writers
from webapp.datasets.models import MAX_NAME, SharedExchange
from webapp.datasets.options import FeedbackOptions, HubOptions, NamingOptions, ReadingOptions
from webapp.jobs.forms import JobForm

Kind = SharedExchange.Kind
COLUMN_PREFIX = "column_"
HINTS = {
    "input": "Input, put after the prompt",
    "system": "System prompt",
    "reasoning": "Reasoning before the response",
    "response_a": "First of two responses",
    "response_b": "Second of two responses",
    "winner": "Winner of responses side by side",
    "tools": "Tool definitions",
    "label": "Label: true or false",
    "messages": "Conversation, as a list of messages",
    "text": "Plain text",
    "source": "Source of a scored translation",
    "score": "Score, which ranks a prompt's responses",
}


class NameField(forms.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(max_length=MAX_NAME, help_text="An existing name gets a new version.", **options)

    def validate(self, value: str) -> None:
        super().validate(value)
        try:
            versions.check_name(value)
        except Refused as error:
            raise forms.ValidationError(str(error)) from None


class UploadForm(forms.Form):
    file = forms.FileField(help_text="JSON, JSON Lines, CSV, TSV, xlsx, Parquet or text. Text files may be gzipped.")


class HubForm(JobForm[HubOptions]):
    schema = HubOptions
    repository = forms.RegexField(
        r"^[\w.-]+(/[\w.-]+)?$",
        max_length=200,
        strip=True,
        label="Name on the hub",
        error_messages={"invalid": "Give the name as OWNER/NAME."},
        widget=forms.TextInput({"placeholder": "trl-lib/ultrafeedback_binarized"}),
    )


class ReadingForm(JobForm[ReadingOptions]):
    """How to read a file. Which options it offers depends on the file's columns and on the template chosen."""

    schema = ReadingOptions
    label_names = forms.CharField(
        required=False,
        max_length=5000,
        help_text="With commas between: what the labels or winners 0, 1, … mean, or a ranker's buckets, best first.",
    )

    def __init__(self, data: Any, file: formats.FileImport | None, delimited: bool) -> None:
        """`file` is None if its rows cannot be read without knowing the separator or the order of buckets."""
        super().__init__(data)
        names = ["test_set", "separator"] if delimited else ["test_set"]
        if file is None:
            names.append("label_names")
        else:
            names += ["lines"] if file.is_prose else _list_table_options(data, file)
        self.fields = {name: self.fields[name] for name in names}
        if file and not file.is_prose:
            self._add_column_fields(file.columns, templates.TEMPLATES.get(data.get("template", "")))

    def _add_column_fields(self, columns: list[str], template: templates.Template | None) -> None:
        choices = [("", "–"), *((column, column) for column in columns)]
        for field in template.columns if template else shapes.FIELDS:
            label = field.title() if template else HINTS.get(field, field.title())
            self.fields[COLUMN_PREFIX + field] = forms.ChoiceField(choices=choices, label=label, required=False)

    @property
    def option_fields(self) -> list[forms.BoundField]:
        return [field for field in self if not field.name.startswith(COLUMN_PREFIX)]

    @property
    def column_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field.name.startswith(COLUMN_PREFIX)]

    def build_options(self) -> ReadingOptions:
        if not self.is_valid():
            raise Refused("Correct the choices that are marked.")
        mapping = {field.name.removeprefix(COLUMN_PREFIX): field.data for field in self.column_fields if field.data}
        label_names = templates.parse_label_names(self.cleaned_data.get("label_names", ""))
        return self.get_options(mapping=mapping, label_names=label_names)


def _list_table_options(data: Any, file: formats.FileImport) -> list[str]:
    """Return the names of the options that can matter for `file`, given the choices so far in `data`."""
    template_name = data.get("template", "")
    if template := templates.TEMPLATES.get(template_name):
        names = ["template", "style"] if template.phrasings else ["template"]
        if template_name == "translation":
            names += ["source_language", "target_language"]
        return [*names, "label_names"] if template_name in ("classification", "sentiment", "entities") else names
    names, is_scored = ["template"], bool(data.get("column_score"))
    with suppress(formats.UnrecognizedFormatError):
        is_scored = is_scored or file.shape.grouped
    if is_scored:
        names += ["source_language", "target_language", "decimal", "lower_is_better"]
    has_numbered_columns = len(side_by_side.find_numbered_columns(dict.fromkeys(file.columns))) > 1
    if has_numbered_columns or data.get("column_winner") or {*side_by_side.RESPONSES} & {*file.columns}:
        names += ["label_names", "unranked", "decimal"]
    return names


class NamingForm(JobForm[NamingOptions]):
    schema = NamingOptions
    name = NameField()


class DownloadForm(forms.Form):
    format = forms.ChoiceField(choices=list(writers.FORMATS.items()))
    split = forms.ChoiceField(choices=[(split, split.capitalize()) for split in versions.SPLITS])

    def __init__(self, rows: Sequence[str]) -> None:
        super().__init__()
        if len(rows) > 1:
            self.fields["rows"] = forms.ChoiceField(choices=[(row_kind, writers.ROWS[row_kind]) for row_kind in rows])


class FeedbackForm(JobForm[FeedbackOptions]):
    schema = FeedbackOptions
    name = NameField(initial="feedback")
    kinds = forms.MultipleChoiceField(label="Approved exchanges to include", widget=forms.CheckboxSelectMultiple)

    def __init__(self, data: Any, approved: dict[str, int]) -> None:
        about = {
            Kind.LIKED: "Liked answers",
            Kind.DISLIKED: "Disliked answers, as bad examples",
            Kind.REWRITTEN: "Rewritten answers",
            Kind.PICKED: "Answers picked over others",
            Kind.ARENA: "Arena votes",
        }
        super().__init__(
            data, initial={"kinds": [kind for kind in about if approved.get(kind) and kind != Kind.DISLIKED]}
        )
        choices = [(kind, f"{label} ({approved.get(kind, 0):,})") for kind, label in about.items()]
        self.fields["kinds"].choices = choices  # type: ignore[attr-defined]
