"""The rubrics that need no import. `--checker NAME` and the judge's fixed questions name these."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evaluation.rubrics.schema import Rubric

_QUALITY = "How good an answer to `question` is `response`? 1 is wrong or useless, 5 is excellent."
_REFERENCE = "How well does `response` answer, next to `reference`? 1 is wrong or useless, 5 is at least as good."
_CORRECT = "Is the final answer in the reply the same as the expected answer? Other wording or an equal form is fine."
_SUPPORTED = (
    "Is every fact in the reply stated in the documents in the message? Saying that they have no answer counts."
)

# A name, with its label and its one criterion.
BUILTIN_RUBRICS: dict[str, tuple[str, dict[str, Any]]] = {
    "answer": ("The right answer", {"name": "matches_expected", "matches_expected": True}),
    "tests": ("Unit tests pass", {"name": "tests", "tests": True}),
    "json": ("Valid JSON for the schema", {"name": "json_schema", "json_schema": True}),
    "correct": ("The right answer, by a judge", {"name": "correct", "question": _CORRECT, "with_expected": True}),
    "supported": ("Supported by the passages", {"name": "supported", "question": _SUPPORTED, "with_passages": True}),
    "quality": ("A judge's grade", {"name": "quality", "question": _QUALITY, "graded": True}),
    "judge": (
        "A judge's grade against a reference",
        {"name": "reference_grade", "question": _REFERENCE, "graded": True, "with_expected": True},
    ),
}


@cache
def get_builtin_rubric(name: str) -> "Rubric":
    from evaluation.rubrics.schema import validate_rubric  # Listing the names loads no pydantic.

    return validate_rubric({"criteria": [BUILTIN_RUBRICS[name][1]]})
