from typing import Any

from django import forms

from webapp.documents import limits
from webapp.documents.conversion.formats import CONVERTERS
from webapp.documents.options import ImportOptions
from webapp.jobs.forms import JobForm


class MultipleFileInput(forms.FileInput):
    allow_multiple_selected = True


class MultipleFileField(forms.FileField):
    def clean(self, data: Any, initial: Any = None) -> list[Any]:
        return list(data or ())


class ImportForm(JobForm[ImportOptions]):
    schema = ImportOptions
    exclude = ("remove",)
    field_order = ["name", "files"]

    files = MultipleFileField(  # type: ignore[assignment]
        required=False,
        widget=MultipleFileInput({"accept": ",".join([*CONVERTERS, ".zip"])}),
        help_text=f"Markdown, text, HTML, PDF or DOCX, of up to {limits.MAX_FILE_BYTES >> 20} MB each. "
        "For more than 100 files, upload a ZIP file.",
    )
