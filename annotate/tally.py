"""Every figure on a dashboard is a sum over tasks.

`of_task` gives one task's part of each sum. A change to a task adds the difference to the project's totals, so a
dashboard reads one row however large the project is. The parts are integers, which add and subtract without drift.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, permutations
from statistics import fmean

import orjson

from annotate import criteria
from annotate.answers import FIRST, SECOND, TIE, Pair, SubmittedRanking
from annotate.consensus import count_votes
from annotate.content import get_answer_text
from annotate.models import Assignment, Task, get_voting_answers

FIXED_POINT_SCALE = 2_520_000  # a multiple of every count of annotators or pairs that a share is divided by
TIME_STEPS = 6  # bins of the time histogram per doubling

LONE_VERDICTS = {FIRST: "good", SECOND: "bad"}
VERDICTS = (FIRST, TIE, SECOND, *LONE_VERDICTS.values())

Tally = Counter[str]
Verdicts = dict[Pair, int]


def of_task(task: Task, assignments: list[Assignment]) -> Tally:
    tally = Counter({f"state {task.state}": 1})
    for assignment in assignments:
        if assignment.status == Assignment.Status.SKIPPED:
            tally[f"{assignment.annotator_id} skips"] += 1
    answers = get_voting_answers(assignments)
    if task.state != Task.State.DROPPED and (answers or (task.verdict and task.settled_by_id)):
        tally["ranked"] = 1
    if not answers:
        return tally
    texts = [get_answer_text(response) for response in task.content["responses"]]
    verdicts = {a.annotator_id: dict(answer.iter_pair_verdicts(len(texts))) for a, answer in answers.items()}
    verdicts = {annotator_id: values for annotator_id, values in verdicts.items() if values}
    for assignment, answer in answers.items():
        _add_work(tally, assignment, answer)
    if task.state == Task.State.DROPPED:  # The work was done, but says nothing about the people.
        return tally
    for assignment in answers:
        _add_biases(tally, assignment, verdicts.get(assignment.annotator_id, {}), texts)
    if task.state == Task.State.GOLD and task.verdict:
        gold_verdicts = dict(SubmittedRanking.load(task.verdict).iter_pair_verdicts(len(texts)))
        for annotator_id, values in verdicts.items():
            _add_observation(
                tally, f"{annotator_id} gold", [values[pair] == verdict for pair, verdict in gold_verdicts.items()]
            )
    elif len(verdicts) > 1:
        tally.update(count_coincidences(list(answers.values()), len(texts)))
        _add_agreement(tally, verdicts)
    if task.state != Task.State.GOLD:
        _add_criteria(tally, [answer.criteria for answer in answers.values()])
    return tally


def count_coincidences(answers: Sequence[SubmittedRanking], size: int) -> Tally:
    """The margins and the diagonal of Krippendorff's coincidence matrix.

    The units are the pairs of responses, each in both orders, since neither response is the first by nature. The values
    are the three verdicts on a pair. A lone response is one unit, which is good or bad.
    """
    tally: Tally = Counter()
    for count in count_votes(answers, size).values():
        if (others := count.total() - 1) > 0:
            for verdict, times in count.items():
                values: list[object] = [LONE_VERDICTS[verdict]] if size == 1 else [verdict, -verdict]
                for value in values:
                    tally[f"verdict {value}"] += FIXED_POINT_SCALE * times
                    tally["matches"] += FIXED_POINT_SCALE * times * (times - 1) // others
    return tally


def format_criterion_key(name: str, *ratings: object) -> str:
    """With no rating it counts tasks rated twice, with one the uses of that rating, and with two their coincidences."""
    return "criterion " + orjson.dumps([name, *ratings]).decode()


def _add_criteria(tally: Tally, answers: Sequence[criteria.Ratings]) -> None:
    for name, responses in criteria.group_by_response(answers).items():
        tally[format_criterion_key(name)] += any(len(values) > 1 for values in responses)
        for values in responses:
            tally.update(format_criterion_key(name, rating) for rating in values)
            for a, b in permutations(values, 2):
                tally[format_criterion_key(name, a, b)] += FIXED_POINT_SCALE // (len(values) - 1)


def compute_tau_x(a: Verdicts, b: Verdicts) -> float:
    """Emond and Mason's rank correlation: a pair scores 1 if both agree, -1 if they are opposed, 0 if only one ties."""
    return fmean(1 - abs(a[pair] - b[pair]) for pair in a)


def _add_observation(tally: Tally, name: str, shares: Sequence[float]) -> None:
    """A task is one observation between 0 and 1, since the pairs within it are not independent."""
    if shares:
        tally[f"{name} sum"] += round(FIXED_POINT_SCALE * sum(shares) / len(shares))
        tally[f"{name} count"] += 1


def _add_work(tally: Tally, assignment: Assignment, answer: SubmittedRanking) -> None:
    annotator_id = assignment.annotator_id
    tally["answers"] += 1
    tally[f"day {assignment.finished:%Y-%m-%d}"] += 1
    tally[f"{annotator_id} answers"] += 1
    tally[f"{annotator_id} rewrites"] += answer.written is not None
    tally[f"{annotator_id} time {round(TIME_STEPS * math.log2(max(assignment.seconds, 1)))}"] += 1


def _add_biases(tally: Tally, assignment: Assignment, values: Verdicts, texts: list[str]) -> None:
    won = [(i, j) if verdict == FIRST else (j, i) for (i, j), verdict in values.items() if verdict != TIE and i != j]
    get_position = assignment.order.index
    _add_observation(tally, f"{assignment.annotator_id} position", [get_position(a) < get_position(b) for a, b in won])
    longer = [len(texts[a]) > len(texts[b]) for a, b in won if len(texts[a]) != len(texts[b])]
    _add_observation(tally, f"{assignment.annotator_id} length", longer)


def _add_agreement(tally: Tally, verdicts: Mapping[int, Verdicts]) -> None:
    _add_observation(tally, "tau", [(compute_tau_x(a, b) + 1) / 2 for a, b in combinations(verdicts.values(), 2)])
    same: dict[int, list[bool]] = {annotator_id: [] for annotator_id in verdicts}
    for (annotator_id, annotator_verdicts), (_, other) in permutations(verdicts.items(), 2):
        same[annotator_id] += [annotator_verdicts[pair] == other[pair] for pair in annotator_verdicts]
    for annotator_id, matches in same.items():
        _add_observation(tally, f"{annotator_id} agreement", matches)
