"""Scores with 95% intervals, and paired tests between two models on the same items."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Z = 1.959963984540054
SIGNIFICANCE = 0.05
BETS = 200
MCNEMAR = "McNemar's exact test"
MIN_STANDARD_ERROR = 1e-9  # below this, the scores have no spread


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None  # None where a single item says nothing about the spread
    high: float | None


@dataclass(frozen=True)
class Difference(Estimate):
    """The first model's score minus the second's."""

    p_value: float
    test: str
    count: int
    higher: int  # items on which the first scored higher
    lower: int

    @property
    def significant(self) -> bool:
        includes_zero = self.low is not None and self.high is not None and self.low <= 0 <= self.high
        return self.p_value < SIGNIFICANCE and not includes_zero


def estimate(scores: Sequence[float], weights: Sequence[float] | None = None, *, bounded: bool = True) -> Estimate:
    """The mean, with Wilson's interval for right-or-wrong scores and Student's for the rest.

    `bounded` scores lie between 0 and 1. Their spread is taken with one more item at each end, so that a few equal
    scores do not look certain.
    """
    weights = weights or [1.0] * len(scores)
    mean = _compute_mean(scores, weights)
    if not bounded:
        margin = _compute_margin(scores, weights)
        return Estimate(mean, None, None) if margin is None else Estimate(mean, mean - margin, mean + margin)
    if _is_binary(scores, weights):
        return compute_wilson_interval(mean, len(scores))
    padded = [*scores, 0.0, 1.0], [*weights, 1.0, 1.0]
    return _make_bounded_estimate(mean, _compute_mean(*padded), _compute_margin(*padded) or 0.0)


def compute_wilson_interval(mean: float, n: int) -> Estimate:
    """A share of `n` trials."""
    centre = (mean + Z**2 / (2 * n)) / (1 + Z**2 / n)
    return _make_bounded_estimate(
        mean, centre, Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    )


def compute_confidence_sequence(wins: int, ties: int, losses: int) -> Estimate:
    """The win rate, a tie being half a win, with an interval that holds at every number of votes at once.

    So it may be read after each vote, and voting may stop whenever it suits. A rate is ruled out when a mixture of
    fixed bets against it has multiplied its stake by 1 / SIGNIFICANCE, which by Ville's inequality happens to the true
    rate with at most that probability, ever (a universal portfolio, as in Orabona and Jun, 2023).
    """
    mean = (wins + ties / 2) / (wins + ties + losses)
    bets = [(step + 0.5) / BETS for step in range(BETS)]  # the share of the stake that is put on a win

    def is_rejected(rate: float) -> bool:
        payoffs = ((bet / rate, (1 - bet) / (1 - rate)) for bet in bets)
        gains = [wins * math.log(a) + ties * math.log((a + b) / 2) + losses * math.log(b) for a, b in payoffs]
        best = max(gains)
        return best + math.log(sum(math.exp(gain - best) for gain in gains) / BETS) >= -math.log(SIGNIFICANCE)

    return Estimate(mean, _find_bound(mean, 0.0, is_rejected), _find_bound(mean, 1.0, is_rejected))


def compare(
    first: Sequence[float],
    second: Sequence[float],
    weights: Sequence[float] | None = None,
    *,
    bounded: bool = True,
    model_error: float = 0.0,
) -> Difference:
    """McNemar's exact test for right-or-wrong scores, and the paired t-test for the rest.

    `bounded` scores lie between 0 and 1. `model_error` is a standard error to add to that of the sample.
    """
    from scipy.special import stdtr, stdtrit

    count, weights = len(first), weights or [1.0] * len(first)
    differences = [a - b for a, b in zip(first, second, strict=True)]
    mean = _compute_mean(differences, weights)
    higher = sum(difference > 0 for difference in differences)
    lower = sum(difference < 0 for difference in differences)
    sign_p_value = min(1.0, 2 * compute_sign_tail(max(higher, lower), min(higher, lower)))
    if _is_binary(first, weights) and _is_binary(second, weights) and not model_error:
        low, high = _compute_tango_interval(higher, lower, count)
        if sign_p_value >= SIGNIFICANCE:  # The exact test is the stricter, and the interval must not contradict it.
            low, high = min(low, 0.0), max(high, 0.0)
        return Difference(mean, low, high, sign_p_value, MCNEMAR, count, higher, lower)
    error = math.hypot(_compute_standard_error(differences, weights), model_error)
    if error < MIN_STANDARD_ERROR or count == 1:  # A t-test would be certain after two items.
        lower_bound, upper_bound = compute_constant_interval(mean, count) if bounded else (None, None)
        return Difference(mean, lower_bound, upper_bound, sign_p_value, "sign test", count, higher, lower)
    margin = float(stdtrit(count - 1, 1 - SIGNIFICANCE / 2)) * error
    p_value = 2 * float(stdtr(count - 1, -abs(mean) / error))
    return Difference(mean, mean - margin, mean + margin, p_value, "paired t-test", count, higher, lower)


def compute_sign_tail(successes: int, failures: int) -> float:
    """Return the probability of at least `successes` heads in `successes + failures` tosses of a fair coin."""
    count = successes + failures
    log_scale = math.lgamma(count + 1) - count * math.log(2)
    terms = (log_scale - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(failures + 1))
    return min(1.0, math.fsum(map(math.exp, terms))) if successes else 1.0


def compute_constant_interval(difference: float, count: int) -> tuple[float, float]:
    """Return the interval of a mean in [-1, 1] when all `count` items equal `difference`.

    By Wilson's bound, a share of all items may differ although none of the sample did, and may lie at either extreme.
    """
    unseen_share = Z**2 / (count + Z**2)
    return difference - unseen_share * (1 + difference), difference + unseen_share * (1 - difference)


def _compute_tango_interval(higher: int, lower: int, count: int) -> tuple[float, float]:
    """Return the score interval of a difference of paired proportions (Tango, 1998), which suits a margin."""

    def is_rejected(difference: float) -> bool:
        linear = (2 * count - higher + lower) * difference - higher - lower
        discriminant = linear**2 + 8 * count * lower * difference * (1 - difference)
        lower_share = (math.sqrt(max(discriminant, 0.0)) - linear) / (4 * count)
        variance = count * (2 * lower_share + difference * (1 - difference))
        return (higher - lower - count * difference) ** 2 > Z**2 * variance

    mean = (higher - lower) / count
    return _find_bound(mean, -1.0, is_rejected), _find_bound(mean, 1.0, is_rejected)


def _find_bound(inside: float, outside: float, is_rejected: Callable[[float], bool]) -> float:
    """Bisect for the value between `inside` and `outside` at which `is_rejected` turns true."""
    while abs(outside - inside) > 1e-5:
        middle = (inside + outside) / 2
        inside, outside = (inside, middle) if is_rejected(middle) else (middle, outside)
    return outside


def estimate_pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of Chen et al. (2021) that at least one of k samples passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _make_bounded_estimate(mean: float, centre: float, margin: float) -> Estimate:
    return Estimate(mean, max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))


def _is_binary(scores: Sequence[float], weights: Sequence[float]) -> bool:
    return set(scores) <= {0, 1} and set(weights) == {1}


def _compute_mean(scores: Sequence[float], weights: Sequence[float]) -> float:
    return math.fsum(score * weight for score, weight in zip(scores, weights, strict=True)) / math.fsum(weights)


def _compute_standard_error(scores: Sequence[float], weights: Sequence[float]) -> float:
    """Of a weighted mean, taken as a ratio of two sums. With equal weights it is the usual one."""
    n, mean = len(scores), _compute_mean(scores, weights)
    squares = math.fsum((weight * (score - mean)) ** 2 for score, weight in zip(scores, weights, strict=True))
    return math.sqrt(squares * n / (n - 1)) / math.fsum(weights) if n > 1 else 0.0


def _compute_margin(scores: Sequence[float], weights: Sequence[float]) -> float | None:
    from scipy.special import stdtrit

    error = _compute_standard_error(scores, weights)
    return None if error < MIN_STANDARD_ERROR else float(stdtrit(len(scores) - 1, 1 - SIGNIFICANCE / 2)) * error
