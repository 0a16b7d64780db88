"""Any other task of lm-eval, with its own data, prompts and metrics."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import datasets
import orjson
from lm_eval.api.metrics import mean
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from evaluation import sources, tasks
from evaluation.benchmarks.base import ItemScore, MetricSpec, Question
from evaluation.benchmarks.harness import Config, HarnessBenchmark, Part, compute_lm_eval_results, get_reply
from evaluation.benchmarks.records import BitsPerByte, score_bits_per_byte
from evaluation.scoring.overlap import compute_chrf
from inference.errors import NotFound, Refused, Unsupported

# A task whose Python has one of these might run a model's words, outside the sandbox.
_EXECUTES = re.compile(r"(?<![\w.])(eval|exec)\(|\b(sympy|math_verify|latex2sympy\w*|code_eval|subprocess)\b")
_GROUP_FIELDS = ("group", "task", "group_alias", "aggregate_metric_list", "metadata", "tag")


class LmEvalTask(HarnessBenchmark):
    """The score is the task's first metric that is a mean over items."""

    def iter_parts(self) -> Iterator[Part]:
        entries = list(_iter_leaf_tasks(self.settings.task, {}, {}))
        for entry, overrides in entries:
            _require_safe(entry, overrides)
        for entry, overrides in entries:
            if self.setup.files:
                overrides = overrides | self._build_local_overrides(entry)
            try:
                with sources.translate_hub_errors(entry.name):
                    task = TaskFactory().build(entry, overrides=overrides, registry={})
            except ImportError as error:
                raise Unsupported(f"lm-eval's {entry.name} needs a package that is not installed: {error}") from error
            yield entry.name if len(entries) > 1 else "", task

    def _build_local_overrides(self, entry: Entry) -> Config:
        """Files with the columns of the hub's copy."""
        if entry.kind == Kind.PY_TASK:
            raise Refused(f"{entry.name} loads its own data, and cannot be given files.")
        test, examples = sources.split_files(self.setup.files, ("test", "validation", "dev"), "train")
        splits = {name: _load(files) for name, files in {"test": test, "examples": examples}.items() if files}
        fewshot_split = "examples" if examples else "test"
        named = {"test_split": "test", "validation_split": None, "training_split": None, "fewshot_split": fewshot_split}
        return named | {"custom_dataset": lambda **_: splits}

    def score_question(self, question: Question) -> ItemScore:
        task, results = question.task, compute_lm_eval_results(question)
        means = {
            name: float(value)
            for name, value in results.items()
            if isinstance(value, Real) and task.aggregation().get(name.partition(",")[0], mean) is mean
        }
        if task.OUTPUT_TYPE == "multiple_choice":
            item_score = super().score_question(question)
        elif task.OUTPUT_TYPE == "loglikelihood_rolling":
            logprob_and_size = question.requests[0].resps[0], len(question.expected.encode())
            item_score = score_bits_per_byte(*results.get("bits_per_byte", logprob_and_size))
        elif task.OUTPUT_TYPE == "loglikelihood":
            item_score = ItemScore(question.requests[0].resps[0][1], "")  # whether it is what the model would write
        else:
            item_score = ItemScore(
                0 if means else compute_chrf(get_reply(question), [question.expected]), get_reply(question)
            )
        corpus_results = {name: value for name, value in results.items() if name not in means}
        item_score.details["pooled"] = orjson.loads(
            orjson.dumps(corpus_results, option=orjson.OPT_SERIALIZE_NUMPY, default=str)
        )
        item_score.score, item_score.metrics = next(iter(means.values()), item_score.score), means
        return item_score

    def get_metric_spec(self, items: list[dict[str, Any]]) -> MetricSpec:
        task = self.questions[0].task
        if task.OUTPUT_TYPE == "loglikelihood_rolling":
            return BitsPerByte.metric_spec
        metric = next(iter(items[0]["metrics"]), "chrF" if task.OUTPUT_TYPE == "generate_until" else "accuracy")
        higher_is_better = task.higher_is_better().get(metric.partition(",")[0]) is not False
        return MetricSpec(metric, all(0 <= item["score"] <= 1 for item in items), higher_is_better)

    def compute_corpus_metrics(self, items: list[dict[str, Any]]) -> dict[str, float]:
        grouped_values = defaultdict(list)
        questions = {question.key: question for question in self.questions}
        for item in items:
            question = questions[item["key"]]
            for name, value in item.get("pooled", {}).items():
                grouped_values[question.task, question.subject, name].append(value)
        pooled = {}
        for (task, subject, name), values in grouped_values.items():
            if aggregate := task.aggregation().get(name.partition(",")[0]):
                pooled[f"{subject} {name}".strip()] = float(aggregate(values))
        return {name: value for name, value in pooled.items() if math.isfinite(value)}


