"""Finding a rubric and its judge by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evaluation.rubrics.builtin import BUILTIN_RUBRICS, get_builtin_rubric
from inference.errors import NotFound, Refused, Unsupported
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.rubrics.models import Rubric, RubricVersion

if TYPE_CHECKING:
    from evaluation.rubrics import schema

NAME = re.compile(r"\w[\w.-]{0,99}")
_REFERENCE = re.compile(rf"({NAME.pattern})(?:@([0-9]{{1,9}}))?")


@dataclass(frozen=True)
class ResolvedRubric:
    reference: str  # "name@3", or the name of a built-in rubric
    rubric: "schema.Rubric"
    version: RubricVersion | None = None  # None for a built-in rubric
    default_judge: str = ""

    def __str__(self) -> str:
        return self.reference

    @property
    def url(self) -> str:
        return self.version.get_absolute_url() if self.version else ""

    @classmethod
    def from_version(cls, version: RubricVersion) -> "ResolvedRubric":
        judge = version.rubric.judge
        return cls(str(version), version.load(), version, judge.name if judge else "")


def find_rubric(name: str) -> Rubric:
    rubric = find_version(name).rubric
    if name != rubric.name:
        raise Refused(f"This acts on every version of a rubric, so name it without a version: {rubric}.")
    return rubric


def find_version(reference: str) -> RubricVersion:
    """Return the version that NAME@NUMBER names, or the latest version of NAME."""
    if match := _REFERENCE.fullmatch(reference):
        versions = RubricVersion.objects.filter(rubric__name=match[1]).select_related("rubric__judge")
        if version := (versions.filter(number=match[2]) if match[2] else versions).first():
            return version
    raise NotFound(f"There is no rubric called {reference[:100]!r}.")


def resolve_rubric(reference: str) -> ResolvedRubric:
    """As `find_version`, and also for the name of a built-in rubric."""
    if reference in BUILTIN_RUBRICS:
        return ResolvedRubric(reference, get_builtin_rubric(reference))
    return ResolvedRubric.from_version(find_version(reference))


def list_rubric_choices() -> list[tuple[str, str]]:
    stored = [(name, name) for name in Rubric.objects.values_list("name", flat=True)]
    return stored + [(name, f"{label} (built-in)") for name, (label, _) in BUILTIN_RUBRICS.items()]


def list_judge_choices() -> list[tuple[str, str]]:
    judges = LanguageModel.objects.visible_to(None).ready().filter_judges()
    return [(name, name) for name in judges.values_list("name", flat=True)]


def find_judge(name: str, find: Callable[[str], LanguageModel] = catalog.find_model) -> LanguageModel:
    model = find(name)
    if not model.is_generative:
        raise Unsupported(f"{model} does not write text, so it cannot be a judge.")
    if model.kind not in (Kind.CAUSAL, Kind.GGUF, Kind.ENDPOINT):
        raise Unsupported(f"{model} cannot follow an instruction, so it cannot be a judge.")
    return model


def resolve_judge(
    resolved: ResolvedRubric, judge_name: str = "", find: Callable[[str], LanguageModel] = catalog.find_model
) -> LanguageModel | None:
    """Return the model called `judge_name`, or else the rubric's default judge. None if the rubric needs no judge."""
    if not resolved.rubric.needs_judge:
        return None
    if not (judge_name or resolved.default_judge):
        raise Refused(f"The rubric {resolved} has questions, so it needs a judge. Name one with --judge.")
    return find_judge(judge_name or resolved.default_judge, find)
