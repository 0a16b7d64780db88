"""A form's fields, made from a job's options."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from django import forms

from webapp.jobs.options import JobOptions, OptionSpec

Options = TypeVar("Options", bound=JobOptions)


class JobForm(forms.Form, Generic[Options]):
    """Has a field for each option of `schema` that is not in `exclude`. A field declared in a subclass replaces it.

    `{{ form }}` folds the advanced options away.
    """

    schema: type[Options]
    exclude: ClassVar[Collection[str]] = ()
    template_name = "jobs/_form.html"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        specs = [
            spec for spec in self.schema.iter_specs() if not (spec.presentation.internal or spec.name in self.exclude)
        ]
        self.fields = {spec.name: self.fields.get(spec.name) or build_field(spec) for spec in specs} | self.fields
        self.advanced_names = {spec.name for spec in specs if spec.presentation.advanced}
        self.order_fields(self.field_order)

    @property
    def basic_fields(self) -> list[forms.BoundField]:
        return [field for field in self.visible_fields() if field.name not in self.advanced_names]

    @property
    def advanced_fields(self) -> list[forms.BoundField]:
        return [field for field in self.visible_fields() if field.name in self.advanced_names]

    @property
    def has_advanced_input(self) -> bool:
        """Whether an advanced field has an error or a submitted value, so that it must not be folded away."""
        return self.is_bound and not self.advanced_names.isdisjoint([*self.errors, *self.changed_data])

    def get_options(self, **overrides: Any) -> Options:
        """Return the options of a valid form, in which a blank field takes its default. Raises `Refused`."""
        values = {name: value for name, value in self.cleaned_data.items() if value not in ("", [])}
        return self.schema.parse(values | overrides)


class LinesField(forms.CharField):
    """A list of strings, one on each line."""

    widget = forms.Textarea({"rows": 3})

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(map(str, value)) if isinstance(value, list) else value

    def clean(self, value: Any) -> Any:
        return [line.strip() for line in super().clean(value).splitlines() if line.strip()]


def build_field(spec: OptionSpec) -> forms.Field:
    """Return the form field for one option."""
    common: dict[str, Any] = {
        "label": spec.field.title,
        "help_text": spec.field.description or "",
        "required": spec.field.is_required(),
        "initial": spec.default,
    }
    if spec.literals or spec.presentation.choices is not None:
        return _build_choice_field(spec, common)
    if spec.is_list:
        return LinesField(**common)
    if spec.value_type is bool and spec.is_nullable:
        choices = [("", "Default"), ("True", "Yes"), ("False", "No")]
        return forms.TypedChoiceField(choices=choices, coerce="True".__eq__, empty_value=None, **common)
    if spec.value_type is bool:
        return forms.BooleanField(**common)
    if spec.value_type in (int, float):
        field_class = forms.IntegerField if spec.value_type is int else forms.FloatField
        return field_class(min_value=spec.get_constraint("ge"), max_value=spec.get_constraint("le"), **common)
    widget = forms.Textarea({"rows": 4}) if spec.presentation.multiline else None
    return forms.CharField(max_length=spec.get_constraint("max_length"), widget=widget, **common)


def _build_choice_field(spec: OptionSpec, common: dict[str, Any]) -> forms.Field:
    source = spec.presentation.choices
    pairs: Iterable[tuple[Any, Any]]
    if source is None:
        pairs = [(literal, literal) for literal in spec.literals if literal != ""]
    else:
        pairs = source.items() if isinstance(source, Mapping) else source()
    choices = list(pairs)
    if spec.is_list:
        return forms.TypedMultipleChoiceField(
            choices=choices, coerce=spec.value_type, widget=forms.CheckboxSelectMultiple, **common
        )
    # The browser would otherwise select the first choice, which nobody chose.
    if not spec.default and all(value != "" for value, _ in choices):
        choices.insert(0, ("", "Choose one" if common["required"] else "None"))
    return forms.TypedChoiceField(choices=choices, coerce=spec.value_type, **common)
