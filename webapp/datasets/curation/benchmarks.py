"""The test items that a derived dataset can be kept clear of. The app that runs benchmarks registers where they are."""

from pathlib import Path

from django.utils.module_loading import import_string

Items = list[list[str]]  # each item's passages, the question first

_functions: dict[str, str] = {}


def register(*, of_benchmark: str, of_run: str, runs: str) -> None:
    """Dotted names of `(task name, data path or None) -> Items`, `(run id) -> Items` and `() -> [(run id, label)]`."""
    _functions.update(of_benchmark=of_benchmark, of_run=of_run, runs=runs)


def load_benchmark_items(task: str, data: str) -> Items:
    return import_string(_functions["of_benchmark"])(task, Path(data) if data else None)


def load_run_items(run: int) -> Items:
    return import_string(_functions["of_run"])(run)


def list_runs() -> dict[int, str]:
    """One run of each benchmark that has been run here, with its label."""
    return dict(import_string(_functions["runs"])()) if _functions else {}
