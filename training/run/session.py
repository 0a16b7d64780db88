"""A whole run, from records to a saved model, as a stream of events."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from pkgutil import resolve_name
from statistics import fmean
from typing import Any

import torch

from inference.errors import Refused
from training import samples, verdict
from training.config.task import Event, Finished, Note, TrainingProgress, TrainingTask
from training.config.workload import MAX_HELD_OUT
from training.data.examples import UnusableRecordError
from training.data.packing import Example
from training.methods.base import Method
from training.model.ranks import Ranks
from training.records import Record, compute_split_point
from training.run.checkpoints import History
from training.run.loop import TrainingLoop
from training.run.memory import disable_malloc_trim, get_peak_memory_mb

STORED_SAMPLE_COUNT = 3  # of the compared answers, repeated in `samples`


def train(task: TrainingTask, records: Sequence[Record]) -> Iterator[Event]:
    """Closing the stream stops the run. Under `torchrun`, only the first rank's events are of use."""
    yield TrainingProgress("Loading the model")
    training, held_out = yield from split_records(task, records)
    method = load_method(task, training)
    student, ranks = method.student, method.ranks

    held_out.sort(key=compute_split_point)
    reader = RecordEncoder(method)
    examples = yield from reader.read(training)
    held_out_examples = yield from reader.read(held_out, MAX_HELD_OUT)
    yield from reader.report(len(examples), len(held_out_examples))

    sample_records = samples.select_sample_records(held_out, training)

    disable_malloc_trim()
    loop = TrainingLoop(method)
    history = loop.history
    if task.resume:
        yield Note(f"Going on from the checkpoint of step {len(history.losses):,}.")
    else:
        if held_out_examples:
            history.before, history.before_per_example = yield from loop.evaluate(
                held_out_examples, "Held-out score before training"
            )
        history.answers_before = method.sample_answers(sample_records)
        yield from loop.save_checkpoint_if_due()
    yield from loop.train(examples, held_out_examples)
    yield from map(Note, method.finalize(examples, held_out_examples))
    after, per_example = (
        (yield from loop.evaluate(held_out_examples, "Held-out score after training"))
        if held_out_examples
        else (None, None)
    )
    if ranks.number and not task.plan.sharded:
        return
    yield TrainingProgress("Saving the model")
    answers_after = method.sample_answers(sample_records)
    student.save(task.directory / "model")
    prompt_scores = [
        reader.aggregate_by_prompt(held_out_examples, scores) for scores in (history.before_per_example, per_example)
    ]
    # Answers with free text may never match exactly, and a checkpoint of 0.2.0 has no accuracy of SFT before training.
    if "accuracy" not in prompt_scores[0] or not any(any(scores["accuracy"]) for scores in prompt_scores):
        prompt_scores[1].pop("accuracy", None)
    has_accuracy = "accuracy" in prompt_scores[1]  # It covers every held-out prompt, so the sample needs no check.
    answers = samples.pair_answers(history.answers_before, answers_after, held_out, check=not has_accuracy)
    comparison = verdict.compare(prompt_scores[0], prompt_scores[1], answers)
    result = summarize_run(history, ranks.device, comparison) | {
        "held_out": {"before": history.before, "after": after} if after else None,
        "held_out_examples": len(held_out_examples),
        "examples": len(examples),
        "skipped": dict(reader.skipped),
    }
    yield Finished(task.directory / "model", result, student.get_model_info(), method.get_answer_format())


def split_records(
    task: TrainingTask, records: Sequence[Record]
) -> Generator[Event, None, tuple[list[Record], list[Record]]]:
    """The records to train on, and those to score. No prompt is scored that this run or an earlier one trains on."""
    training: list[Record] = []
    held_out: list[Record] = []
    for record in records:
        (held_out if task.is_held_out(record) else training).append(record)
    trained = task.seen.union(map(compute_split_point, training)) if task.validation else ()
    validation = [record for record in task.validation if compute_split_point(record) not in trained]
    if overlap := len(task.validation) - len(validation):
        yield Note(f"Left out {overlap:,} of the validation records: the model is or was trained on their prompts.")
    return training, held_out + validation


def summarize_run(history: History, device: torch.device, comparison: dict[str, Any]) -> dict[str, Any]:
    """What the result of every run holds."""
    return {
        "losses": history.losses,
        "train_seconds": round(history.seconds, 3),
        "tokens": history.tokens,
        "peak_memory_mb": round(max(history.peak_memory_mb, get_peak_memory_mb(device))),
        "interventions": history.interventions,
        "stopped_early": history.stopped_early,
        "comparison": comparison,
        "verdict": comparison["verdict"],
        "worse": comparison["verdict"] == "worse",
        "samples": comparison["answers"][:STORED_SAMPLE_COUNT],
    }


def load_method(task: TrainingTask, training: Sequence[Record] = ()) -> Method:
    """The task's method, with its model loaded."""
    ranks, implementation = Ranks(), resolve_name(task.implementation or task.settings.description.implementation)
    try:
        return implementation(implementation.load_model(task, training, ranks), task, ranks)
    except (MemoryError, torch.OutOfMemoryError):
        name = task.model.name if task.model else "The model"
        raise Refused(f"{name} does not fit in memory. Use QLoRA, or a smaller model.") from None


class RecordEncoder:
    """Turns records into numbered examples, and counts those that give none."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.skipped: Counter[str] = Counter()
        self._prompts: list[object] = []  # by example number; a window of plain text stands for itself

    def read(self, records: Sequence[Record], max_examples: int | None = None) -> Generator[Event, None, list[Example]]:
        examples: list[Example] = []
        for index, record in enumerate(records):
            if index % 100 == 0:
                yield TrainingProgress(f"Tokenizing: {index:,} of {len(records):,} records")
            try:
                for example in self.method.encode(record):
                    example.number = len(self._prompts)
                    self._prompts.append(record.prompt if record.context else example.number)
                    examples.append(example)
            except UnusableRecordError as reason:
                self.skipped[str(reason)] += 1
            except Refused:
                self.skipped["have turns that the model's chat template does not accept"] += 1
            if max_examples and len(examples) >= max_examples:
                break
        return examples[:max_examples]

    def aggregate_by_prompt(
        self, examples: list[Example], scores: dict[str, list[float]] | None
    ) -> dict[str, list[float]]:
        """Each measure's mean over the examples of one prompt, whose scores are not independent."""
        indices_by_prompt: dict[object, list[int]] = {}
        for index, example in enumerate(examples):
            indices_by_prompt.setdefault(self._prompts[example.number], []).append(index)
        return {
            name: [fmean(values[index] for index in indices) for indices in indices_by_prompt.values()]
            for name, values in (scores or {}).items()
        }

    def report(self, training: int, held_out: int) -> Iterator[Note]:
        lines = [f"Skipped {count:,} of the records: they {reason}." for reason, count in self.skipped.items()]
        if not training:
            needs = self.method.settings.description.needs
            lines += ["Every usable record is held out. Lower the held-out share."] * bool(held_out)
            raise Refused(" ".join([f"There is nothing to train on: a record needs {needs}.", *lines]))
        lines += self.method.iter_notes()
        yield from map(Note, [f"Training on {training:,} examples, with {held_out:,} held out.", *lines])
