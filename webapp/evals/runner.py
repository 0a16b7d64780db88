"""Running one evaluation. After a crash it goes on from the last saved item."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version as get_installed_version
from typing import Any

from django.utils import timezone

from evaluation import contamination, tasks
from evaluation.adapter import HarnessModel
from evaluation.benchmarks.base import Benchmark, BenchmarkSetup, load_benchmark
from evaluation.summary import summarize
from inference.degeneration import is_degenerate
from inference.errors import Refused
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.datasets.curation.prompt_index import PromptIndex
from webapp.datasets.models import Judgment
from webapp.evals import data, lineage
from webapp.evals.models import WHOLE, Evaluation, Item
from webapp.jobs.run import Run
from webapp.rubrics.scoring import build_scorer
from webapp.runtime import engine
from webapp.serving import routing
from webapp.serving.targets import Target


class EvaluationRunner:
    def __init__(self, run: Run, evaluation: Evaluation, index: int, total: int) -> None:
        """`evaluation` is number `index` of the `total` that the job's progress bar covers."""
        self.run, self.evaluation, self.index, self.total = run, evaluation, index, total
        self.settings = tasks.BenchmarkSettings(**evaluation.settings)
        self.owner = f"job:{run.job.pk}"

    def finish(self) -> None:
        evaluation = self.evaluation
        self._report_progress(0, "Reading the questions")
        target = routing.resolve_for_job(self.run, evaluation.target_name)
        benchmark = self._open_benchmark(target)
        offered_count = len(benchmark.questions)
        if evaluation.version and not evaluation.version.is_test_set:
            benchmark.exclude_trained(lineage.collect_trained_split_points(evaluation.model, evaluation.held_out))
        self._report_progress(0, "Looking for them in the training data")
        overlaps = self._find_overlaps(benchmark)
        self._discard_outdated_items(benchmark.data_hash, _get_serving_settings(target))
        summary = summarize(benchmark, self._score_items(benchmark, overlaps))
        summary["checked"] = list(map(str, lineage.get_training_versions(evaluation.model)))
        summary["lm_eval"] = get_installed_version("lm_eval")
        if evaluation.task.revision:
            summary["revision"] = evaluation.task.revision
        benchmark_hash = self._hash_conditions(benchmark, offered_count)
        with self.run.open_fenced_transaction():
            self._save(summary=summary, benchmark=benchmark_hash, finished=timezone.now(), error="")

    def _open_benchmark(self, target: Target) -> Benchmark:
        evaluation, thinking = self.evaluation, self.settings.thinking
        skipped: list[str] = []
        tables = data.open_stored_tables(evaluation.stored) if evaluation.stored else []
        setup = BenchmarkSetup(self.settings, self._wrap_target(target, thinking), tables)
        setup.records = self._read_records(tables, skipped)
        judge = catalog.find_for_job(self.run, evaluation.judge) if evaluation.judge else None
        if evaluation.rubric:
            setup.scorer = build_scorer(evaluation.rubric, judge, owner=self.owner)
        elif judge:
            setup.judge = self._wrap_target(Target.from_model(judge), None)
        if evaluation.rival:
            setup.opponent = self._wrap_target(routing.resolve_for_job(self.run, evaluation.rival), thinking)
        benchmark = load_benchmark(setup)
        if evaluation.version and evaluation.held_out < WHOLE and isinstance(setup.records, list):
            benchmark.notes.insert(0, _describe_split(evaluation, len(setup.records)))
        if skipped:
            benchmark.notes.append(f"Rows that gave no record: {len(skipped):,}. The first is {skipped[0]}")
        if evaluation.judge in (evaluation.model.name, evaluation.rival or None):
            benchmark.notes.append("The judge scored its own answers, which models tend to favour.")
        return benchmark

    def _read_records(self, tables: list[data.UploadedTable], skipped: list[str]) -> Iterable[Record] | None:
        evaluation = self.evaluation
        if evaluation.version:
            records = data.read_dataset(evaluation.version, evaluation.held_out, evaluation.selection)
            if not records and evaluation.held_out < WHOLE:
                raise Refused(_describe_split(evaluation, 0))
            return records
        if evaluation.task.source != "records":
            return None
        if tables:
            return data.read_records(tables, skipped)
        return (judgment.record for judgment in Judgment.objects.order_by("pk").iterator())

    def _wrap_target(self, target: Target, thinking: bool | None) -> HarnessModel:
        model = HarnessModel(engine.get_client(), target.spec, self.settings.seed, self.owner, thinking)
        model.prepare_request = lambda request: target.prepare(request)[0]
        return model

    def _find_overlaps(self, benchmark: Benchmark) -> dict[int, contamination.Overlap]:
        """A team's own cases may share templates and stock answers with its training data, so only prompts count."""
        evaluation, questions = self.evaluation, benchmark.questions
        records = lineage.iter_training_records(evaluation.model)
        is_test_set = evaluation.version is not None and evaluation.version.is_test_set
        if not (evaluation.task.is_served or (is_test_set and evaluation.task.source == "table")):
            passages = [question.passages for question in questions]
            return contamination.find_overlaps(passages, lineage.iter_training_texts(records))
        index = PromptIndex(map(benchmark.build_record, questions))
        overlaps: dict[int, contamination.Overlap] = {}
        for source, record in records:
            for position in index.find_matches(record):
                overlaps.setdefault(position, contamination.Overlap(source, record.prompt[:200]))
        return overlaps

    def _discard_outdated_items(self, data_hash: str, serving: dict[str, Any]) -> None:
        """An earlier attempt's items do not count if the data or the model's settings have changed since."""
        with self.run.open_fenced_transaction():
            if self.evaluation.data_hash != data_hash or self.evaluation.differs_in_serving(serving):
                self.evaluation.items.all().delete()
            self._save(data_hash=data_hash, serving=serving)

    def _score_items(self, benchmark: Benchmark, overlaps: dict[int, contamination.Overlap]) -> list[dict[str, Any]]:
        items = [json.loads(text) for text in self.evaluation.items.values_list("data", flat=True)]
        total = len(benchmark.questions)
        self._report_progress(len(items) / total, f"{len(items):,} of {total:,} items")
        for batch in benchmark.iter_batches(len(items)):
            numbered = enumerate(batch, len(items))
            rows = [self._build_item(position, item, overlaps.get(position)) for position, item in numbered]
            with self.run.open_fenced_transaction():
                Item.objects.bulk_create(rows)
            items += batch
            self._report_progress(len(items) / total, f"{len(items):,} of {total:,} items")
        return items

    def _build_item(self, position: int, item: dict[str, Any], overlap: contamination.Overlap | None) -> Item:
        task = self.evaluation.task
        if overlap:
            is_private = task.name == "agreement"  # rankings may be of shared chats
            item["overlap"] = asdict(overlap) | ({"text": ""} if is_private else {})
        if (task.is_served or task.source == "table") and item["answer"] is not None:
            item["degenerate"] = is_degenerate(item["answer"])
        return Item(
            evaluation=self.evaluation,
            position=position,
            key=item["key"],
            score=item["score"] or 0,
            weight=item["weight"],
            contaminated=bool(overlap),
            degenerate=item.get("degenerate"),
            data=json.dumps(item),
        )

    def _hash_conditions(self, benchmark: Benchmark, offered_count: int) -> str:
        """Return the value that is equal for runs on the same items with the same settings. Empty parts add nothing."""
        evaluation = self.evaluation
        settings = evaluation.settings | {"shots": benchmark.shots, "limit": offered_count}
        optional = evaluation.task.revision, evaluation.rubric, evaluation.deployment.partition("@")[0]
        conditions = [settings, evaluation.judge, evaluation.rival, *filter(None, optional)]
        return hashlib.sha256(json.dumps([benchmark.data_hash, conditions], sort_keys=True).encode()).hexdigest()[:16]

    def _save(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self.evaluation, name, value)
        self.evaluation.save(update_fields=fields)

    def _report_progress(self, fraction: float, note: str) -> None:
        self.run.report_progress(self.index + fraction, self.total, f"{note}: {self.evaluation}")


def _get_serving_settings(target: Target) -> dict[str, Any]:
    sampling = target.model.sampling | (target.revision.sampling if target.revision else {})
    return {"system_prompt": target.spec.system_prompt, "sampling": sampling}


def _describe_split(evaluation: Evaluation, count: int) -> str:
    version = evaluation.version
    assert version
    return (
        f"Only the held-out split of {version} is scored: {count:,} of its {version.records:,} records. "
        "To score them all, make it a test set."
    )
