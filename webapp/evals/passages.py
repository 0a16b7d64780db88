"""A benchmark's items as the contamination check sees them, so that a dataset can leave them out."""

from pathlib import Path

from evaluation import sources, tasks
from inference.errors import NotFound, Refused
from inference.protocol import ModelSource, ModelSpec
from webapp.evals import exports
from webapp.evals.data import UploadedTable
from webapp.evals.models import Evaluation
from webapp.runtime import engine


def load_benchmark_items(name: str, path: Path | None = None) -> list[list[str]]:
    """Each item's passages, from the publisher's file or directory or else from the hub. No model is asked anything."""
    from evaluation.adapter import HarnessModel  # These bring lm-eval, which the web process does without.
    from evaluation.benchmarks.base import BenchmarkSetup, load_benchmark

    task = tasks.find_task(name)
    if task.source == "records" or (task.source == "table" and path is None):
        raise Refused(
            f"“{task.label}” has no items of its own. Name a published benchmark, or give a file of questions."
        )
    files = [UploadedTable(*named) for named in sorted(sources.collect_files(task, path).items())] if path else []
    placeholder_model = HarnessModel(
        engine.get_client(), ModelSpec(name="none", kind="causal", source=ModelSource(location=""))
    )
    settings = tasks.BenchmarkSettings(task.name, shots=0, chat_template=False)
    return [
        question.passages for question in load_benchmark(BenchmarkSetup(settings, placeholder_model, files)).questions
    ]


def list_runs() -> list[tuple[int, str]]:
    """(id, label) of the largest run on each set of questions."""
    largest: dict[str, Evaluation] = {}
    for run in sorted(Evaluation.objects.current(), key=lambda run: run.summary["count"]):
        if run.task.source != "records":
            largest[run.data_hash] = run
    labels = {run.pk: f"{run.label} ({run.data_name}, {run.summary['count']:,} items)" for run in largest.values()}
    return sorted(labels.items(), key=lambda entry: entry[1])


def load_run_items(pk: int) -> list[list[str]]:
    """The passages of the items that a finished run was given."""
    run = Evaluation.objects.exclude(finished=None).filter(pk=pk).first()
    if run is None:
        raise NotFound("There is no such benchmark run. It may have been deleted.")
    return [
        [
            stem := item["question"].partition("\nA. ")[0],
            item["question"],
            item["expected"],
            f"{stem} {item['expected']}",
        ]
        for item in exports.iter_items(run)
    ]
