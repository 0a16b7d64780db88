"""What a rubric is, and its YAML and JSON form."""

import hashlib
import json
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import regex
import yaml
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator, model_validator

from evaluation.languages import LANGUAGE_NAMES
from evaluation.rubrics.style import STYLE_FEATURES
from inference.errors import Refused

MAX_CRITERIA = 64
MAX_CORRECTIONS = 200  # for each question
MAX_FILE_BYTES = 2**20
MAX_TEXT_LENGTH = 2000
KINDS = (
    *("question", "contains", "not_contains", "regex", "max_words", "language", "json_schema"),
    *("matches_expected", "tests", "style"),
)

Text = Annotated[str, StringConstraints(min_length=1, max_length=MAX_TEXT_LENGTH, pattern=r"\S")]
Probability = Annotated[float, Field(ge=0, le=1)]


class _Schema(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


class Correction(_Schema):
    """A user's answer to one question about one reply or prompt."""

    key: Text  # a hash of the question and the material
    answer: bool
    probability: Probability | None = None  # of Yes, as the judge gave it
    material: Text | None = None  # what the judge was shown, where it may be kept as an example


class Calibration(_Schema):
    threshold: float = Field(default=0.5, gt=0, lt=1)  # The answer is Yes from this probability upward.
    corrections: tuple[Correction, ...] = Field(default=(), max_length=MAX_CORRECTIONS)

    @cached_property
    def answers(self) -> dict[str, bool]:
        return {correction.key: correction.answer for correction in self.corrections}


class Criterion(_Schema):
    """One check in code, one question for a judge, or one style feature."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=60)]

    when: Text | None = None  # yes/no questions about the prompt
    unless: Text | None = None
    where: Text | None = None  # a dataset filter expression

    question: Text | None = None
    contains: Text | None = None
    not_contains: Text | None = None
    regex: Text | None = None
    max_words: int | None = Field(default=None, ge=0)
    language: Text | None = None
    json_schema: dict[str, Any] | Literal[True] | None = None  # True: the record's own schema
    matches_expected: Literal[True] | None = None
    tests: Literal[True] | Annotated[str, StringConstraints(min_length=1)] | None = None  # True: the record's own tests
    style: Text | None = None

    expect: bool = True  # False: it passes when the answer is No, or when the check does not hold
    graded: bool = False  # The judge answers from 1 to 5, and 3 or more passes.
    with_expected: bool = False  # The judge also sees the record's expected answer.
    with_passages: bool = False  # It applies only to a prompt that holds retrieved passages.
    weight: float = Field(default=1.0, ge=-1e6, le=1e6)
    required: bool = True  # False: it adds to the reward, and cannot fail a case
    rule: Text | None = None  # the guideline that it was drafted from
    fitted: bool = False  # `fit_rubric` chose it from the rankings, and chooses again at the next fit
    calibration: Calibration = Calibration.model_construct()
    when_calibration: Calibration = Calibration.model_construct()
    unless_calibration: Calibration = Calibration.model_construct()

    @field_validator("language", mode="before")
    @classmethod
    def _normalize_language(cls, value: Any) -> Any:
        if value is None:
            return None
        spelling = "no" if value is False else str(value).strip().lower()  # YAML reads Norwegian's code as false.
        codes = {name.lower(): code for code, name in LANGUAGE_NAMES.items()}
        code = codes.get(spelling, spelling.replace("_", "-").partition("-")[0])
        if code not in LANGUAGE_NAMES:
            raise ValueError(f"{spelling[:40]!r} is not one of {', '.join(LANGUAGE_NAMES)}")
        return code

    @field_validator("tests", mode="before")
    @classmethod
    def _join_tests(cls, value: Any) -> Any:
        return "\n".join(map(str, value)) if isinstance(value, list) else value

    @model_validator(mode="after")
    def _validate_check(self) -> Self:
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"it has {' and '.join(kinds) or 'no check'}, and needs exactly one of {', '.join(KINDS)}")
        if self.question is None and (self.graded or self.with_expected):
            raise ValueError("graded and with_expected are only for a question")
        if self.style is not None and self.style not in STYLE_FEATURES:
            raise ValueError(f"style must be one of {', '.join(STYLE_FEATURES)}")
        if self.weight < 0 and self.style is None:
            raise ValueError("only a style feature takes a negative weight; use `expect: false` to invert a check")
        if self.regex is not None:
            try:
                regex.compile(self.regex)
            except (regex.error, RecursionError) as error:
                raise ValueError(f"regex is not a regular expression ({error})") from None
        if isinstance(self.json_schema, dict):
            from evaluation.scoring.json_values import compile_schema

            if compile_schema(self.json_schema) is None:
                raise ValueError("json_schema is not a valid JSON schema")
        return self

    @cached_property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def needs_judge(self) -> bool:
        return bool(self.question or self.when or self.unless)

    @property
    def can_fail_case(self) -> bool:
        return self.required and self.style is None

    @property
    def correction_count(self) -> int:
        calibrations = self.calibration, self.when_calibration, self.unless_calibration
        return sum(len(calibration.corrections) for calibration in calibrations)

    @property
    def is_conditional(self) -> bool:
        return bool(self.when or self.unless or self.where)

    def describe(self) -> str:
        """Return the criterion as an instruction, without its condition."""
        return self.rule or self.describe_check()

    def describe_check(self) -> str:
        if self.question:
            if self.graded:
                return f"Aim for a {'high' if self.expect else 'low'} grade on: {self.question}"
            return f"The answer to this must be {'yes' if self.expect else 'no'}: {self.question}"
        if self.style:
            return f"Prefer {'more' if self.weight >= 0 else 'less'} {STYLE_FEATURES[self.style].description}."
        if self.max_words is not None:
            return f"Use {'at most' if self.expect else 'more than'} {self.max_words:,} words."
        schema = json.dumps(self.json_schema) if isinstance(self.json_schema, dict) else "of the request"
        action = {
            "contains": f'include "{self.contains}"',
            "not_contains": f'include "{self.not_contains}"',
            "regex": f"match the regular expression {self.regex}",
            "language": f"write in {LANGUAGE_NAMES.get(self.language or '')}",
            "json_schema": f"reply with only JSON that is valid against the schema {schema}",
            "matches_expected": "give the expected answer",
            "tests": "write Python code that passes the unit tests",
        }[self.kind]
        is_positive = self.expect != (self.kind == "not_contains")
        return f"{action[0].upper()}{action[1:]}." if is_positive else f"Do not {action}."

    def to_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Rubric(_Schema):
    criteria: tuple[Criterion, ...] = Field(min_length=1, max_length=MAX_CRITERIA)

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        name, count = Counter(criterion.name for criterion in self.criteria).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} criteria are named {name}")
        return self

    @property
    def needs_judge(self) -> bool:
        return any(criterion.needs_judge for criterion in self.criteria)

    @property
    def has_pass_criteria(self) -> bool:
        return any(criterion.can_fail_case for criterion in self.criteria)

    @property
    def content_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.to_data(), sort_keys=True).encode()).hexdigest()

    def to_data(self) -> dict[str, Any]:
        """Return the stored form. Defaults are left out, so that a field added later changes no hash."""
        return {"criteria": [criterion.to_data() for criterion in self.criteria]}


def validate_rubric(data: Any) -> Rubric:
    """Return the rubric that `data` describes, or raise Refused with the criterion and field at fault."""
    if not isinstance(data, dict) or not isinstance(data.get("criteria"), list) or not data["criteria"]:
        raise Refused("A rubric needs the key `criteria`, with a list of at least one criterion.")
    try:
        serialized = json.dumps(data, ensure_ascii=False, default=str).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise Refused(f"The rubric is not plain Unicode JSON data: {error}.") from None
    if len(serialized) > MAX_FILE_BYTES or rb"\u0000" in serialized.replace(rb"\\", b""):
        raise Refused(f"A rubric has at most {MAX_FILE_BYTES:,} bytes, and no NUL character.")
    try:
        return Rubric.model_validate(json.loads(serialized))
    except ValidationError as error:
        raise Refused(_describe_error(error, data["criteria"])) from None


def parse_rubric(source: str | bytes) -> Rubric:
    """Return the rubric in a YAML or JSON document. Bytes may be UTF-8 or UTF-16."""
    if len(source) > MAX_FILE_BYTES:
        raise Refused(f"A rubric file has at most {MAX_FILE_BYTES:,} bytes.")
    try:
        data = json.loads(source)  # YAML rejects the tabs that indent some JSON files.
    except (ValueError, RecursionError):
        data = _parse_yaml(source)
    return validate_rubric(data)


def dump_rubric(rubric: Rubric) -> str:
    return yaml.safe_dump(rubric.to_data(), allow_unicode=True, sort_keys=False, width=120)


class _RubricLoader(yaml.SafeLoader):
    """Rejects aliases, which can expand without bound, and repeated keys, of which YAML would keep the last."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases such as *name are not supported")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, value in node.value:
            if key.value in ("name", "contains", "not_contains", "regex") and isinstance(value, yaml.ScalarNode):
                value.tag = "tag:yaml.org,2002:str"  # `contains: 007` and `contains: no` stay as typed.
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is repeated in the mapping at line {node.start_mark.line + 1}")
        return mapping


def _parse_yaml(source: str | bytes) -> Any:
    try:
        return yaml.load(source, _RubricLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Refused(f"The rubric is neither YAML nor JSON: {' '.join(str(error).split())[:300]}") from None


def _describe_error(error: ValidationError, criteria: list[Any]) -> str:
    details = error.errors()[0]
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "extra_forbidden":
        message = "there is no such key"
    location = list(details["loc"])
    if len(location) < 2:
        return f"The rubric is invalid: {': '.join([*map(str, location), message])}."
    index = int(location[1])
    name = criteria[index].get("name") if isinstance(criteria[index], dict) else None
    subject = f"Criterion {index + 1}" + (f" ({str(name)[:60]})" if name else "")
    return f"{subject}: {': '.join([*map(str, location[2:3]), message])}."
