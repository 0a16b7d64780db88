"""A linear Bradley-Terry model of rankings, fitted with an elastic net and checked by cross-validation.

A few dozen rankings can pick a few features out of a thousand, but cannot fit a neural network. The L1 penalty falls
as rankings are added, and so the model takes in more features. An answer's tone, which no single word
carries, has a ridge regression of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, softmax, stdtrit

FOLDS = 8
PENALTIES = np.array([0.35, 0.25, 0.17, 0.12, 0.07, 0.035])  # L1, for 40 rankings
RIDGE, TONE_RIDGE = 0.1, 0.75
PERMUTATIONS = 4000
TIE_WEIGHT = 1.5  # Ties rule out features that merely come along with the preferred ones.
ITERATIONS = 150
DENSE_WEIGHT = 1.4  # A feature of every answer, such as its length, needs less evidence than one word of hundreds.
SLOPES = np.geomspace(0.1, 8, 20)  # tried in calibrating, for margins of unit size
SIGNIFICANCE = 0.01  # the chance that random rankings pass for a signal, in each of three tests


@dataclass(frozen=True)
class Ranking:
    features: np.ndarray  # (answers, columns)
    pairs: Sequence[tuple[int, int]]  # (winner, loser). A tie is there both ways round: it shows what does not matter.


@dataclass(frozen=True)
class RewardHead:
    """A reward's unit is the standard deviation of rewards among the answers to one prompt."""

    fold_weights: np.ndarray  # (columns, folds), each fitted without its fold
    slope: float  # an answer is preferred with probability expit(slope * its lead in reward)
    accuracy: float  # on the pairs of rankings that were left out of the fit
    accuracy_interval: tuple[float, float]  # 95%
    has_signal: bool
    rankings: int  # that prefer some answer to another

    @property
    def weights(self) -> np.ndarray:
        return self.fold_weights.mean(1)


