"""What every task has in common: questions go in, and marked items come out a batch at a time."""

import hashlib
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import orjson

from evaluation import tasks
from evaluation.adapter import HarnessModel
from evaluation.sources import DataFile
from inference.errors import Refused
from training.records import Record, compute_split_point

if TYPE_CHECKING:
    from evaluation.rubrics.scoring import RubricScorer

Doc = dict[str, Any]
FIRST_BATCH_SIZE, MAX_BATCH_SIZE, BATCH_SECONDS = 16, 256, 10


@dataclass
class BenchmarkSetup:
    settings: tasks.BenchmarkSettings  # as `tasks.validate_settings` gives them
    model: HarnessModel
    files: Sequence[DataFile] = ()
    records: Iterable[Record] | None = None  # in place of files
    judge: HarnessModel | None = None
    opponent: HarnessModel | None = None
    scorer: "RubricScorer | None" = None


@dataclass
class Question:
    key: str  # the same wherever and whenever this item is asked, so that runs can be paired
    text: str
    expected: str
    passages: list[str]  # what the contamination check looks for
    doc: Doc
    subject: str = ""
    task: Any = None  # lm-eval's, with the requests that it made
    requests: list[Any] = field(default_factory=list)


@dataclass
class ItemScore:
    score: float
    answer: str
    metrics: dict[str, float] = field(default_factory=dict)  # each is averaged over the items that have it
    details: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0

    @classmethod
    def from_refusal(cls, refusal: Refused) -> "ItemScore":
        """For a prompt that the model or its judge refused. It is in no score."""
        return cls(0, "", details={"unanswered": str(refusal), "answer": None, "score": None}, weight=0)


@dataclass(frozen=True)
class MetricSpec:
    metric: str
    bounded: bool = True  # scores lie between 0 and 1
    higher_is_better: bool = True


class Benchmark:
    metric_spec = MetricSpec("accuracy")

    def __init__(self, setup: BenchmarkSetup) -> None:
        self.setup, self.settings, self.model = setup, setup.settings, setup.model
        self.notes: list[str] = []
        self.shots = 0
        self._digest = hashlib.sha256()
        self._seen: Counter[str] = Counter()
        self.questions = self.prepare()
        if not self.questions:
            raise Refused(f"The data holds no item for {tasks.find_task(self.settings.task).label}.")

    def prepare(self) -> list[Question]:
        """The questions within the limit. Refuses, before the model is asked anything, a run that cannot be done."""
        raise NotImplementedError

    def evaluate(self, questions: list[Question]) -> list[ItemScore]:
        raise NotImplementedError

    def build_record(self, question: Question) -> Record:
        """Return the conversation that `question` asks. Only for a benchmark that accepts `records`."""
        raise NotImplementedError

    def exclude_trained(self, trained_on: Container[float]) -> None:
        """Drop the questions with these split points. The data hash stays, so the run still pairs with others."""
        remaining = [
            question
            for question in self.questions
            if compute_split_point(self.build_record(question)) not in trained_on
        ]
        if not remaining:
            raise Refused(f"{self.model.spec.name} or an ancestor was trained on every held-out prompt of this data.")
        if dropped := len(self.questions) - len(remaining):
            self.notes.append(f"Left out because the model or an ancestor was trained on their prompts: {dropped:,}.")
        self.questions = remaining

    def get_metric_spec(self, items: list[dict[str, Any]]) -> MetricSpec:
        return self.metric_spec

    def compute_corpus_metrics(self, items: list[dict[str, Any]]) -> dict[str, float]:
        """Metrics that are not a mean over items."""
        return {}

    def summarize_details(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        """Return further fields of the run's summary, from all its items, scored or not."""
        return {}

    @property
    def data_hash(self) -> str:
        """The hash of all items, whatever the limit, and of their few-shot examples."""
        return self._digest.hexdigest()

    def make_key(self, content: Any) -> str:
        """Return a stable key for an item's `content`, and add `content` to the data hash."""
        encoded = orjson.dumps(content, option=orjson.OPT_SORT_KEYS, default=str)
        self._digest.update(encoded)
        key = hashlib.sha256(encoded).hexdigest()[:12]
        self._seen[key] += 1
        return key if self._seen[key] == 1 else f"{key}-{self._seen[key]}"

    def iter_batches(self, start: int = 0) -> Iterator[list[dict[str, Any]]]:
        """Marked items from position `start`. Batches grow while they stay quick, since a crash loses one."""
        size = max(1, FIRST_BATCH_SIZE // self.settings.samples)
        while questions := self.questions[start : start + size]:
            started = time.monotonic()
            item_scores = self.evaluate(questions)
            start += len(questions)
            if time.monotonic() - started < BATCH_SECONDS:
                size = min(2 * size, MAX_BATCH_SIZE)
            yield [
                _build_item(question, item_score) for question, item_score in zip(questions, item_scores, strict=True)
            ]


def _build_item(question: Question, item_score: ItemScore) -> dict[str, Any]:
    question_fields = {
        "key": question.key,
        "subject": question.subject,
        "question": question.text,
        "expected": question.expected,
    }
    score_fields = {
        "answer": item_score.answer,
        "score": float(item_score.score),
        "weight": item_score.weight,
        "metrics": item_score.metrics,
    }
    return question_fields | score_fields | item_score.details


def load_benchmark(setup: BenchmarkSetup) -> Benchmark:
    module, name = tasks.find_task(setup.settings.task).class_path.split(".")
    return getattr(import_module(f"evaluation.benchmarks.{module}"), name)(setup)
