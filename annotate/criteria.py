"""Scales and labels that a project asks about each response, beside the ranking."""

import keyword
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from inference.errors import Refused

MAX_CRITERIA, MAX_OPTIONS, MAX_LABEL = 6, 200, 60
SCALE = re.compile(r"1\s*(?:-|–|\.\.|to)\s*([2-9])")

Rating = str | int | None
Ratings = dict[str, list[Rating]]  # a criterion's name -> one rating for each response


class Criterion(TypedDict):
    name: str  # as filters and exports spell it
    label: str
    options: list[Any]  # the labels, or the points 1, 2, ... of a scale
    rubric: NotRequired[str]  # NAME@NUMBER, where it is a question of that rubric


def parse_criteria(lines: Sequence[str]) -> list[Criterion]:
    """From lines such as "Correct: yes, no" and "Tone: 1-5". The line "@NAME" gives the questions of a rubric."""
    criteria = []
    for line in filter(None, map(str.strip, lines)):
        criteria += _list_rubric_questions(line[1:]) if line.startswith("@") else [_parse_criterion(line)]
    if len(criteria) > MAX_CRITERIA:
        raise Refused(f"A project has at most {MAX_CRITERIA} criteria.")
    if len({criterion["name"] for criterion in criteria}) < len(criteria):
        raise Refused("Two criteria have the same name.")
    return criteria


def _list_rubric_questions(reference: str) -> list[Criterion]:
    """Return a criterion for each question of a rubric. Its checks in code need no annotator."""
    from webapp.datasets.formats.base import normalize_column_name
    from webapp.rubrics import lookup

    resolved, criteria = lookup.resolve_rubric(reference), []
    for entry in resolved.rubric.criteria:
        if entry.question and not (entry.with_expected or entry.with_passages):
            name = normalize_column_name(entry.name)
            if not name.isidentifier() or keyword.iskeyword(name):
                raise Refused(f"Filters could not name the criterion {entry.name} of {resolved}. Rename it there.")
            conditions = [
                f" ({word}: {text})" for word, text in (("when", entry.when), ("unless", entry.unless)) if text
            ]
            options: list[Any] = ["yes", "no", "n/a"] if conditions else ["yes", "no"]
            if entry.graded:
                options = [1, 2, 3, 4, 5]
            label = entry.question + "".join(conditions)
            criteria.append(Criterion(name=name, label=label, options=options, rubric=resolved.reference))
    if not criteria:
        raise Refused(f"The rubric {resolved} has no question that an annotator could answer.")
    return criteria


def _parse_criterion(line: str) -> Criterion:
    from webapp.datasets.formats.base import (
        normalize_column_name,  # Every command loads this module, and few need the readers.
    )

    label, _, listed = (part.strip() for part in line.partition(":"))
    name, scale = normalize_column_name(label), SCALE.fullmatch(listed)
    labels = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    options: list[Any] = list(range(1, int(scale[1]) + 1)) if scale else labels
    if not name.isidentifier() or keyword.iskeyword(name) or not 2 <= len(options) <= MAX_OPTIONS or "\0" in line:
        raise Refused(
            f"“{line[:80]}” is no criterion. Write a name that starts with a letter, a colon, and 2 to {MAX_OPTIONS} "
            "labels or a scale from 1, as in “Correct: yes, no” or “Tone: 1-5”."
        )
    if max(map(len, [label, *labels])) > MAX_LABEL:
        raise Refused(f"A criterion's name and each of its labels have at most {MAX_LABEL} characters.")
    return {"name": name, "label": label, "options": options}


def is_scale(criterion: Criterion) -> bool:
    return isinstance(criterion["options"][0], int)


def as_line(criterion: Criterion) -> str:
    if "rubric" in criterion:
        return f"@{criterion['rubric']}"
    options = criterion["options"]
    return f"{criterion['label']}: " + (f"1-{options[-1]}" if is_scale(criterion) else ", ".join(options))


def validate_ratings(submitted: object, criteria: Sequence[Criterion], size: int) -> Ratings:
    """The ratings of one answer. Some may be missing, since criteria can be added while people work."""
    if not isinstance(submitted, dict):
        raise Refused("The criteria must be a JSON object.")
    options = {criterion["name"]: criterion["options"] for criterion in criteria}
    for name, ratings in submitted.items():
        if name not in options:
            raise Refused(f"This project has no criterion named {name[:MAX_LABEL]}.")
        fits = isinstance(ratings, list) and len(ratings) == size
        if not fits or not all(r is None or (type(r) in (str, int) and r in options[name]) for r in ratings):
            raise Refused(f"Rate each of the {size} responses on {name} with one of {options[name]}.")
    return {name: ratings for name, ratings in submitted.items() if any(rating is not None for rating in ratings)}


def group_by_response(answers: Sequence[Ratings]) -> dict[str, list[list[str | int]]]:
    """For each criterion and each response, the ratings that people gave."""
    names = dict.fromkeys(name for ratings in answers for name in ratings)
    columns = {name: zip(*(answer[name] for answer in answers if name in answer), strict=True) for name in names}
    return {name: [[r for r in submitted if r is not None] for submitted in columns[name]] for name in names}


def aggregate_ratings(answers: Sequence[Ratings]) -> dict[str, list[Any]]:
    """The mean of a scale's ratings, and the label with the most votes. A split vote gives None."""
    return {
        name: [_aggregate_values(submitted) for submitted in responses]
        for name, responses in group_by_response(answers).items()
    }


def _aggregate_values(submitted: list[Any]) -> Any:
    if not submitted:
        return None
    if all(isinstance(rating, int) for rating in submitted):
        return round(fmean(submitted), 2)
    (leader, top_count), *others = Counter(submitted).most_common(2)
    return None if others and others[0][1] == top_count else leader
