"""Stops a run, and selects its weights, by held-out accuracy after each epoch."""

import math
from collections.abc import Callable, Generator, Iterator

from training.config.task import Event, Note
from training.run.checkpoints import History
from training.run.optimizer import Optimizer

MIN_HELD_OUT_EXAMPLES = 20  # The accuracy of fewer is too noisy to act on.
MAX_WORSE_EPOCHS = 2
MAX_PERFECT_EPOCHS = 2


class EarlyStopping:
    """A `Monitor`. Within one standard error of the best accuracy, later weights win: their learning rate was lower."""

    def __init__(
        self,
        measure_accuracy: Callable[[], Generator[Event, None, float]],
        example_count: int,
        optimizer: Optimizer,
        history: History,
        steps_per_epoch: int,
        total_steps: int,
    ) -> None:
        self.measure_accuracy, self.example_count = measure_accuracy, example_count
        self.optimizer, self.history, self.state = optimizer, history, history.monitor
        self.steps_per_epoch, self.total_steps = steps_per_epoch, total_steps

    def start(self) -> Iterator[Event]:
        self.state.setdefault("checks", [])
        yield from ()

    def check(self, step: int) -> Iterator[Event]:
        if step % self.steps_per_epoch and step < self.total_steps:
            return
        accuracy = yield from self.measure_accuracy()
        yield Note(f"Held-out accuracy at step {step:,}: {accuracy:.1%}.")
        checks = self.state["checks"]
        best = max((check["accuracy"] for check in checks), default=0.0)
        standard_error = math.sqrt(best * (1 - best) / self.example_count)
        is_kept = accuracy >= best - standard_error
        checks.append({"step": step, "accuracy": accuracy, "kept": is_kept})
        if is_kept:
            self.optimizer.save_snapshot()
            self.state["kept_step"] = step

        worse_count = sum(not check["kept"] for check in checks[-MAX_WORSE_EPOCHS:])
        perfect_count = sum(check["accuracy"] == 1 for check in checks[-MAX_PERFECT_EPOCHS:])
        is_last = step == self.total_steps
        if worse_count == MAX_WORSE_EPOCHS or (is_last and not is_kept):
            self.optimizer.move_toward_snapshot(1.0)
            self.history.stopped_early = not is_last
            kept_step = self.state["kept_step"]
            message = f"Held-out accuracy fell from {best:.1%}, so the run keeps the weights of step {kept_step:,}."
            self.history.interventions.append(message)
            yield Note(message)
        elif perfect_count == MAX_PERFECT_EPOCHS and not is_last:
            self.history.stopped_early = True
            yield Note(f"Stopped at step {step:,}: every held-out answer is correct.")
