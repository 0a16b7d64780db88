"""The rewards that a job can be given: a reward model or a rubric. A checker and a lone judge are built-in rubrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evaluation.rubrics.builtin import BUILTIN_RUBRICS
from inference.errors import Refused, Unsupported
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.rubrics import lookup
from webapp.runtime import engine

if TYPE_CHECKING:
    from training.rewards import Reward

KINDS = {"reward_model": "Reward model", "judge": "Judge", "checker": "Checker", "rubric": "Rubric"}
CHECKERS = {name: BUILTIN_RUBRICS[name][0] for name in ("answer", "tests", "json")}
Finder = Callable[[str], LanguageModel]


@dataclass(frozen=True)
class RewardChoice:
    kind: str  # a key of KINDS
    name: str  # of a catalog model, or the reference of a rubric
    judge: str = ""  # of the kind "rubric": the model that answers its questions

    def __str__(self) -> str:
        if self.kind == "rubric":
            return f"the rubric {self.name}" + (f", judged by {self.judge}" if self.judge else "")
        return f"the {self.name} checker" if self.kind == "checker" else self.name

    @classmethod
    def from_options(cls, **names: str | None) -> "RewardChoice":
        """From exactly one of `reward_model`, `judge`, `checker` and `rubric`, or from `rubric` and its `judge`.

        A rubric is pinned to its current version, and to its default judge if `judge` is not given.
        """
        judge_name = names.pop("judge", None) if names.get("rubric") else None
        choices = [cls(kind, name) for kind, name in names.items() if name]
        if len(choices) != 1:
            ending = ", not several." if choices else "."
            raise Refused(f"This needs a reward model, a judge or a checker, or a rubric{ending}")
        if choices[0].kind != "rubric":
            return choices[0]
        resolved = lookup.resolve_rubric(choices[0].name)
        judge = lookup.resolve_judge(resolved, judge_name or "")
        return cls("rubric", resolved.reference, judge.name if judge else "")

    @property
    def rubric_reference(self) -> str:
        """The rubric that gives the reward; empty for a reward model."""
        return {"reward_model": "", "judge": "quality"}.get(self.kind, self.name)

    def find(self, find: Finder = catalog.find_model) -> LanguageModel | None:
        """Return the reward model or the judge, if it can do this. A rubric of checks in code has neither."""
        if self.kind == "reward_model":
            return find_reward_model(self.name, find)
        if self.kind == "checker" and self.name not in CHECKERS:
            raise Refused(f"There is no checker called {self.name[:40]!r}. Choose {', '.join(CHECKERS)}.")
        judge_name = self.name if self.kind == "judge" else self.judge
        return lookup.resolve_judge(lookup.resolve_rubric(self.rubric_reference), judge_name, find)

    def build(self, model: LanguageModel | None, owner: str) -> "Reward":
        """`model` is what `find` gave."""
        # These load pydantic and an HTTP client, which light commands do without.
        from training.rewards import ServedRewardModel
        from webapp.rubrics.scoring import build_scorer

        if self.kind == "reward_model":
            assert model
            return ServedRewardModel(engine.get_client(), model.to_spec(), owner)
        return build_scorer(self.rubric_reference, model, owner=owner)

    def filter_scorable(self, records: list[Record], allow_none: bool = False) -> list[Record]:
        """Return the records that hold what the rubric checks replies against, such as an expected answer."""
        from evaluation.rubrics.checks import check_requirements, find_missing_input, is_scorable

        if self.kind == "reward_model":
            return records
        rubric = lookup.resolve_rubric(self.rubric_reference).rubric
        check_requirements(rubric)
        scorable_records = [record for record in records if is_scorable(rubric, record)]
        if records and not (scorable_records or allow_none):
            missing_input = find_missing_input(rubric.criteria[0], records[0])
            raise Refused(f"No record can be scored by {self}, which needs {missing_input}.")
        return scorable_records


def find_reward_model(name: str, find: Finder = catalog.find_model) -> LanguageModel:
    model = find(name)
    if model.kind != Kind.REWARD:
        raise Unsupported(f"{model} is not a reward model. Train one on rankings first.")
    return model


def find_generator(name: str, find: Finder = catalog.find_model) -> LanguageModel:
    model = find(name)
    if not model.is_generative:
        raise Unsupported(f"{model} does not write text.")
    return model
