"""One timed training run on each side, for the benchmarks that compare with TRL. Needs no Django.

Times hold reference passes and rollouts, and no loading or tokenizing.
"""

import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback

from benchmarks.training_trl import build_rows, make_trainer
from inference.llm import loading
from inference.protocol import ModelSource, ModelSpec
from inference.sources import fetch
from training.config.estimate import Device, Estimator
from training.config.settings import Settings
from training.config.task import Finished, TrainingTask
from training.config.workload import Workload
from training.methods import language
from training.records import Record
from training.run import session
from training.run.memory import disable_malloc_trim, get_peak_memory_mb

GRPO = {"samples": 8, "max_new_tokens": 32, "beta": 0}  # No KL penalty, as by default in TRL and with a checker.


class Timing(NamedTuple):
    seconds: float
    memory_mb: int
    estimate_mb: int = 0


class StepClock(TrainerCallback):
    """From the start of TRL's first step to the end of its last, which leaves out its setting up."""

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if not state.global_step:
            self.started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps and torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started


def score_brevity(cases: Any) -> list[float]:
    return [-len(reply["content"]) for _, reply in cases]


@dataclass(frozen=True)
class TrainingBenchmark:
    """One epoch of LoRA tuning."""

    model: str
    method: str
    records: list[Record]
    batch_size: int  # records a step
    precision: str
    max_length: int = 2048

    def run_whetstone(self) -> Timing:
        chosen = {"batch_size": self.batch_size, "max_length": self.max_length, "precision": self.precision}
        chosen["unguarded"] = True  # Its checks run between the timed steps.
        settings = Settings.from_defaults(
            self.method, epochs=1, held_out=0, **chosen, **GRPO if self.method == "grpo" else {}
        )
        spec = ModelSpec(name="model", kind="causal", source=ModelSource(location=self.model))
        shape = loading.measure(spec.source)
        tokenized = replace(shape, vocabulary=len(loading.load_tokenizer(spec.source)))
        workload = Workload.from_sample(self.records, len(self.records), tokenized, settings)
        device = Device(loading.get_device().type == "cuda", float("inf"), False, 1)
        plan = Estimator(settings, shape, workload, device).plan()
        language.SAMPLE_COUNT = int(
            self.method == "grpo"
        )  # One loads the weights that GRPO samples with. None is timed.
        with tempfile.TemporaryDirectory() as directory:
            *_, last = session.train(
                TrainingTask(settings, plan, Path(directory), spec, reward=score_brevity), self.records
            )
        assert isinstance(last, Finished)
        return Timing(last.result["train_seconds"], last.result["peak_memory_mb"], plan.memory_mb)

    def run_trl(self, micro_batch: str, **options: Any) -> Timing:
        """`micro_batch` is the most rows in one pass; or, for SFT, "packed"."""
        rows = self.batch_size * len(build_rows(self.method, self.records)) // len(self.records)
        if self.method == "grpo":
            rows *= int(GRPO["samples"])
            options |= {"num_generations": GRPO["samples"], "max_completion_length": GRPO["max_new_tokens"]}
            options["beta"] = GRPO["beta"]
            options["reward"] = lambda completions, **_: score_brevity([(None, reply) for (reply,) in completions])
        else:
            options["max_length"] = self.max_length
        micro = max(n for n in range(1, int(micro_batch) + 1) if rows % n == 0) if micro_batch.isdigit() else rows
        options |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": rows // micro}
        if micro_batch == "packed":  # One row a step, of as many tokens as a step's records have on average.
            options |= {"packing": True, "per_device_train_batch_size": 1, "max_length": self._count_step_tokens()}
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
            source = fetch(ModelSource(location=self.model))
            trainer = make_trainer(
                self.method, source, self.records, Path(directory), self.precision, num_train_epochs=1, **options
            )
            disable_malloc_trim()  # It helps TRL too.
            trainer.add_callback(clock := StepClock())
            trainer.train()
            return Timing(clock.seconds, round(get_peak_memory_mb(trainer.model.device)))

    def _count_step_tokens(self) -> int:
        chat = loading.load_format(ModelSource(location=self.model))
        lengths = [len(chat.encode_conversation([*r.context, r.responses[0].message])) for r in self.records]
        return max(*lengths, self.batch_size * sum(lengths) // len(lengths))
