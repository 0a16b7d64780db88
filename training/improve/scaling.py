"""Choosing the trained adapter's scale: the largest that wins no less and harms no replies.

A larger scale costs one check, which is far cheaper than further rounds. Scale 0 is the reference model.
"""

from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from evaluation.rubrics.style import STYLE_FEATURES, StyleInput
from inference.degeneration import count_degenerate
from inference.messages import format_answer
from inference.protocol import Sampling
from training.config.task import Event, Note, TrainingProgress
from training.data.packing import Example
from training.improve.method import ImproveMethod
from training.rewards import Case

WIN_RATE_NOISE = 0.03  # Win rates within this of each other count as equal.
SUFFICIENT_WIN_RATE = 0.95  # Past this, a larger scale only adds drift.
MAX_DEGENERATE_INCREASE = 0.05  # as a share of the replies
MIN_RETAINED_SHARE = 0.75  # of the reference model's prompt coverage, and of its distinct replies
NO_GAIN = "the replies did not get better"


@dataclass(frozen=True)
class Check:
    """The replies at one scale. The field names are those of stored results."""

    share: float  # the adapter's scale
    win_rate: float  # over the reference model, by the training reward
    broken: float  # the share of degenerate replies
    loss: float  # under the reference model, in nats a token
    coverage: float
    distinct: float  # the share of distinct replies


class AdapterScaler:
    def __init__(self, method: ImproveMethod) -> None:
        self._method = method
        self._layers = list(method.student.adapted.values())
        self._trained_factors = [layer.up.detach().clone() for layer in self._layers]  # the factor that began at zero

    @torch.no_grad()
    def set_scale(self, scale: float) -> None:
        for layer, factor in zip(self._layers, self._trained_factors, strict=True):
            layer.up.copy_(factor * scale)

    def sample_cases(self, scale: float, examples: Sequence[Example], count: int) -> list[list[Case]]:
        """Return `count` replies to each prompt, with the model's serving defaults and one seed at every scale."""
        self.set_scale(scale)
        student = self._method.student
        sampling = Sampling().apply_defaults(student.spec.merge_sampling_defaults(student.chat.sampling_defaults))
        groups = self._method.generator.generate(examples, count, sampling, [self._method.settings.seed])
        return [[(group.record, message) for message in group.messages] for group in groups]

    def select_scale(self, examples: Sequence[Example]) -> Generator[Event, None, tuple[float, list[dict[str, Any]]]]:
        """Return the best scale, or 0 if none passes, and the checks as JSON."""
        method = self._method
        examples, sample_count = examples[: method.config.check_prompts], method.config.check_samples
        yield TrainingProgress("Checking the starting model")
        baseline_groups = self.sample_cases(0, examples, sample_count)
        baseline = self._measure(0, baseline_groups, baseline_groups)
        checks = [asdict(baseline) | {"kept": True}]
        min_win_rate = 0.5 + WIN_RATE_NOISE
        best_scale = 0.0
        scales = [1.0, *(method.config.larger_scales if method.style else ())]
        while scales:
            scale = scales.pop(0)
            yield TrainingProgress(f"Checking the adapter at {scale:.0%}")
            check = self._measure(scale, self.sample_cases(scale, examples, sample_count), baseline_groups)
            harm = self._find_harm(check, baseline)
            fault = harm or (NO_GAIN if check.win_rate < min_win_rate else "")
            checks.append(asdict(check) | {"kept": not fault, "fault": fault})
            yield Note(f"Adapter at {scale:.0%}: {fault or f'an estimated win rate of {check.win_rate:.0%}'}.")
            if not fault:
                best_scale = scale
                min_win_rate = max(min_win_rate, check.win_rate - WIN_RATE_NOISE)
            if harm and scale == 1:
                scales = list(method.config.smaller_scales)
            elif (harm and scale > 1) or (not fault and (scale < 1 or check.win_rate >= SUFFICIENT_WIN_RATE)):
                break
        return best_scale, checks

    def _measure(self, scale: float, groups: list[list[Case]], baseline_groups: list[list[Case]]) -> Check:
        method, cases = self._method, list(chain.from_iterable(groups))
        texts = [format_answer(reply) for _, reply in cases]
        lengths = [len(text) + 1 for text in texts]
        return Check(
            share=scale,
            win_rate=float(estimate_win_rates(method, groups, baseline_groups).mean()) if scale else 0.5,
            broken=count_degenerate(texts) / len(texts),
            loss=-float(np.average(method.compute_likelihoods(cases), weights=lengths)),
            coverage=method.style.measure_coverage(cases) if method.style else _measure_coverage(cases),
            distinct=len(set(texts)) / len(texts),
        )

    def _find_harm(self, check: Check, baseline: Check) -> str:
        if check.broken > baseline.broken + MAX_DEGENERATE_INCREASE:
            return "too many replies are degenerate"
        if check.loss > baseline.loss + self._method.config.max_loss_increase * max(1.0, baseline.loss / 2):
            return "the replies have become less fluent"
        if check.coverage < baseline.coverage * MIN_RETAINED_SHARE:
            return "the replies drift from their prompts"
        if check.distinct < baseline.distinct * MIN_RETAINED_SHARE:
            return "the replies have become less varied"
        return ""


def _measure_coverage(cases: Sequence[Case]) -> float:
    inputs = [StyleInput(record.prompt, format_answer(reply)) for record, reply in cases]
    return float(np.mean([STYLE_FEATURES["prompt_coverage"].compute(entry) for entry in inputs]))


def estimate_win_rates(
    method: ImproveMethod, groups: list[list[Case]], baseline_groups: list[list[Case]]
) -> np.ndarray:
    """Return each prompt's win rate by the training reward: (prompts, folds of the style reward), or (prompts, 1)."""
    pairs = list(zip(groups, baseline_groups, strict=True))
    if method.style and not method.task.reward:
        return np.array([method.style.compute_win_rates(*pair) for pair in pairs])
    cases = [case for pair in pairs for group in pair for case in group]
    rewards = np.reshape(method.reward(cases), (len(pairs), 2, -1))
    leads = rewards[:, 0, :, None] - rewards[:, 1, None, :]
    return ((np.sign(leads) + 1) / 2).mean((1, 2))[:, None]
