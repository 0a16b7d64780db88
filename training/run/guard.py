"""Keeps preference and on-policy training from making a model's answers degenerate or disfluent.

A few times in a run, the model answers training prompts and general ones greedily, which exposes loops soonest. If the
answers are worse than the starting model's, the weights move back toward the last healthy ones, and the learning rate
is halved.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from inference.degeneration import is_degenerate
from inference.protocol import Sampling
from training.config.task import Event, Note, TrainingProgress
from training.data.packing import Example, Pack, TokenSequence
from training.methods.language import LanguageMethod
from training.run.checkpoints import History
from training.run.general_prompts import GENERAL_PROMPTS, MIN_GENERAL_PROMPTS
from training.run.optimizer import Optimizer

PROBE_COUNT = 12  # of the training prompts
PROBE_CANDIDATES = 200  # The shortest prompts of this many examples are the probes.
PROBE_TOKENS = 64
FLUENCY_TOKENS = 24  # Disfluency shows from an answer's start, so only this much is scored.
CHECK_FRACTIONS = (0.15, 0.35, 0.6)  # of the steps. Early steps have the highest rate, so checks are denser there.
MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL = 4, 200  # steps
MAX_HALVINGS = 2  # of the change since the last healthy weights, before all of it is discarded
MAX_FAILURES = 3
LEARNING_RATE_BACKOFF = 0.5


class DegenerationGuard:
    """A `Monitor`. Its state is in `history.monitor`, and the last healthy weights are the optimizer's snapshot."""

    def __init__(
        self,
        method: LanguageMethod,
        optimizer: Optimizer,
        history: History,
        examples: Sequence[Example],
        total_steps: int,
    ) -> None:
        self.method, self.optimizer, self.history = method, optimizer, history
        self.state = history.monitor
        self.probes = _select_probes(examples, method.settings.seed)
        chat = method.student.chat
        general_prompts = (chat.encode_prompt([{"role": "user", "content": text}]) for text in GENERAL_PROMPTS)
        self.general_prompts = [ids for ids in general_prompts if len(ids) < method.builder.limit]
        self.check_steps = list_check_steps(total_steps)

    def start(self) -> Iterator[Event]:
        if "baseline" in self.state:
            return
        yield TrainingProgress("Checking the answers before training")
        baseline = self._probe(MIN_GENERAL_PROMPTS)
        # Short answers are cheap, and a model that gives them to everything is the likeliest to begin looping.
        affordable_count = int(MIN_GENERAL_PROMPTS * PROBE_TOKENS / max(1, baseline["mean_length"]))
        if affordable_count >= 2 * MIN_GENERAL_PROMPTS:
            baseline = self._probe(affordable_count)
        # The preferred answers may be less likely under the starting model than its own, and are fluent by definition.
        preferred = [example.sequences[example.best[0]] for example in self.probes if example.best]
        baseline["loss"] = max(baseline["loss"], self._compute_reference_loss(preferred))
        self.state |= {"baseline": baseline, "checks": [], "kept_step": len(self.history.losses)}
        self.optimizer.save_snapshot()

    def check(self, step: int) -> Iterator[Event]:
        if step not in self.check_steps:
            return
        yield TrainingProgress(f"Checking the answers at step {step:,}")
        if problem := self._find_problem():
            yield from self._back_off(step, problem)
        else:
            self.state["checks"].append({"step": step, "problem": "", "kept_fraction": 1.0})
            self._keep_weights(step)

    def _back_off(self, step: int, problem: str) -> Iterator[Event]:
        previous_step = self.state["kept_step"]
        kept_fraction = self._shrink_update()
        self.state["checks"].append({"step": step, "problem": problem, "kept_fraction": kept_fraction})
        if kept_fraction:
            self._keep_weights(step)
            action = f"Kept {kept_fraction:.0%} of the update since step {previous_step:,}"
        else:
            action = f"Restored the weights of step {previous_step:,}"
        failure_count = sum(bool(check["problem"]) for check in self.state["checks"])
        if step < max(self.check_steps):
            self.history.stopped_early = failure_count >= MAX_FAILURES
            self.history.learning_rate_scale *= LEARNING_RATE_BACKOFF
            action += ", and stopped" if self.history.stopped_early else ", and halved the learning rate"
        message = f"At step {step:,}, {problem}. {action}."
        self.history.interventions.append(message)
        yield Note(message)

    def _shrink_update(self) -> float:
        """Halve the change since the snapshot until the answers are healthy. Return the fraction that remains."""
        for halving_count in range(1, MAX_HALVINGS + 1):
            self.optimizer.move_toward_snapshot(0.5)
            if not self._find_problem(standard_errors=0):  # After a failure, no rise is put down to chance.
                return 0.5**halving_count
        self.optimizer.move_toward_snapshot(1.0)
        return 0.0

    def _keep_weights(self, step: int) -> None:
        self.optimizer.save_snapshot()
        self.state["kept_step"] = step

    def _find_problem(self, standard_errors: float = 1) -> str:
        """Return how the answers are now worse than the starting model's, or "" if they are not."""
        baseline = self.state["baseline"]
        current = self._probe(len(baseline["degenerate"]) - len(self.probes))
        if has_more_degenerate(current["degenerate"], baseline["degenerate"], standard_errors):
            counts = f"{sum(current['degenerate'])} of {len(current['degenerate'])} answers were degenerate"
            return f"{counts}, against {sum(baseline['degenerate'])} before training"
        if current["loss"] > baseline["loss"] + self.method.fluency_tolerance:
            losses = f"{baseline['loss']:.2f} to {current['loss']:.2f}"
            return f"the answers were less fluent: their loss under the starting model rose from {losses}"
        return ""

    def _probe(self, general_count: int) -> dict[str, Any]:
        prompts = [_get_prompt_ids(example) for example in self.probes]
        sampling = Sampling(temperature=0, max_tokens=PROBE_TOKENS)
        completions = self.method.student.generate_texts([*prompts, *self.general_prompts[:general_count]], sampling)
        answers = [
            TokenSequence.from_prompt_and_answer(prompt, ids)
            for prompt, [(ids, _)] in zip(prompts, completions[: len(prompts)], strict=True)
        ]
        degenerate = [is_degenerate(text) for [(_, text)] in completions]
        probe = {"degenerate": degenerate, "loss": self._compute_reference_loss(answers)}
        probe["mean_length"] = float(np.mean([len(ids) for [(ids, _)] in completions]))
        return self.method.ranks.gather([probe])[0]  # Every rank must reach the same decision.

    @torch.no_grad()
    def _compute_reference_loss(self, answers: Sequence[TokenSequence]) -> float:
        """Return the reference model's mean loss on the first FLUENCY_TOKENS of each of `answers`."""

        def sum_losses(_: list[Example], pack: Pack) -> float:
            with self.method.student.switch_to_reference() as reference:
                return -float(reference.compute_logprobs(pack).sum())

        examples = [Example([_truncate_answer(answer)]) for answer in answers]
        token_count = sum(len(example.sequences[0].reads) for example in examples)
        return sum(self.method.batcher.map_micro_batches(examples, sum_losses)) / max(1, token_count)


