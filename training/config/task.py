"""What a run is given, and the events that it reports. Events are JSON, so that they can come from `torchrun`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from inference.protocol import ModelSpec
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.records import Record, compute_split_point, is_held_out
from training.rewards import Condition, Reward


@dataclass(frozen=True)
class TrainingTask:
    settings: Settings
    plan: MemoryPlan
    directory: Path  # for checkpoints and the result
    model: ModelSpec | None  # a model that starts from nothing takes only its tokenizer, or makes its own
    guide: ModelSpec | None = None  # a reward model or a teacher, to load beside the student
    resume: Path | None = None  # a checkpoint
    checkpoint_seconds: float = 60
    reward: Reward | None = None  # in place of a reward model as the guide; with several devices it is pickled
    conditions: Sequence[Condition] = ()  # whose decisions Improve trains
    implementation: str = ""  # the dotted name of a subclass that replaces the method's class
    seen: frozenset[float] = frozenset()  # the split points of prompts that an ancestor of the model trained on
    validation: Sequence[Record] = ()  # scored like held-out records
    answer_format: dict[str, Any] = field(default_factory=dict)  # for SFT: see `training.data.answer_format`

    def is_held_out(self, record: Record) -> bool:
        return is_held_out(record, self.settings.held_out) and compute_split_point(record) not in self.seen


@dataclass(frozen=True)
class TrainingProgress:
    """What the run is doing outside its steps."""

    text: str
    event: Literal["progress"] = "progress"


@dataclass(frozen=True)
class Note:
    text: str
    event: Literal["note"] = "note"


@dataclass(frozen=True)
class OptimizerStep:
    number: int  # from 1
    total: int
    measures: dict[str, float]
    event: Literal["step"] = "step"


@dataclass(frozen=True)
class Checkpoint:
    """A finished file, which the receiver moves or deletes."""

    path: Path
    step: int
    event: Literal["checkpoint"] = "checkpoint"


@dataclass(frozen=True)
class Finished:
    directory: Path | None  # a PEFT adapter or a whole model; None where the run decided to make none
    result: dict[str, Any]
    info: dict[str, Any]  # fields of ModelInfo
    answer_format: dict[str, Any] = field(default_factory=dict)  # the labels or the schema that it was trained to give
    event: Literal["finished"] = "finished"


Event = TrainingProgress | Note | OptimizerStep | Checkpoint | Finished
