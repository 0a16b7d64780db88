"""Filtering records by a rubric. The app that holds rubrics is above this one, and registers its functions here."""

from collections.abc import Sequence
from typing import Protocol

from django.utils.module_loading import import_string

from training.records import Record

_functions: dict[str, str] = {}


class RubricFilter(Protocol):
    reference: str  # NAME@NUMBER
    judge_name: str  # empty for a rubric of checks in code

    def evaluate(self, records: Sequence[Record]) -> list[bool | None]:
        """Return whether each record's best response passes; None where that is not known."""


def register(*, build: str, list_rubrics: str, list_judges: str) -> None:
    """Take the dotted names of `(rubric, judge name) -> RubricFilter`, and of two functions that list choices."""
    _functions.update(build=build, list_rubrics=list_rubrics, list_judges=list_judges)


def build_filter(reference: str, judge_name: str) -> RubricFilter:
    return import_string(_functions["build"])(reference, judge_name)


def list_rubric_choices() -> list[tuple[str, str]]:
    return import_string(_functions["list_rubrics"])()


def list_judge_choices() -> list[tuple[str, str]]:
    return import_string(_functions["list_judges"])()
