"""The one loop. It knows a method only by its metrics."""

import math
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch

from inference.errors import Refused
from training.config.estimate import count_steps
from training.config.task import Checkpoint, Event, Note, OptimizerStep, TrainingProgress
from training.data.packing import Example, Pack
from training.methods.base import UNITS, Method
from training.methods.language import LanguageMethod
from training.run import checkpoints
from training.run.early_stopping import MIN_HELD_OUT_EXAMPLES, EarlyStopping
from training.run.guard import DegenerationGuard
from training.run.memory import get_peak_memory_mb
from training.run.optimizer import Optimizer, compute_learning_rate_factor

HELD_OUT_BATCH = 16
MAX_CHECKPOINT_TIME_FRACTION = 0.05  # Checkpoints are spaced so that they take no more of the time than this.


class Evaluation(NamedTuple):
    means: dict[str, float]
    per_example: dict[str, list[float]]  # the same measures of each example by itself, in the order of their numbers


class Monitor(Protocol):
    """Checks the model during a run. Through the run's `History` it can lower the learning rate or stop the run."""

    def start(self) -> Iterator[Event]:
        """Called before the first step of every attempt."""

    def check(self, step: int) -> Iterator[Event]:
        """Called after every step, counted from 1."""


class TrainingLoop:
    def __init__(self, method: Method) -> None:
        self.method, self.task, self.settings, self.ranks = method, method.task, method.settings, method.ranks
        self.optimizer = Optimizer(method.get_trainable_parameters(), self.ranks)
        resume = self.task.resume
        self.history = checkpoints.load_checkpoint(resume, self.optimizer) if resume else checkpoints.History()
        method.state, method.trained = self.history.method, bool(self.history.losses)
        self._next_checkpoint_time = time.monotonic() + self.task.checkpoint_seconds

    def train(self, examples: list[Example], held_out: Sequence[Example] = ()) -> Iterator[Event]:
        """Run the remaining steps. A method that measures accuracy on `held_out` is stopped by it."""
        batch_size, history = self.settings.batch_size, self.history
        steps_per_epoch = math.ceil(len(examples) / batch_size)
        total = count_steps(len(examples), self.settings)
        if not history.losses:
            self.method.initialize(examples)
        monitor = self._create_monitor(examples, list(held_out), steps_per_epoch, total)
        if monitor:
            yield from monitor.start()
        order = np.empty(0, int)
        yield TrainingProgress(f"Step {len(history.losses) + 1:,} of {total:,}")
        for step in range(len(history.losses), total):
            if history.stopped_early:
                break
            epoch, step_in_epoch = divmod(step, steps_per_epoch)
            if step_in_epoch == 0 or not len(order):
                order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(examples))
            batch = [examples[i] for i in order[step_in_epoch * batch_size : (step_in_epoch + 1) * batch_size]]
            factor = compute_learning_rate_factor(step, total) * history.learning_rate_scale
            metrics = self.run_step(batch, step, self.settings.learning_rate * factor)
            yield from self._drain_notes()
            yield OptimizerStep(step + 1, total, metrics)
            if monitor:
                yield from monitor.check(step + 1)
            yield from self.save_checkpoint_if_due()

    def _create_monitor(
        self, examples: list[Example], held_out: list[Example], steps_per_epoch: int, total_steps: int
    ) -> Monitor | None:
        def measure_accuracy() -> Generator[Event, None, float]:
            evaluation = yield from self.evaluate(held_out, "Held-out accuracy")
            return evaluation.means["accuracy"]

        optimizer, history = self.optimizer, self.history
        if self.settings.is_guarded:
            return DegenerationGuard(cast(LanguageMethod, self.method), optimizer, history, examples, total_steps)
        if self.method.stops_by_accuracy and len(held_out) >= MIN_HELD_OUT_EXAMPLES and total_steps > steps_per_epoch:
            return EarlyStopping(measure_accuracy, len(held_out), optimizer, history, steps_per_epoch, total_steps)
        return None

    def run_step(self, batch: list[Example], step: int, rate: float) -> dict[str, float]:
        """Update the weights, unless `Method.prepare` leaves no example, and return the step's metrics."""
        started = time.perf_counter()
        examples = self.method.prepare(self.ranks.select_local(batch), step)
        counts = self._count_step_units(examples)
        pass_count = self.settings.description.passes
        sums: Counter[str] = Counter()
        for _ in range(pass_count):
            sums.update(self._accumulate_gradients(examples, counts))
            norm = self.optimizer.update(rate) if counts["records"] else 0.0
            self.method.trained = True
            if not math.isfinite(norm + sum(sums.values())):
                quantity = "gradient" if math.isfinite(sum(sums.values())) else "loss"
                cause = "The model's weights may be damaged." if step == 0 else "Try a lower learning rate, or float32."
                raise Refused(
                    f"The {quantity} is not a number at step {step + 1}, at a learning rate of {rate:.2g}. {cause}"
                )
        means = self._compute_means({name: value / pass_count for name, value in sums.items()}, counts)
        seconds = time.perf_counter() - started
        self.history.losses.append(means["loss"])
        self.history.seconds += seconds
        self.history.tokens += int(counts["read"])
        return {**means, "gradient_norm": norm, "learning_rate": rate, "tokens_per_second": counts["read"] / seconds}

    def evaluate(self, examples: list[Example], stage: str) -> Generator[Event, None, Evaluation]:
        """Return the method's metrics on held-out examples."""

        def process_micro_batch(
            group: list[Example], pack: Pack
        ) -> list[tuple[int, dict[str, float], dict[str, float]]]:
            sums = {name: values.tolist() for name, values in self.method.measure(group, pack).items()}
            return [(e.number, {name: sums[name][i] for name in sums}, _count_units([e])) for i, e in enumerate(group)]

        rows = []
        for start in range(0, len(examples), HELD_OUT_BATCH):
            yield TrainingProgress(f"{stage}: {start:,} of {len(examples):,}")
            with torch.no_grad():
                batch = self.method.prepare(self.ranks.select_local(examples[start : start + HELD_OUT_BATCH]), None)
                rows += [
                    row for part in self.method.batcher.map_micro_batches(batch, process_micro_batch) for row in part
                ]
            yield from self._drain_notes()
        _, sums, counts = zip(*sorted(self.ranks.gather(rows), key=itemgetter(0)), strict=True)
        means = self.method.summarize_held_out(self._compute_means(_sum_rows(sums), _sum_rows(counts)))
        if not math.isfinite(means["loss"]):
            cause = "Try a lower learning rate." if self.method.trained else "The model's weights may be damaged."
            raise Refused(f"The held-out loss is not a number. {cause}")
        per_example_means = [
            self.method.summarize_held_out(self._compute_means(*row)) for row in zip(sums, counts, strict=True)
        ]
        return Evaluation(means, {name: [round(row[name], 6) for row in per_example_means] for name in means})

    def save_checkpoint_if_due(self) -> Iterator[Checkpoint]:
        """Save a checkpoint if `task.checkpoint_seconds` have passed since the last one."""
        started, history = time.monotonic(), self.history
        first = self.ranks.number == 0
        due = first and started >= self._next_checkpoint_time
        if self.task.plan.sharded:  # Every rank holds a part of it.
            due = bool(self.ranks.sum({"due": due})["due"])
        tensors = self.optimizer.gather_state() if due else {}
        if due and first:
            path = self.task.directory / f"step-{len(history.losses)}.safetensors"
            history.peak_memory_mb = max(history.peak_memory_mb, get_peak_memory_mb(self.ranks.device))
            checkpoints.save_checkpoint(path, tensors, history)
            yield Checkpoint(path, len(history.losses))
            if interval := self.task.checkpoint_seconds:
                saving_seconds = time.monotonic() - started
                interval = max(interval, saving_seconds / MAX_CHECKPOINT_TIME_FRACTION)
                self._next_checkpoint_time = time.monotonic() + interval

    def _count_step_units(self, examples: list[Example]) -> dict[str, float]:
        return self.ranks.sum({**_count_units(examples), "read": sum(example.size for example in examples)})

    def _accumulate_gradients(self, examples: list[Example], counts: dict[str, float]) -> dict[str, float]:
        """Leaves the gradient of the step's mean loss, and returns the measures' sums over all ranks."""

        def process_micro_batch(group: list[Example], pack: Pack) -> dict[str, float]:
            sums = {name: values.sum() for name, values in self.method.measure(group, pack).items()}
            if (objective := self._compute_objective(self._compute_means(sums, counts))).requires_grad:
                (objective * pack.weight).backward()
            return {name: value.item() for name, value in sums.items()}

        parts = self.method.batcher.map_micro_batches(examples, process_micro_batch, self.optimizer.zero_gradients)
        return self.ranks.sum({name: sum(part[name] for part in parts) for name in self.method.units})

    def _compute_means(self, sums: dict, counts: dict[str, float]) -> dict:
        units = self.method.units | self.method.held_out_units
        means = {name: sums[name] / max(1, counts[unit]) for name, unit in units.items() if name in sums}
        return {"loss": self._compute_objective(means), **means}

    def _compute_objective(self, means: dict) -> Any:
        return sum(weight * means[name] for name, weight in self.method.objective.items())

    def _drain_notes(self) -> Iterator[Note]:
        while self.method.batcher.notes:
            yield Note(self.method.batcher.notes.pop(0))


def _count_units(examples: list[Example]) -> dict[str, float]:
    return {unit: sum(map(count, examples)) for unit, count in UNITS.items()}


def _sum_rows(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: sum(row[name] for row in rows) for name in rows[0]}
