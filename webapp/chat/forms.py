from contextlib import suppress
from typing import Any

from django import forms

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.catalog.actions import NAME
from webapp.catalog.models import Kind
from webapp.chat import best_of, limits
from webapp.serving import routing
from webapp.serving.targets import Target

MAX_STOP_COUNT, MAX_STOP_LENGTH = 8, 100


def _make_number_input(text: str, **attributes: str) -> forms.NumberInput:
    return forms.NumberInput({"placeholder": text, **attributes})


class StopsField(forms.CharField):
    r"""One stop string a line, in which \n stands for a line break."""

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(stop.replace("\n", "\\n") for stop in value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        stops = [line.replace("\\n", "\n") for line in super().clean(self.prepare_value(value)).splitlines() if line]
        if len(stops) > MAX_STOP_COUNT or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise forms.ValidationError(f"Give up to {MAX_STOP_COUNT} lines of up to {MAX_STOP_LENGTH} characters.")
        return stops


class SamplingForm(forms.Form):
    """An empty field means the default."""

    temperature = forms.FloatField(required=False, min_value=0, max_value=5, widget=_make_number_input("0.7"))
    top_p = forms.FloatField(
        required=False, min_value=0.001, max_value=1, label="Top-p", widget=_make_number_input("1")
    )
    top_k = forms.IntegerField(
        required=False, min_value=0, max_value=10**6, label="Top-k", widget=_make_number_input("Off")
    )
    repetition_penalty = forms.FloatField(required=False, min_value=0.1, max_value=5, widget=_make_number_input("1"))
    max_tokens = forms.IntegerField(
        required=False,
        min_value=1,
        max_value=limits.MAX_REPLY_TOKENS,
        label="Length in tokens",
        widget=_make_number_input("Automatic"),
    )
    seed = forms.IntegerField(required=False, min_value=0, max_value=2**31, widget=_make_number_input("Random"))
    greedy = forms.BooleanField(required=False, label="Greedy: always take the likeliest token")
    no_thinking = forms.BooleanField(required=False, label="Answer without thinking first, if the model can")
    stop = StopsField(
        required=False,
        strip=False,
        label="Stop at",
        help_text="One string a line. Write \\n for a line break.",
        widget=forms.Textarea({"rows": 2}),
    )

    def get_values(self) -> dict[str, Any]:
        """The valid fields that were filled in."""
        self.is_valid()
        return {name: value for name, value in self.cleaned_data.items() if value or type(value) in (int, float)}


class SettingsForm(SamplingForm):
    system_prompt = forms.CharField(
        required=False,
        max_length=limits.MAX_MESSAGE_CHARACTERS,
        widget=forms.Textarea({"rows": 3, "placeholder": "How the model should behave in this chat"}),
    )
    reward_model = forms.ChoiceField(required=False, label="Best of several, chosen by")
    best_of = forms.TypedChoiceField(
        required=False,
        coerce=int,
        initial=4,
        choices=[(n, n) for n in range(2, limits.MAX_DRAFTS + 1)],
        label="Drafts",
    )

    def __init__(self, user: User, *arguments: Any, model: str = "", **options: Any) -> None:
        """The empty fields show the defaults of the model or deployment named `model`."""
        super().__init__(*arguments, **options)
        with suppress(Refused):  # A model that is not available has no defaults to show.
            self._show_defaults(routing.resolve(model, user))
        self.judges = best_of.list_reward_choices(user)
        field: Any = self.fields["reward_model"]
        field.choices = [("", "Off"), *self.judges]

    def _show_defaults(self, target: Target) -> None:
        defaults: dict[str, Any] = target.model.sampling
        if target.model.kind == Kind.ENDPOINT:
            defaults = dict.fromkeys(("temperature", "top_p", "top_k", "repetition_penalty"), "The server's")
        defaults |= target.spec.request_defaults
        for name in defaults.keys() & self.fields.keys():
            self.fields[name].widget.attrs["placeholder"] = defaults[name]
        if target.spec.system_prompt:
            self.fields["system_prompt"].help_text = f"{target.name} has one of its own, which yours replaces."

    def clean_system_prompt(self) -> str:
        return self.cleaned_data["system_prompt"].replace("\r\n", "\n")

    def clean_best_of(self) -> int | None:
        return (self.cleaned_data["best_of"] or 4) if self.cleaned_data.get("reward_model") else None


def clean_imported_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the valid settings among values. A reward model or rubric is kept by name, even if it is absent."""
    settings, judge = SamplingForm(values).get_values(), values.get("reward_model")
    is_named = isinstance(judge, str) and NAME.fullmatch(judge.removeprefix(best_of.RUBRIC_PREFIX))
    if is_named and values.get("best_of") in range(2, limits.MAX_DRAFTS + 1):
        settings |= {"reward_model": judge, "best_of": int(values["best_of"])}
    return settings


class ImportForm(forms.Form):
    file = forms.FileField(
        label="A file exported from Whetstone, ChatGPT or Open WebUI",
        help_text="JSON, or the ZIP file that ChatGPT sends. Importing the same chats again adds no copies.",
        widget=forms.FileInput({"accept": ".json,.jsonl,.zip"}),
    )
