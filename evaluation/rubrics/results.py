"""What a rubric says about one reply."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# "skipped": the criterion does not apply. "scored": a style feature, which neither passes nor fails.
Status = Literal["pass", "fail", "skipped", "missing", "scored"]


class CriterionResult(NamedTuple):
    status: Status
    value: float = 0.0  # what the weight multiplies: 1 or 0, the judge's probability of passing, or a style feature
    detail: str = ""
    lacks_input: bool = False  # skipped because the record has nothing to check the reply against

    @property
    def passed(self) -> bool | None:
        return None if self.status not in ("pass", "fail") else self.status == "pass"


@dataclass(frozen=True, slots=True)
class ReplyScore:
    results: dict[str, CriterionResult]  # by criterion name
    reward: float  # the weighted sum
    passed: bool | None  # None: nothing failed, but a judgment is missing or nothing could be checked

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.results.items() if result.status == "fail"]

    @property
    def missing(self) -> list[str]:
        return [name for name, result in self.results.items() if result.status == "missing"]

    def to_json(self) -> dict[str, Any]:
        criteria = {
            name: {"status": result.status, "value": result.value, "detail": result.detail}
            for name, result in self.results.items()
        }
        return {"passed": self.passed, "reward": self.reward, "criteria": criteria}
