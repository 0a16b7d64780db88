"""The forms of the lab's jobs. Those of the pages that answer as you type are in `tools`."""

from typing import Any

from django import forms
from django.urls import reverse_lazy

from inference.errors import Refused
from inference.textfiles import check_text
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets.models import Version
from webapp.jobs.forms import JobForm
from webapp.lab import corpora
from webapp.lab.options import NgramJob, StudyJob

SCORERS = (Kind.NGRAM, Kind.CAUSAL, Kind.GGUF)
MAX_PLOTTED_ORDER = 10


class ManyFilesInput(forms.FileInput):
    allow_multiple_selected = True


class ManyFilesField(forms.FileField):
    widget = ManyFilesInput

    def clean(self, data: Any, initial: Any = None) -> list[Any]:
        uploads = list(data or ())
        try:
            corpora.check_size(sum(upload.size for upload in uploads))
            for upload in uploads:
                check_text(upload.chunks(), upload.name)
        except Refused as error:
            raise forms.ValidationError(str(error)) from None
        return uploads


class CorpusForm(forms.Form):
    dataset_help = ""

    uploads = ManyFilesField(label="Text files", required=False, help_text="Plain text in UTF-8.")
    dataset = forms.ModelChoiceField(
        Version.objects.published().defer("statistics"), required=False, empty_label="None"
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["dataset"].help_text = self.dataset_help

    def clean(self) -> None:
        if not self.errors and not (self.cleaned_data["uploads"] or self.cleaned_data["dataset"]):
            raise forms.ValidationError("Choose a text file or a dataset.")

    @property
    def corpus(self) -> tuple[list[Any], list[Version]]:
        return self.cleaned_data["uploads"], list(filter(None, [self.cleaned_data["dataset"]]))

    @property
    def corpus_name(self) -> str:
        uploads, datasets = self.corpus
        return ", ".join([*(upload.name for upload in uploads), *map(str, datasets)])


class StudyOptionsForm(JobForm[StudyJob]):
    schema = StudyJob

    order = forms.IntegerField(label="Highest order", min_value=1, max_value=MAX_PLOTTED_ORDER, initial=5)


class StudyForm(StudyOptionsForm, CorpusForm):
    field_order = ["uploads", "dataset"]


class NgramForm(JobForm[NgramJob], CorpusForm):
    schema = NgramJob
    dataset_help = "Its training split, so that the held-out one stays unseen."
    field_order = ["name", "uploads", "dataset"]

    name = forms.CharField(max_length=100, widget=forms.TextInput({"data-check": reverse_lazy("lab:check_name")}))


class MeasureForm(CorpusForm):
    dataset_help = "Its held-out split."

    models = forms.ModelMultipleChoiceField(
        LanguageModel.objects.visible_to(None).ready().filter(kind__in=SCORERS),
        to_field_name="name",
        widget=forms.CheckboxSelectMultiple,
    )
