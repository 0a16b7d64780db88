"""A linear Bradley-Terry model of which reply people prefer, for a few dozen rankings and upward.

So few rankings cannot weigh thirty features from nothing. Each weight therefore has a prior, which the rankings
overrule as they accumulate. The prior is heavy-tailed (Student's t, fitted by EM), so that one feature that clearly
matters gets a large weight while the others stay small.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

FOLD_COUNT = 5
NEWTON_STEPS = 12
DEGREES_OF_FREEDOM = 2.0
SPREADS = (0.04, 0.12, 0.3)  # candidates for the prior's scale, in logits for a typical difference in a feature


@dataclass(frozen=True)
class Comparisons:
    differences: np.ndarray  # (pairs, features): the preferred reply's values less the other's
    weights: np.ndarray  # (pairs,)
    groups: np.ndarray  # (pairs,): pairs with one prompt have one group, and are never split between folds

    def select(self, mask: np.ndarray) -> "Comparisons":
        return Comparisons(self.differences[mask], self.weights[mask], self.groups[mask])

    def iter_folds(self) -> Iterator[np.ndarray]:
        """Yield the mask of each fold's held-out pairs."""
        distinct_groups, indices = np.unique(self.groups, return_inverse=True)
        for fold in range(min(FOLD_COUNT, len(distinct_groups))):
            yield indices % FOLD_COUNT == fold


@dataclass(frozen=True)
class Prior:
    """Weights are in logits for a typical difference in their feature. Each array has one entry for each feature."""

    means: np.ndarray
    resolutions: np.ndarray  # the smallest difference that counts as typical
    is_nonnegative: np.ndarray
    factors: np.ndarray  # (factors, features): directions in which weights move together, by one standard deviation


def compute_scales(comparisons: Comparisons, prior: Prior) -> np.ndarray:
    """Return the typical difference in each feature."""
    squares = comparisons.weights @ comparisons.differences**2 / max(comparisons.weights.sum(), 1e-9)
    return np.sqrt(squares + prior.resolutions**2)


def fit_weights(comparisons: Comparisons, prior: Prior) -> np.ndarray:
    """Return the weight of each feature: the fits at each of SPREADS, averaged by their cross-validated likelihood."""
    log_likelihoods = np.zeros(len(SPREADS))
    for held_out in comparisons.iter_folds():
        for index, spread in enumerate(SPREADS):
            logits = comparisons.differences[held_out] @ _maximize_posterior(
                comparisons.select(~held_out), prior, spread
            )
            log_likelihoods[index] -= comparisons.weights[held_out] @ np.logaddexp(0, -logits)
    shares = np.exp(log_likelihoods - log_likelihoods.max())
    return shares @ np.array([_maximize_posterior(comparisons, prior, spread) for spread in SPREADS]) / shares.sum()


def compute_residuals(logits: np.ndarray) -> np.ndarray:
    """Return the probability that the model gives to the opposite of each preference."""
    return 0.5 - 0.5 * np.tanh(logits / 2)


def _maximize_posterior(comparisons: Comparisons, prior: Prior, spread: float) -> np.ndarray:
    scales = compute_scales(comparisons, prior)
    features, pair_weights = comparisons.differences / scales, comparisons.weights
    weights, variances = prior.means.copy(), np.full(len(scales), spread**2)
    for _ in range(NEWTON_STEPS):
        precision = np.linalg.inv(np.diag(variances) + prior.factors.T @ prior.factors)
        residuals = compute_residuals(features @ weights)
        curvature = (features.T * (pair_weights * residuals * (1 - residuals))) @ features
        covariance = np.linalg.inv(curvature + precision)
        step = covariance @ (features.T @ (pair_weights * residuals) - precision @ (weights - prior.means))
        weights = weights + step / max(1.0, np.abs(step).max())
        # The E-step: each weight's own deviation, apart from the factors, sets its variance.
        projection = variances[:, None] * precision
        deviations = projection @ (weights - prior.means)
        uncertainties = variances * (1 - np.diag(projection)) + ((projection @ covariance) * projection).sum(axis=1)
        variances = (DEGREES_OF_FREEDOM * spread**2 + deviations**2 + uncertainties) / (DEGREES_OF_FREEDOM + 1)
    return np.where(prior.is_nonnegative, np.maximum(weights, 0), weights) / scales
