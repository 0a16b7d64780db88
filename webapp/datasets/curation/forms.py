"""The forms of the pages that derive a version."""

import json
from dataclasses import replace
from typing import Any

from django import forms

from inference.errors import Refused
from inference.messages import Message
from training.records import Record
from webapp.datasets.curation import benchmarks
from webapp.datasets.curation.recipe import Derivation
from webapp.datasets.formats.base import BadRowError
from webapp.datasets.formats.tools import parse_tool_calls
from webapp.datasets.forms import NameField
from webapp.datasets.models import Version
from webapp.datasets.options import DeriveOptions
from webapp.jobs.forms import JobForm


class NumbersField(forms.RegexField):
    def __init__(self, **options: Any) -> None:
        invalid = {"invalid": "Write the records' numbers with commas between them."}
        super().__init__(r"^\d{1,9}([, ]+\d{1,9})*$", max_length=20_000, strip=True, error_messages=invalid, **options)

    def clean(self, value: Any) -> list[int]:
        return [int(number) for number in super().clean(value).replace(",", " ").split()]


class DeriveForm(JobForm[DeriveOptions]):
    """The steps of a derivation from one version."""

    schema = DeriveOptions
    exclude = ("sources", "not_in_benchmarks")
    where = forms.CharField(
        required=False,
        label="Keep only the records where",
        widget=forms.TextInput({"placeholder": 'length < 2000 and "sorry" not in lower(response)'}),
    )
    remove = NumbersField(required=False, label="Remove the records with these numbers")
    not_in_run = forms.TypedChoiceField(
        coerce=int, required=False, label="Drop what overlaps the benchmark", help_text="One that has been run here."
    )
    not_in = forms.ModelChoiceField(Version.objects.none(), required=False, label="Drop what overlaps the prompts of")
    mix_with = forms.ModelChoiceField(Version.objects.none(), required=False, label="Mix with")
    share = forms.IntegerField(
        min_value=1, max_value=99, required=False, label="Its share (%)", help_text="Empty takes all of both."
    )

    def __init__(self, data: Any, version: Version) -> None:
        super().__init__(data)
        self.version = version
        others = Version.objects.published().exclude(pk=version.pk).only("name", "number")
        self.fields["not_in"].queryset = self.fields["mix_with"].queryset = others  # type: ignore[attr-defined]
        self.fields["not_in_run"].choices = [("", "---------"), *benchmarks.list_runs().items()]  # type: ignore[attr-defined]

    def build_derivation(self) -> Derivation:
        if not self.is_valid():
            raise Refused("Correct the choices that are marked.")
        data = self.cleaned_data
        other, share = data["mix_with"], data["share"]
        sources = [f"{self.version}:{100 - share}", f"{other}:{share}"] if other and share else [self.version, other]
        options = self.get_options(
            sources=[str(source) for source in sources if source], not_in=str(data["not_in"] or "") or None
        )
        return options.to_derivation(not_in_runs=[data["not_in_run"]] if data["not_in_run"] else [])


class DerivedNameForm(forms.Form):
    name = NameField(label="Save as")


class RecordForm(forms.Form):
    """The texts of one record. Ranks, tools and kept columns stay as they are."""

    def __init__(self, data: Any, record: Record) -> None:
        super().__init__(data)
        self.record = record
        labels = [turn["role"].capitalize() for turn in record.context]
        several = len(record.responses) > 1
        labels += [f"Response ranked {response.rank + 1}" if several else "Response" for response in record.responses]
        for index, (label, turn) in enumerate(zip(labels, self._list_turns(), strict=True)):
            if "reasoning_content" in turn:
                self._add_text_field(
                    f"reasoning_{index}", f"{label}: reasoning", turn["reasoning_content"], required=False
                )
            self._add_text_field(f"content_{index}", label, turn["content"], bool(turn["content"].strip()))
            if calls := turn.get("tool_calls"):
                self._add_text_field(
                    f"calls_{index}", f"{label}: tool calls", json.dumps(calls, indent=2, ensure_ascii=False)
                )

    def _list_turns(self) -> list[Message]:
        return [*self.record.context, *(response.message for response in self.record.responses)]

    def _add_text_field(self, name: str, label: str, initial: str, required: bool = True) -> None:
        widget = forms.Textarea({"rows": 3, "dir": "auto"})
        self.fields[name] = forms.CharField(label=label, initial=initial, required=required, strip=False, widget=widget)

    def _get_submitted_text(self, name: str) -> str:
        """A browser sends every line end as CRLF, so an untouched text is taken from the record."""
        if name not in self.fields:
            return ""
        typed, initial = self.cleaned_data[name].replace("\r\n", "\n"), self.fields[name].initial
        return initial if typed == initial.replace("\r\n", "\n").replace("\r", "\n") else typed

    def build_record(self) -> Record:
        edited: list[Any] = []
        for index, turn in enumerate(self._list_turns()):
            try:
                calls = parse_tool_calls(self._get_submitted_text(f"calls_{index}") or [], "The list of tool calls")
            except BadRowError as problem:
                raise Refused(f"{problem}.") from None
            texts = {
                "content": self._get_submitted_text(f"content_{index}"),
                "reasoning_content": self._get_submitted_text(f"reasoning_{index}"),
            }
            edited.append({**turn, **texts, "tool_calls": calls})
        context, replies = edited[: len(self.record.context)], edited[len(self.record.context) :]
        responses = [
            replace(old, text=new["content"], reasoning=new["reasoning_content"], tool_calls=new["tool_calls"])
            for old, new in zip(self.record.responses, replies, strict=True)
        ]
        return replace(self.record, context=context, responses=responses)
