"""Bradley-Terry ratings on the Elo scale, with 95% intervals.

A tie is half a win. The fit is maximum likelihood by Newton's method, so the order of the votes does not matter.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from inference.errors import Refused

MEAN = 1000.0
ELO_PER_LOGIT = 400 / math.log(10)
Z = 1.959964
MAX_MODELS = 1000
# The prior is at half strength for two models whose gap has this variance, in logits: a standard error of 87 points.
FADE_VARIANCE = 0.25
# Ties narrow an interval, but never further than if this many more votes had been decisive.
MIN_DECISIVE_VOTES = 3.0


class PairOutcome(NamedTuple):
    """`votes` comparisons with the same result."""

    a: str
    b: str
    score: float  # a's: 1, 0.5 or 0
    votes: int = 1
    weight: float = 1.0  # of each vote; less than 1 for votes that are not independent
    style: tuple[float, ...] = ()  # how much more of each trait a's answer had, from -1 to 1


@dataclass(frozen=True)
class ModelRating:
    model: str
    rating: float
    low: float
    high: float
    votes: int
    group: int  # models that no chain of votes joins are in different groups, each with mean 1000; 1 is the largest
    rank: int = 1


@dataclass(frozen=True)
class Leaderboard:
    ratings: list[ModelRating] = field(default_factory=list)  # by group, then best first
    head_to_head: dict[tuple[str, str], tuple[float, int]] = field(default_factory=dict)  # first's points, and votes
    style: list[tuple[float, float]] = field(default_factory=list)  # points for one standard deviation, and ± 95%


@dataclass(frozen=True)
class _VoteRows:
    """Comparisons of model a[i] with model b[i], of which a wins the share score[i]."""

    models: int
    a: np.ndarray
    b: np.ndarray
    score: np.ndarray
    weight: np.ndarray
    style: np.ndarray  # (rows, traits)

    def compute_logits(self, theta: np.ndarray) -> np.ndarray:
        return theta[self.a] - theta[self.b] + self.style @ theta[self.models :]

    def compute_probabilities(self, theta: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(self.compute_logits(theta) / 2)

    def sum_by_model(self, values: np.ndarray, sign: int) -> np.ndarray:
        return np.bincount(self.a, values, self.models) + sign * np.bincount(self.b, values, self.models)

    def sum_by_pair(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.a * self.models + self.b, values, self.models**2).reshape(self.models, -1)

    def compute_gram(self, weights: np.ndarray) -> np.ndarray:
        """X'WX, without building the mostly empty X."""
        pairs = self.sum_by_pair(weights)
        weighted = self.style * weights[:, None]
        mixed = np.array([self.sum_by_model(trait, -1) for trait in weighted.T]).reshape(-1, self.models)
        return np.block([[_compute_laplacian(pairs + pairs.T), mixed.T], [mixed, self.style.T @ weighted]])

    def add_ties(self, ties: np.ndarray) -> "_VoteRows":
        a, b = np.nonzero(np.triu(ties))
        tie_columns = (a, b, np.full(len(a), 0.5), ties[a, b], np.zeros((len(a), self.style.shape[1])))
        columns = (self.a, self.b, self.score, self.weight, self.style)
        return _VoteRows(self.models, *(np.concatenate(pair) for pair in zip(columns, tie_columns, strict=True)))


def fit_ratings(outcomes: Iterable[PairOutcome]) -> Leaderboard:
    """Rate every model that met another. If the outcomes have traits of style, their effect is taken out."""
    valid_outcomes = [outcome for outcome in outcomes if outcome.a != outcome.b and outcome.votes]
    if not valid_outcomes:
        return Leaderboard()
    firsts, seconds, scores, counts, weights, styles = zip(*valid_outcomes, strict=True)
    names = sorted({*firsts, *seconds})
    if len(names) > MAX_MODELS:
        raise Refused(f"The votes name {len(names):,} models, and a leaderboard holds at most {MAX_MODELS:,}.")
    index = {name: i for i, name in enumerate(names)}
    a, b = (np.array([index[name] for name in side]) for side in (firsts, seconds))
    votes, style = np.array(counts, float), np.array(styles, float)
    spread = np.sqrt(np.average(style**2, axis=0, weights=votes))  # not centred: swapping the sides only flips signs
    rows = _VoteRows(len(names), a, b, np.array(scores, float), votes * weights, style / np.where(spread, spread, 1))

    vote_counts = rows.sum_by_pair(votes) + rows.sum_by_pair(votes).T
    points = rows.sum_by_pair(votes * rows.score) + rows.sum_by_pair(votes * (1 - rows.score)).T
    groups = _find_components(vote_counts)
    theta, error = _estimate(rows, groups)
    elo_offsets, margin, size = ELO_PER_LOGIT * theta, Z * ELO_PER_LOGIT * error, len(names)
    middle, low, high = (np.round(MEAN + elo_offsets + side * margin, 6)[:size] for side in (0, -1, 1))
    columns = (middle, low, high, vote_counts.sum(axis=1).astype(int), groups)
    ratings = [ModelRating(*row) for row in zip(names, *(column.tolist() for column in columns), strict=True)]
    return Leaderboard(
        assign_ranks(ratings),
        {
            (names[i], names[j]): (float(points[i, j]), int(vote_counts[i, j]))
            for i, j in zip(*np.nonzero(vote_counts), strict=True)
        },
        list(zip(elo_offsets[size:].tolist(), margin[size:].tolist(), strict=True)),
    )


