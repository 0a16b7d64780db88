from typing import Any

from django import forms

from webapp.catalog.actions import list_export_formats
from webapp.catalog.models import LanguageModel
from webapp.catalog.options import EXPORT_FORMATS, AddModelOptions, ExportOptions
from webapp.jobs.forms import JobForm


class SystemPromptForm(JobForm[AddModelOptions]):
    schema = AddModelOptions
    exclude = set(AddModelOptions.model_fields) - {"system_prompt"}


class AddForm(JobForm[AddModelOptions]):
    schema = AddModelOptions
    exclude = ("dtype",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["api_key"].widget = forms.PasswordInput({"autocomplete": "off"})

    @staticmethod
    def get_initial_values(model: LanguageModel) -> dict[str, str]:
        values = {name: getattr(model, name) for name in ("name", "remote_name", "system_prompt")}
        automatic = model.quantize == ("int8" if model.kind == "causal" else "none")
        return values | {"source": model.location, "quantize": "" if automatic else model.quantize}


class ExportForm(JobForm[ExportOptions]):
    schema = ExportOptions
    exclude = ("model",)

    def __init__(self, data: Any, model: LanguageModel) -> None:
        offered = list_export_formats(model)
        super().__init__(data, initial={"form": offered[0]})
        choices = [(name, EXPORT_FORMATS[name]) for name in offered]
        self.fields["form"] = forms.ChoiceField(label="Format", choices=choices, widget=forms.RadioSelect)
