"""Gold tasks: their known answers, and what annotators add to them.

A known answer decides the ranking only if people gave it: an admin here, or those who labelled the record that it came
from. Any other may be a model's, so the annotators' votes decide, and it only vetoes the pairs that contradict it.
"""

from dataclasses import replace
from datetime import datetime

from annotate import criteria
from annotate.answers import SubmittedRanking, to_dense_ranks
from annotate.consensus import Consensus, compute_consensus
from annotate.content import Candidate, get_answer_text, make_candidate
from annotate.models import Assignment, Task, get_voting_answers
from inference.errors import Refused
from training.records import Record
from webapp.datasets import texts
from webapp.datasets.models import Labels


def build_known_answer(record: Record, candidates: list[Candidate]) -> SubmittedRanking:
    """Return what `record` says about `candidates`, which are some of its responses: ranks, flags and criteria."""
    if record.labelled_by in (Labels.MODEL, Labels.MIXED):
        raise Refused("It is model-labelled, and a gold task needs a ranking that people gave.")
    positions = {get_answer_text(make_candidate(response)).strip(): i for i, response in enumerate(record.responses)}
    indices = [positions[get_answer_text(candidate).strip()] for candidate in candidates]
    responses = [record.responses[index] for index in indices]
    ranks = to_dense_ranks([response.rank for response in responses])
    if not any(ranks):
        raise Refused("It does not say which response is better, so it cannot be a gold task.")
    if any(_is_undecided(record, winner, loser) for winner in indices for loser in indices):
        raise Refused("Its ranking leaves some pairs undecided, so it cannot be a gold task.")
    is_bad = [response.bad for response in responses]
    ratings = {
        name: [values[index] if isinstance(values[index], str | int | float) else None for index in indices]
        for name, values in texts.get_criteria(record).items()
        if isinstance(values, list) and len(values) == len(record.responses)
    }
    return SubmittedRanking(
        ranks,
        all_bad=all(is_bad),
        flagged=() if all(is_bad) else tuple(index for index, bad in enumerate(is_bad) if bad),
        criteria=ratings,
        labelled_by=record.labelled_by,
    )


def _is_undecided(record: Record, winner: int, loser: int) -> bool:
    """Whether the ranks order two responses that the record's pairs do not. A bad response wins no pair anyway."""
    first, second = record.responses[winner], record.responses[loser]
    is_ordered = first.rank < second.rank and not first.bad
    return is_ordered and record.preferred is not None and (winner, loser) not in record.preferred


def has_human_verdict(task: Task) -> bool:
    if not task.verdict:
        return False
    return task.settled_by_id is not None or task.verdict.get("labelled_by") == Labels.PEOPLE


def get_human_answers(task: Task, assignments: list[Assignment]) -> list[SubmittedRanking]:
    """Return the answers that decide the task's ranking: its verdict if people gave that, and else the votes."""
    if task.verdict and has_human_verdict(task):
        return [SubmittedRanking.load(task.verdict)]
    return list(get_voting_answers(assignments).values())


def list_unreviewed_answers(task: Task, assignments: list[Assignment]) -> list[SubmittedRanking]:
    """Return the votes on a gold task that its human verdict did not see. Their flags and rewrites still count."""
    if not has_human_verdict(task) or Task.State.GOLD not in (task.state, task.dropped_from):
        return []
    votes = get_voting_answers(assignments).items()
    reviewed_at = task.settled_at if task.settled_by_id else None
    return [answer for assignment, answer in votes if not reviewed_at or _get_last_change(assignment) > reviewed_at]


def _get_last_change(assignment: Assignment) -> datetime:
    if assignment.earlier:
        return datetime.fromisoformat(assignment.earlier[-1]["until"])
    assert assignment.finished, "An assignment with a vote has been finished."
    return assignment.finished


def compute_result(task: Task, assignments: list[Assignment], min_margin: int) -> Consensus:
    """Return the pairs, ranks and bad responses of any task, gold or not."""
    answers = get_human_answers(task, assignments)
    if has_human_verdict(task):
        flagged = {index for answer in answers + list_unreviewed_answers(task, assignments) for index in answer.flagged}
        return compute_consensus([replace(answers[0], flagged=tuple(flagged))], task.size)
    if not task.verdict:
        return compute_consensus(answers, task.size, min_margin)
    known = SubmittedRanking.load(task.verdict)
    result = compute_consensus(answers or [known], task.size, min_margin)
    pairs = [(winner, loser) for winner, loser in result.pairs if known.ranks[winner] <= known.ranks[loser]]
    return replace(result, pairs=pairs)


def aggregate_ratings(task: Task, assignments: list[Assignment]) -> criteria.Ratings:
    """Return each response's result on each criterion. Where the deciding answers give none, the others' stands."""
    votes = criteria.aggregate_ratings([answer.criteria for answer in get_voting_answers(assignments).values()])
    verdict = criteria.aggregate_ratings([SubmittedRanking.load(task.verdict).criteria] if task.verdict else [])
    deciding, other = (verdict, votes) if has_human_verdict(task) else (votes, verdict)
    missing = [None] * task.size
    return {
        name: [
            fallback if rating is None else rating
            for rating, fallback in zip(deciding.get(name, missing), other.get(name, missing), strict=True)
        ]
        for name in deciding | other
    }