def _load(files: list[sources.DataFile]) -> datasets.Dataset:
    try:
        return datasets.concatenate_datasets([_READERS[file.path.suffix](str(file.path)) for file in files])
    except (KeyError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise Refused("This task reads JSON Lines, CSV or Parquet files with the columns of its dataset.") from error


_READERS = {
    ".csv": datasets.Dataset.from_csv,
    ".parquet": datasets.Dataset.from_parquet,
    **dict.fromkeys((".json", ".jsonl", ".gz"), datasets.Dataset.from_json),
}


def _iter_leaf_tasks(name: str, overrides: Config, index: dict[str, Entry]) -> Iterator[tuple[Entry, Config]]:
    """The tasks that a task, group or tag stands for."""
    entry = index.get(name) or _lookup_entry(name, index)
    if entry.kind == Kind.TAG:
        for member in sorted(entry.tags):
            yield from _iter_leaf_tasks(member, overrides, index)
    elif entry.kind == Kind.GROUP:
        yield from _iter_group_tasks(entry.cfg, overrides, index)
    else:
        yield entry, overrides


def _iter_group_tasks(group: Config, overrides: Config, index: dict[str, Entry]) -> Iterator[tuple[Entry, Config]]:
    overrides = overrides | {key: value for key, value in group.items() if key not in _GROUP_FIELDS}
    members: Any = group.get("task", group.get("group"))
    for member in members if isinstance(members, list) else [members]:
        yield from (
            _iter_leaf_tasks(member, overrides, index)
            if isinstance(member, str)
            else _iter_group_tasks(member, overrides, index)
        )


def _lookup_entry(name: str, index: dict[str, Entry]) -> Entry:
    """Parsing all of lm-eval's files is slow, so only a directory that spells the name is indexed, likeliest first."""
    directories = [directory for directory in sorted(tasks.get_lm_eval_directory().iterdir()) if directory.is_dir()]
    spelled = re.compile(rb"""[:-] +["']?%s["']?\s*$""" % re.escape(name.encode()), re.MULTILINE)
    for directory in sorted(
        directories, key=lambda directory: (not name.startswith(directory.name), -len(directory.name))
    ):
        texts = (file.read_bytes() for file in directory.rglob("*") if "yaml" in file.name)
        if any(name.encode() in text and spelled.search(text) for text in texts):
            index |= TaskIndex.build([directory]) | index
            if name in index:
                return index[name]
    raise NotFound(f"There is no task named {name}, here or in lm-eval. Try {', '.join(tasks.TASKS)}.")


def _require_safe(entry: Entry, overrides: Config) -> None:
    """Decided from its text, since importing such a task already runs code."""
    config = entry.cfg | overrides
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise Unsupported(f"{entry.name} has images or sound, and only text is evaluated here.")
    writes = config.get("output_type", "generate_until") == "generate_until"
    code = (
        [file for directory in set(_iter_code_directories(config)) for file in directory.glob("*.py")] if writes else []
    )
    if config.get("unsafe_code") or any(_EXECUTES.search(file.read_text(encoding="utf-8")) for file in code):
        raise Unsupported(
            f"lm-eval's {entry.name} would run what the model writes outside the sandbox. "
            "For code and mathematics, use humaneval, mbpp, math or gsm8k."
        )


def _iter_code_directories(value: Any) -> Iterator[Path]:
    """An unresolved `!function` is a path."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _iter_code_directories(inner)
    elif isinstance(value, str) and value.startswith(str(tasks.get_lm_eval_directory().resolve())):
        yield Path(value).parent
