"""The typed options of a job, from which its form fields, command flags and API body are made."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from inference.errors import Refused

Choices = Mapping[str, str] | Callable[[], Iterable[tuple[str, Any]]]


@dataclass(frozen=True)
class Presentation:
    """How one option appears in a form and a command. `define_option` describes each field."""

    flag: str = ""
    positional: bool = False
    metavar: str | None = None
    choices: Choices | None = None
    multiline: bool = False
    advanced: bool = False
    internal: bool = False
    refers_to: str = ""


def define_option(
    default: Any = PydanticUndefined,
    *,
    label: str | None = None,
    help: str | None = None,
    aliases: tuple[str, ...] = (),
    flag: str = "",
    positional: bool = False,
    metavar: str | None = None,
    choices: Choices | None = None,
    multiline: bool = False,
    advanced: bool = False,
    internal: bool = False,
    refers_to: str = "",
    **constraints: Any,
) -> Any:
    """Return a pydantic field for a `JobOptions` class. Without `default`, the option is required.

    `aliases` lists every key that the API accepts for it, where there is more than the field's name. `flag` replaces
    the command's `--field-name`. `choices` fills the form's select, from a mapping of values to labels or a function
    that returns such pairs. Forms fold `advanced` options away. An `internal` option is set by the server and appears
    in no form or command. `refers_to` is the kind of object that the value names, such as "model". `constraints` go
    to pydantic's `Field`: `ge`, `le`, `min_length` and so on.
    """
    alias = AliasChoices(*aliases) if aliases else None
    field = Field(default, title=label, description=help, validation_alias=alias, **constraints)
    presentation = Presentation(flag, positional, metavar, choices, multiline, advanced, internal, refers_to)
    field.metadata.append(presentation)
    return field


@dataclass(frozen=True)
class OptionSpec:
    """One field of a `JobOptions` class, with its annotation taken apart."""

    name: str
    field: FieldInfo
    presentation: Presentation
    value_type: Any  # of the value, or of each item of a list
    literals: tuple[Any, ...]
    is_list: bool
    is_nullable: bool

    @classmethod
    def from_field(cls, name: str, field: FieldInfo) -> Self:
        annotation: Any = field.annotation
        is_nullable = get_origin(annotation) in (Union, UnionType) and NoneType in get_args(annotation)
        if is_nullable:
            annotation = next(member for member in get_args(annotation) if member is not NoneType)
        is_list = get_origin(annotation) is list
        if is_list:
            annotation = get_args(annotation)[0]
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        literals = get_args(annotation) if get_origin(annotation) is Literal else ()
        value_type = type(literals[0]) if literals else annotation
        presentation = next((item for item in field.metadata if isinstance(item, Presentation)), Presentation())
        return cls(name, field, presentation, value_type, literals, is_list, is_nullable)

    @property
    def flag(self) -> str:
        return self.presentation.flag or "--" + self.name.replace("_", "-")

    @property
    def default(self) -> Any:
        return None if self.field.is_required() else self.field.get_default(call_default_factory=True)

    def get_constraint(self, name: str) -> Any:
        """Return the value of a pydantic constraint such as "ge", or None."""
        return next((getattr(item, name) for item in self.field.metadata if hasattr(item, name)), None)


class JobOptions(BaseModel):
    """What a job is asked to do. An unknown key is refused, since ignoring it would run a different job."""

    model_config = ConfigDict(
        extra="forbid", populate_by_name=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def wrap_single_item(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept one string where a list is declared."""
        if not (isinstance(value, str) and info.field_name):
            return value
        spec = OptionSpec.from_field(info.field_name, cls.model_fields[info.field_name])
        return [value] if spec.is_list else value

    @classmethod
    def iter_specs(cls) -> Iterator[OptionSpec]:
        for name, field in cls.model_fields.items():
            yield OptionSpec.from_field(name, field)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a command or form gives. None takes the default, and keys that are no option are ignored."""
        try:
            return cls.model_validate({name: values[name] for name in cls.model_fields if values.get(name) is not None})
        except ValidationError as error:
            raise Refused(cls._describe_error(error.errors()[0])) from None

    @classmethod
    def from_stored(cls, params: Mapping[str, Any]) -> Self:
        """Return the options in a job's row, which this or any earlier release stored."""
        return cls.model_validate(cls.migrate_stored(dict(params)), extra="ignore")

    @classmethod
    def migrate_stored(cls, params: dict[str, Any]) -> dict[str, Any]:
        """Override to convert the `params` of earlier releases. Current ones must pass through unchanged."""
        return params

    def list_references(self, kind: str) -> list[Any]:
        """Return the values of the options with `refers_to=kind`, those of nested options included."""
        references = []
        for spec in self.iter_specs():
            value = getattr(self, spec.name)
            if isinstance(value, JobOptions):
                references += value.list_references(kind)
            elif value and spec.presentation.refers_to == kind:
                references += value if spec.is_list else [value]
        return references

    @classmethod
    def _describe_error(cls, error: Mapping[str, Any]) -> str:
        reason = error["msg"].removeprefix("Value error, ").rstrip(".")
        spec = next((spec for spec in cls.iter_specs() if error["loc"][:1] == (spec.name,)), None)
        if spec is None:
            return f"{reason}."
        subject = spec.name if spec.presentation.positional else spec.flag
        if error["type"] == "missing":
            return f"{subject} is required."
        return f"Invalid {subject} ({error['input']!r:.60}): {reason}."