def has_more_degenerate(current: Sequence[bool], baseline: Sequence[bool], standard_errors: float = 1) -> bool:
    """Whether more answers became degenerate than recovered, by over `standard_errors` of the paired difference.

    Where the baseline has none, chance cannot explain a single one.
    """
    if not any(baseline):
        return any(current)
    changes = [now - before for now, before in zip(current, baseline, strict=True)]
    return sum(changes) > standard_errors * math.sqrt(sum(map(abs, changes)))


def list_check_steps(total_steps: int) -> list[int]:
    """Return the steps, counted from 1, after which the answers are checked. The last step is always among them."""
    candidates = {round(fraction * total_steps) for fraction in CHECK_FRACTIONS}
    candidates.update(range(MAX_CHECK_INTERVAL, total_steps, MAX_CHECK_INTERVAL))
    steps = [0]
    for step in sorted(candidates):
        if min(step - steps[-1], total_steps - step) >= MIN_CHECK_INTERVAL:
            steps.append(step)
    return [*steps[1:], total_steps]


def _select_probes(examples: Sequence[Example], seed: int) -> list[Example]:
    """Return up to PROBE_COUNT examples with short, distinct prompts."""
    indices = np.random.default_rng(seed).permutation(len(examples))[:PROBE_CANDIDATES]
    examples_by_prompt = {tuple(_get_prompt_ids(examples[index])): examples[index] for index in indices}
    return [examples_by_prompt[prompt] for prompt in sorted(examples_by_prompt, key=len)[:PROBE_COUNT]]


def _get_prompt_ids(example: Example) -> list[int]:
    sequence = example.sequences[0]
    return sequence.ids[: sequence.reads[0] + 1].tolist()


def _truncate_answer(sequence: TokenSequence) -> TokenSequence:
    reads = sequence.reads[:FLUENCY_TOKENS]
    return TokenSequence(sequence.ids[: reads[-1] + 1], reads, sequence.labels[:FLUENCY_TOKENS])
