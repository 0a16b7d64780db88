"""What the loop asks of a training method."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from training.config.task import TrainingTask
from training.data.packing import Example, Pack
from training.model.base import Trainable
from training.model.batcher import MicroBatcher
from training.model.ranks import Ranks
from training.records import Record

# What a measure can be a mean over, and how many of each an example holds.
UNITS: dict[str, Callable[[Example], int]] = {
    "records": lambda example: 1,
    "answers": lambda example: len(example.sequences),
    "pairs": lambda example: len(example.pairs),
    "tokens": lambda example: sum(len(sequence.reads) for sequence in example.sequences),
    "best tokens": lambda example: sum(len(example.sequences[i].reads) for i in example.best),
}


Model = TypeVar("Model", bound=Trainable)


class Method(Generic[Model]):
    """Measures are sums, so that micro-batches and ranks add up to exactly what one large batch gives."""

    units: dict[str, str]  # measure -> the key of UNITS that it is a mean over
    objective: dict[str, float] = {"loss": 1.0}  # what is minimized, as weights of measures
    held_out_units: dict[str, str] = {}  # like `units`, for what `measure` adds when gradients are disabled
    stops_by_accuracy = False  # the run is stopped, and its weights selected, by the held-out measure "accuracy"

    def __init__(self, student: Model, task: TrainingTask, ranks: Ranks) -> None:
        self.student, self.task, self.ranks = student, task, ranks
        self.settings = task.settings
        self.batcher = MicroBatcher(student, task.plan, ranks)
        self.trained = False  # until then, the student is its own reference
        self.state: dict[str, Any] = {}  # kept in checkpoints, as JSON
        self.setup()

    @classmethod
    def load_model(cls, task: TrainingTask, training: Sequence[Record], ranks: Ranks) -> Model:
        """`training` holds the records that are not held out, from which a new model can take its vocabulary."""
        raise NotImplementedError

    def setup(self) -> None:
        """Load what the method needs beside the student."""

    def encode(self, record: Record) -> Iterator[Example]:
        """The record's examples. Raises `UnusableRecordError` for a record that gives none."""
        raise NotImplementedError

    def iter_notes(self) -> Iterator[str]:
        """Lines for the run's log, once the records are encoded."""
        return iter(())

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return self.student.get_trainable_parameters()

    def initialize(self, examples: Sequence[Example]) -> None:
        """Set weights from the training examples, after the starting model is scored and before the first step."""

    def finalize(self, examples: Sequence[Example], held_out: Sequence[Example]) -> Iterator[str]:
        """Complete the model after the last step, before it is scored. Yield lines for the run's log."""
        return iter(())

    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        """This rank's examples for a step, or for held-out scoring when `step` is None.

        Anything random here must follow from the seed, the step and `Example.number`, so that a run can resume.
        """
        return examples

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        """For each key of `units`, its sum within each example of the micro-batch: (examples,)."""
        raise NotImplementedError

    def summarize_held_out(self, means: dict[str, float]) -> dict[str, float]:
        """The measures to report for held-out data, with a `loss` for which lower is better."""
        return means

    def get_answer_format(self) -> dict[str, Any]:
        """Return the labels or the JSON schema that the trained model answers with. Empty for free text."""
        return self.task.answer_format

    def sample_answers(self, records: Sequence[Record]) -> dict[str, str]:
        """Prompt -> the model's answer now, for a few of the records. Shown side by side, before and after."""
        return {}