def drop_ties(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The pairs that are not ties."""
    return [(winner, loser) for winner, loser in pairs if (loser, winner) not in pairs]


def fit(rankings: Sequence[Ranking], is_sparse: np.ndarray) -> RewardHead:
    """`is_sparse` marks the columns that count one word or pair of tokens. Columns past its end are axes of tone."""
    rankings = sorted(rankings, key=lambda ranking: not drop_ties(ranking.pairs))  # Folds share out the decided ones.
    count, named = sum(bool(drop_ties(ranking.pairs)) for ranking in rankings), len(is_sparse)
    centred = np.concatenate([ranking.features - ranking.features.mean(0) for ranking in rankings])
    differences = np.array([r.features[winner] - r.features[loser] for r in rankings for winner, loser in r.pairs])
    ranking_of = np.repeat(np.arange(len(rankings)), [len(ranking.pairs) for ranking in rankings])
    is_decided = np.array([pair[::-1] not in ranking.pairs for ranking in rankings for pair in ranking.pairs])
    pair_weights = np.where(is_decided, 1, TIE_WEIGHT / 2)
    pair_weights /= np.bincount(ranking_of, np.where(is_decided, 1, 0.5))[ranking_of]  # Large rankings weigh no more.
    pair_weights /= pair_weights[is_decided].sum()
    left_out = (ranking_of % FOLDS)[:, None] == np.arange(FOLDS)

    weights = np.zeros((centred.shape[1], len(PENALTIES) + 1, FOLDS), np.float32)  # The last candidate is the tone.
    scale, penalties = _compute_column_scales(centred[:, :named].std(0), is_sparse), PENALTIES * np.sqrt(40 / count)
    scaled = _fit_elastic_net(differences[:, :named] * scale, pair_weights[:, None] * ~left_out, penalties)
    weights[:named, :-1] = scaled * scale[:, None, None]
    tone = _fit_tone(rankings, named)
    if tone is not None:
        weights[named:, -1] = tone / (centred[:, named:] @ tone.mean(1)).std()

    # The candidates are averaged by how well each predicts the rankings that it has not seen.
    margins = (np.tensordot(differences, weights, 1) * left_out[:, None]).sum(2)  # (pairs, candidates)
    sizes = np.sqrt(pair_weights @ margins**2).clip(min=0.05)
    evidence = np.array([_calibrate(column, pair_weights)[1] * count for column in (margins / sizes).T])

    def compute_accuracy(margin: np.ndarray) -> tuple[float, float]:
        """With its standard error, whose square doubles since each ranking is both judged and judged by."""
        judged = ranking_of[is_decided]
        right = np.bincount(judged, (np.sign(margin[is_decided]) + 1) / 2) / np.bincount(judged)
        return float(right.mean()), float(right.std(ddof=1) * np.sqrt(2 / count))

    accuracy, error = compute_accuracy(margins[:, :-1] @ (softmax(evidence[:-1]) / sizes[:-1]))
    predicts = bool(accuracy - stdtrit(count - 1, 1 - SIGNIFICANCE) * error > 0.5 + 1e-9)
    gradients = np.array([sum(r.features[a] - r.features[b] for a, b in r.pairs) / len(r.pairs) for r in rankings])
    stands_out = predicts or _is_significant(gradients[:, :named] * scale, lambda sums: abs(sums).max(-1))
    admitted = [stands_out or tone is None] * len(PENALTIES) + [tone is not None]
    shares = softmax(np.where(admitted, evidence, -np.inf)) / sizes
    fold_weights = np.einsum("cpf,p->cf", weights, shares)
    unit = float((centred @ fold_weights.mean(1)).std()) or 1.0
    margin = margins @ shares / unit
    accuracy, error = compute_accuracy(margin)
    reach = float(stdtrit(count - 1, 0.975)) * error
    return RewardHead(
        (fold_weights / unit).astype(np.float32),
        _calibrate(margin, pair_weights)[0],
        accuracy,
        (max(0.0, accuracy - reach), min(1.0, accuracy + reach)),
        stands_out or tone is not None,
        count,
    )


def _is_significant(gradients: np.ndarray, size: Callable[[np.ndarray], np.ndarray]) -> bool:
    """A permutation test: the rankings' pulls add up to more than they would with each one reversed at random."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (PERMUTATIONS, len(gradients)))
    return bool(np.mean(size(signs @ gradients) >= size(gradients.sum(0)) - 1e-5) < SIGNIFICANCE)


def _fit_tone(rankings: Sequence[Ranking], start: int) -> np.ndarray | None:
    """A ridge regression of net wins on the columns from `start` on: (columns, folds), or None for chance."""
    tones, gradients = [], []
    for ranking in rankings:
        centred_tone = ranking.features[:, start:] - ranking.features[:, start:].mean(0)
        tones.append(centred_tone := centred_tone / (np.linalg.norm(centred_tone) + 1e-9))
        gradients.append(
            sum(centred_tone[winner] - centred_tone[loser] for winner, loser in ranking.pairs) / len(centred_tone)
        )
    stacked_gradients = np.array(gradients)
    if not _is_significant(stacked_gradients, lambda sums: np.linalg.norm(sums, axis=-1)):
        return None
    folds = []
    for fold in range(FOLDS):
        train_indices = np.flatnonzero(np.arange(len(rankings)) % FOLDS != fold)
        rows = np.concatenate([tones[i] for i in train_indices])
        folds.append(
            np.linalg.solve(rows.T @ rows + TONE_RIDGE * np.eye(rows.shape[1]), stacked_gradients[train_indices].sum(0))
        )
    return np.array(folds).T


def _compute_column_scales(spread: np.ndarray, is_sparse: np.ndarray) -> np.ndarray:
    """Standardizes the columns, but for rare words, whose few occurrences would then explain any ranking."""
    varies = spread > 1e-6
    common = np.quantile(spread[is_sparse & varies], 0.95) if (is_sparse & varies).any() else 1.0
    emphasis = np.where(is_sparse, np.sqrt((spread / common).clip(max=1)), DENSE_WEIGHT)
    return (varies * emphasis / spread.clip(min=1e-6)).astype(np.float32)


def _fit_elastic_net(differences: np.ndarray, pair_weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """FISTA (Beck and Teboulle, 2009), for all penalties and folds at once: (columns, penalties, folds)."""
    shares = np.tile(pair_weights * FOLDS / (FOLDS - 1), len(penalties)).astype(np.float32)
    weighted = differences * np.sqrt(shares.max(1, keepdims=True))
    direction = np.ones(differences.shape[1], np.float32)
    for _ in range(20):  # Power iteration finds the greatest curvature, which limits the step.
        direction = weighted.T @ (weighted @ (direction / (np.linalg.norm(direction) + 1e-12)))
    step = np.float32(1 / (np.linalg.norm(direction) / 4 * 1.1 + RIDGE))
    threshold = (step * np.repeat(penalties, FOLDS)).astype(np.float32)
    weights = ahead = np.zeros((differences.shape[1], len(threshold)), np.float32)
    for iteration in range(ITERATIONS):
        moved = ahead + step * (differences.T @ (expit(-differences @ ahead) * shares) - RIDGE * ahead)
        shrunk = moved - moved.clip(-threshold, threshold)
        ahead, weights = shrunk + iteration / (iteration + 3) * (shrunk - weights), shrunk
    return weights.reshape(-1, len(penalties), FOLDS)


def _calibrate(margins: np.ndarray, pair_weights: np.ndarray) -> tuple[float, float]:
    """The slope that makes these margins likeliest, and the mean log-likelihood with it."""
    likelihoods = pair_weights @ log_expit(margins[:, None] * SLOPES)
    return float(SLOPES[likelihoods.argmax()]), float(likelihoods.max())