def assign_ranks(ratings: Sequence[ModelRating]) -> list[ModelRating]:
    """In order. A rank is one more than the number of models in the group whose interval lies wholly above."""
    return [
        replace(entry, rank=1 + sum(other.low > entry.high and other.group == entry.group for other in ratings))
        for entry in sorted(ratings, key=lambda entry: (entry.group, -entry.rating, entry.model))
    ]


def iter_ranking_pairs(ranks: Sequence[int]) -> Iterator[tuple[int, int, float, float]]:
    """Each pair in a ranking: the two positions, the first one's score, and a weight.

    The pairs are not independent. A rank sum among K has (K + 1) / 3 times the variance of as many separate votes.
    """
    for (i, first), (j, second) in combinations(enumerate(ranks), 2):
        yield i, j, 0.5 if first == second else float(first < second), 3 / (len(ranks) + 1)


def _find_components(vote_counts: np.ndarray) -> np.ndarray:
    label = np.arange(len(vote_counts))
    while (
        label != (lowest := np.minimum(label, np.where(vote_counts > 0, label, len(vote_counts)).min(axis=1)))
    ).any():
        label = lowest[lowest]
    _, inverse, sizes = np.unique(label, return_inverse=True, return_counts=True)
    return 1 + np.argsort(np.argsort(-sizes, kind="stable"))[inverse]


def _estimate(rows: _VoteRows, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Strengths then style effects, in logits, and their standard errors.

    The prior is about one tie for each model, spread over pairs by their leverage, as in Firth (1993). It keeps an
    unbeaten model finite. A second fit fades it out wherever the first shows that the votes settle the gap.
    """
    size, traits = rows.models, rows.style.shape[1]
    same = groups == groups[:, None]
    # Votes fix only differences. This penalty holds each group's mean at 0, and gives each trait a unit normal prior.
    penalty = np.eye(size + traits)
    penalty[:size, :size] = same / same.sum(axis=1)
    pairs = rows.sum_by_pair(rows.weight) + rows.sum_by_pair(rows.weight).T
    leverage = pairs * _compute_difference_variances(np.linalg.inv(_compute_laplacian(pairs) + penalty[:size, :size]))
    theta, inverse = _fit_parameters(rows.add_ties(leverage), penalty, np.zeros(size + traits))
    squared_variances = _compute_difference_variances(inverse[:size, :size]) ** 2
    padded = rows.add_ties(leverage * squared_variances / (squared_variances + FADE_VARIANCE**2))
    theta, inverse = _fit_parameters(padded, penalty, theta)

    # A vote's variance is p(1 - p) less a quarter of the chance of a tie, which is estimated for each model.
    probabilities = padded.compute_probabilities(theta)
    variances = padded.weight * probabilities * (1 - probabilities)
    tied = rows.sum_by_model(rows.weight * (rows.score == 0.5), 1)
    left = np.maximum(
        1 - tied / (4 * padded.sum_by_model(variances, 1) + MIN_DECISIVE_VOTES),
        MIN_DECISIVE_VOTES / (tied + MIN_DECISIVE_VOTES),
    )
    noise = padded.compute_gram(variances * (left[padded.a] + left[padded.b]) / 2)
    noise[size:, size:] += np.eye(traits)
    return theta, np.sqrt(np.diag(inverse @ noise @ inverse))


def _fit_parameters(rows: _VoteRows, penalty: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best parameters, and the inverse of the curvature there."""

    def compute_loss(parameters: np.ndarray) -> float:
        gaps = rows.compute_logits(parameters)
        return rows.weight @ (np.logaddexp(0, gaps) - rows.score * gaps) + parameters @ penalty @ parameters / 2

    for _ in range(100):
        probabilities = rows.compute_probabilities(theta)
        residual = rows.weight * (rows.score - probabilities)
        gradient = np.concatenate([rows.sum_by_model(residual, -1), residual @ rows.style]) - penalty @ theta
        inverse = np.linalg.inv(rows.compute_gram(rows.weight * probabilities * (1 - probabilities)) + penalty)
        step = inverse @ gradient
        while np.abs(step).max() > 0.1 and compute_loss(theta + step) > compute_loss(theta):
            step /= 2
        theta = theta + step
        if np.abs(step).max() < 1e-7:
            break
    return theta, inverse


def _compute_laplacian(pairs: np.ndarray) -> np.ndarray:
    return np.diag(pairs.sum(axis=1)) - pairs


def _compute_difference_variances(covariance: np.ndarray) -> np.ndarray:
    return np.diag(covariance) + np.diag(covariance)[:, None] - 2 * covariance
