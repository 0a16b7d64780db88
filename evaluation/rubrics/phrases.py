"""Words and word pairs that people reward or penalize, beyond what a rubric's other criteria explain."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np

from evaluation.rubrics.agreement import ScoredRankings
from evaluation.rubrics.schema import Criterion
from inference.messages import format_answer

MAX_CANDIDATES = 1000
MAX_PHRASES = 6
MIN_PROMPTS = 8  # whose replies use a phrase
MIN_Z_SCORE = 3.2  # With a thousand candidates, a lower bar would admit noise.
MAX_CORRELATION = 0.8  # between two selected phrases


def find_candidates(scored: ScoredRankings) -> tuple[list[str], np.ndarray]:
    """Return the commonest phrases and, for each pair and phrase, 1 if only the preferred reply has it, -1 or 0."""
    phrase_sets = [
        [_list_phrases(format_answer(reply.message)) for reply in record.responses] for record in scored.records
    ]
    by_prompt: dict[str, set[str]] = {}
    for record, row in zip(scored.records, phrase_sets, strict=True):
        by_prompt.setdefault(record.prompt, set()).update(*row)
    counts = Counter(phrase for phrases in by_prompt.values() for phrase in phrases)
    frequent = (phrase for phrase, count in counts.items() if count >= MIN_PROMPTS)
    candidates = sorted(frequent, key=lambda phrase: (-counts[phrase], phrase))[:MAX_CANDIDATES]
    presence = [
        np.array([[phrase in phrases for phrase in candidates] for phrases in row], np.int8) for row in phrase_sets
    ]
    return candidates, np.array(
        [presence[index][winner] - presence[index][loser] for index, winner, loser in scored.pairs]
    )


def select_phrases(differences: np.ndarray, residuals: np.ndarray, groups: np.ndarray) -> list[int]:
    """Return the columns of `differences` that explain the `residuals` of a fit, by a score test over prompts."""
    totals = np.zeros((groups.max(initial=0) + 1, differences.shape[1]))
    np.add.at(totals, groups, differences * residuals[:, None].astype(np.float32))
    z_scores = np.abs(totals.sum(axis=0)) / np.sqrt((totals**2).sum(axis=0) + 1e-12)
    selected: list[int] = []
    for column in np.argsort(-z_scores, kind="stable").tolist():
        if z_scores[column] < MIN_Z_SCORE or len(selected) == MAX_PHRASES:
            break
        direction = totals[:, column] / np.linalg.norm(totals[:, column])
        overlaps = (abs(direction @ totals[:, other]) / np.linalg.norm(totals[:, other]) for other in selected)
        if max(overlaps, default=0) <= MAX_CORRELATION:
            selected.append(column)
    return selected


def build_criterion(phrase: str, weight: float) -> Criterion:
    """Return the criterion that rewards `phrase`, or its absence if `weight` is negative."""
    is_rewarded = weight > 0
    return Criterion(
        name=f"{'says' if is_rewarded else 'avoids'}-{phrase.replace(' ', '-')}"[:60],
        regex=r"(?i)\b" + phrase.replace(" ", r"\W+") + r"\b",
        expect=is_rewarded,
        weight=abs(weight),
        required=False,
        fitted=True,
        rule=f'{"Say" if is_rewarded else "Avoid saying"} "{phrase}".',
    )


def _list_phrases(text: str) -> set[str]:
    words = [word for word in re.findall(r"\w+", text.lower()) if len(word) <= 25]
    return {*words, *map(" ".join, pairwise(words))}
