"""What several answers to one task add up to. Each pair of responses is a vote of its own, so order breaks no tie."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from annotate.answers import FIRST, SECOND, TIE, Pair, SubmittedRanking
from training.records import rank_by_pairs

CLEAR_MARGIN = 2  # with adaptive overlap, the margin that needs no further opinion


@dataclass(frozen=True, slots=True)
class Consensus:
    pairs: list[Pair]  # (winner, loser)
    ranks: list[int]  # an order that agrees with `pairs`; it may also part responses that no pair does
    bad: list[bool]
    disputed: bool  # people contradict each other, and the votes do not decide it


def count_votes(answers: Sequence[SubmittedRanking], size: int) -> dict[Pair, Counter[int]]:
    counts: dict[Pair, Counter[int]] = defaultdict(Counter)
    for answer in answers:
        for pair, verdict in answer.iter_pair_verdicts(size):
            counts[pair][verdict] += 1
    return counts


def find_majority(count: Counter[int]) -> tuple[int, int]:
    """The verdict with the most votes, and its margin over the next one."""
    (top_count, verdict), (second, _), _ = sorted(((count[v], v) for v in (FIRST, TIE, SECOND)), reverse=True)
    return verdict, top_count - second


def compute_consensus(answers: Sequence[SubmittedRanking], size: int, min_margin: int = 1) -> Consensus:
    """Ties, split votes and pairs on a cycle (A over B over C over A) give no pair. Nor does a flagged winner."""
    won = []
    disputed = False
    for (i, j), count in count_votes(answers, size).items():
        verdict, margin = find_majority(count)
        if i != j and verdict != TIE and margin >= min_margin:
            won.append((i, j) if verdict == FIRST else (j, i))
        disputed |= margin == 0 and count[FIRST] > 0 and count[SECOND] > 0
    ordered, ranks = rank_by_pairs(size, won)
    rejections = sum(answer.is_rejection(size) for answer in answers)
    flagged = {index for answer in answers for index in answer.flagged}  # one flag is enough, until an admin has looked
    return Consensus(
        pairs=sorted(pair for pair in ordered if pair[0] not in flagged),
        ranks=ranks,
        bad=[index in flagged or 2 * rejections >= len(answers) > 0 for index in range(size)],
        disputed=disputed or len(ordered) < len(won),
    )


def count_required_answers(answers: Sequence[SubmittedRanking], size: int, overlap: int, adaptive: bool) -> int:
    """How many answers a task needs in all, given those that it has."""
    if not adaptive or len(answers) >= overlap:
        return overlap
    margin = min((find_majority(count)[1] for count in count_votes(answers, size).values()), default=len(answers))
    if margin >= CLEAR_MARGIN:
        return len(answers)
    # One at a time after the first round: the next answer may be the last that is needed.
    return min(overlap, max(CLEAR_MARGIN, len(answers) + 1))
