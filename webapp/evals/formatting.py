"""Scores as text, for pages and the terminal."""

from evaluation.verdict import Metric
from webapp.evals.models import Evaluation


def format_score(value: float | None, bounded: bool = True) -> str:
    return Metric("score", bounded).format_score(value)


def format_interval(bounds: list[float | None], bounded: bool = True) -> str:
    return "no interval" if bounds[0] is None else " to ".join(format_score(bound, bounded) for bound in bounds)


def format_p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def list_metrics(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return (name, value) of the run's secondary metrics. The scale of those from lm-eval's own tasks is unknown."""
    is_bounded = not evaluation.task.is_lm_eval
    metrics = evaluation.summary["metrics"]
    return [(name.replace("_", " "), format_score(value, is_bounded)) for name, value in metrics.items()]
