"""Which two models meet in a blind battle."""

import math
import random
from collections.abc import Sequence
from itertools import combinations

from evaluation.ratings import ELO_PER_LOGIT, Leaderboard, ModelRating, Z

UNKNOWN_VARIANCE = 4.0  # of the gap, in logits, between models that no votes join


def compute_information_gain(a: ModelRating | None, b: ModelRating | None) -> float:
    """The information that one more vote is expected to give about the gap between two models.

    It is high where the gap is uncertain and the result is open.
    """
    chance, variance = 0.5, UNKNOWN_VARIANCE
    if a and b and a.group == b.group:
        chance = 1 / (1 + math.exp((b.rating - a.rating) / ELO_PER_LOGIT))
        variance = min(variance, sum(((rating.high - rating.low) / (2 * Z * ELO_PER_LOGIT)) ** 2 for rating in (a, b)))
    return math.log1p(variance * chance * (1 - chance)) / 2


def sample_pair(names: Sequence[str], board: Leaderboard) -> tuple[str, str]:
    """A pair, with a chance in proportion to its worth. Always taking the best would tell voters who is playing."""
    rated = {rating.model: rating for rating in board.ratings}
    pairs = list(combinations(names, 2))
    return random.choices(pairs, [compute_information_gain(rated.get(a), rated.get(b)) for a, b in pairs])[0]
