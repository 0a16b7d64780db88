"""Choosing the next token from a row of logits."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from inference.errors import Refused
from inference.protocol import Sampling

_BLOCK_SIZE = 256  # A running sum over the whole vocabulary costs more than all the rest, so it is taken in two levels.
GREEDY_TEMPERATURE = 1e-5  # Below it, the likeliest token is taken.


class Draw(NamedTuple):
    """All that a runner needs to sample one token on its device."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float  # from [0, 1)


class SampledToken(NamedTuple):
    """The result of a `Draw`."""

    token: int
    logprob: float  # under the model itself, before temperature and truncation


def make_rng(seed: int | None, *index: int) -> np.random.Generator:
    """Return a generator that is independent for each `index` of `seed`."""
    return np.random.default_rng(np.random.SeedSequence(None if seed is None else seed % 2**64, spawn_key=index))


class Sampler:
    """The tokens of one sample, for every kind of model. Logits may be natural log-probabilities, -inf included."""

    def __init__(self, sampling: Sampling, random: np.random.Generator, prompt: Iterable[int] = ()) -> None:
        self._sampling, self._random = sampling, random
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()
        self._planned_uniforms: deque[float] = deque()

    @property
    def adjusts_logits(self) -> bool:
        """Whether a bias or a penalty applies. Only `choose` computes those."""
        sampling = self._sampling
        is_penalized = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
        return bool(is_penalized or sampling.logit_bias)

    def plan_draws(self, count: int) -> list[Draw]:
        """Return the draws of the next `count` tokens. A draw is repeated until `accept` has consumed it."""
        while len(self._planned_uniforms) < count:
            self._planned_uniforms.append(self._random.random())
        sampling = self._sampling
        parameters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        return [Draw(*parameters, self._planned_uniforms[index]) for index in range(count)]

    def accept(self, sampled: SampledToken) -> int:
        """Consume the first planned draw, whose result is `sampled`, and return its token."""
        _check_finite(sampled.logprob)
        self._planned_uniforms.popleft()
        return sampled.token

    def record_token(self, token: int) -> None:
        """Count a token that the reply now holds, for the penalties."""
        self._seen.add(token)
        self._counts[token] += 1

    def choose(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """Bias, penalties, temperature, top-k, top-p and min-p, in that order, among the `allowed` ids or all.

        It draws at most one random number, and leaves `logits` unchanged.
        """
        sampling, logits = self._sampling, self._apply_penalties(logits)
        ids = allowed  # of the tokens still in the running; None while those are all
        if allowed is not None:
            logits = logits[allowed]
        best = int(logits.argmax())
        _check_finite(logits[best])
        if sampling.temperature < GREEDY_TEMPERATURE or len(logits) == 1:
            return best if ids is None else int(ids[best])
        weights, largest = logits, logits[best]

        def select(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return indices if ids is None else ids[indices], weights[indices]

        if 0 < sampling.top_k < len(logits):
            ids, weights = select(_select_top_k(logits, sampling.top_k))
        weights = weights - largest
        weights *= np.float32(1 / sampling.temperature)
        np.exp(np.maximum(weights, np.float32(-80), out=weights), out=weights)  # Subnormal results are slow.
        if sampling.top_p < 1:
            ids, weights = select(_select_nucleus(weights, sampling.top_p))
        if sampling.min_p:  # The likeliest token's weight is 1.
            ids, weights = select(np.flatnonzero(weights >= sampling.min_p))
        drawn = _draw_index(weights, self._random.random())
        return drawn if ids is None else int(ids[drawn])

    def _apply_penalties(self, logits: np.ndarray) -> np.ndarray:
        if not self.adjusts_logits:
            return logits
        sampling = self._sampling
        logits = logits.copy()
        if bias := sampling.logit_bias:
            valid_tokens = [token for token in bias if token < len(logits)]
            logits[valid_tokens] += [bias[token] for token in valid_tokens]
        if (penalty := sampling.repetition_penalty) != 1:
            ids = np.fromiter(self._seen, int)
            logits[ids] = np.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), int)
            logits[np.fromiter(self._counts, int)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        return logits


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    best = logits.max()
    _check_finite(best)
    shifted = logits - best
    return shifted - np.log(np.exp(shifted).sum())


def find_top_indices(values: np.ndarray, count: int) -> list[int]:
    """The indexes of the largest values, largest first."""
    if not (count := min(count, len(values))):
        return []
    ids = _select_top_k(values, count)
    return ids[np.argsort(-values[ids], kind="stable")].tolist()


def _select_top_k(values: np.ndarray, k: int) -> np.ndarray:
    """In no order. The maxima of k runs are k values, so nothing under the least of them needs partitioning."""
    maxima = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK_SIZE))
    if k > len(maxima):
        return np.argpartition(values, -k)[-k:]
    ids = np.flatnonzero(values >= np.partition(maxima, -k)[-k])
    return ids[np.argpartition(values[ids], -k)[-k:]]


def _select_nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """The fewest tokens that hold `top_p` of the weight. Those too light to matter even together are not sorted."""
    total = weights.sum()
    heavy = np.flatnonzero(weights >= min(1, total * (1 - top_p) / len(weights)))
    heavy = heavy[np.argsort(-weights[heavy])]
    return heavy[: np.searchsorted(np.cumsum(weights[heavy], dtype=np.float64), total * top_p) + 1]


def _draw_index(weights: np.ndarray, uniform: float) -> int:
    runs = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE)), dtype=np.float64)
    point = uniform * runs[-1]
    run = int(np.searchsorted(runs[:-1], point, side="right"))
    within = np.cumsum(weights[run * _BLOCK_SIZE : (run + 1) * _BLOCK_SIZE], dtype=np.float64)
    # The two sums round differently, and the point must not pass the run's last possible token.
    point = min(point - (runs[run - 1] if run else 0), within[-1] * (1 - 1e-12))
    return run * _BLOCK_SIZE + int(np.searchsorted(within[:-1], point, side="right"))


def _check_finite(best: float) -> None:
    if not np.isfinite(best):
        raise Refused("The model's output is not a number. Its weights are damaged, or training made it diverge.")
