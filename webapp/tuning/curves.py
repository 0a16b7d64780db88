"""A run's measures as charts and as text."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Max, Q
from django.db.models.functions import Mod

from training import verdict
from webapp.http import charts
from webapp.jobs.models import Job

MAX_STEPS = 300  # read for a chart; of a longer run, every n-th
TITLES = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "margin": "Reward margin",
    "reward": "Reward",
    "kl": "KL from the start",
    "length": "Tokens in an answer",
    "nll": "Loss on the best answers",
    "preference_loss": "Preference loss",
    "reward_chosen": "Reward of winners",
    "reward_rejected": "Reward of losers",
    "value_loss": "Value loss",
    "masked_loss": "Loss on masked tokens",
    "masked_accuracy": "Masked tokens guessed",
    "next_sentence_loss": "Next-sentence loss",
    "next_sentence_accuracy": "Next-sentence accuracy",
    "tokens_per_second": "Tokens a second",
}
CHARTED = (
    "loss",
    "accuracy",
    "margin",
    "reward",
    "kl",
    "length",
    "nll",
    "value_loss",
    "masked_accuracy",
    "next_sentence_accuracy",
)
Steps = list[tuple[int, dict[str, float]]]


def read_steps(job: Job) -> Steps:
    last = job.metrics.aggregate(last=Max("step"))["last"] or 0
    rows = job.metrics.alias(rest=Mod("step", last // MAX_STEPS + 1)).filter(Q(rest=0) | Q(step__in=(1, last)))
    return list(rows.values_list("step", "values"))


def get_outcome(job: Job) -> dict[str, Any]:
    """What commands and the API report beside a training job's result."""
    if job.status == Job.Status.DONE:
        return {"verdict": verdict.load_comparison(job.result).verdict}
    return {"losses": list(job.metrics.filter(values__has_key="loss").values_list("values__loss", flat=True))}


def draw(runs: dict[str, Steps], names: Sequence[str] = CHARTED) -> list[tuple[str, str]]:
    """(title, chart) for each measure that some run has, with one line a run."""
    rendered_charts: list[tuple[str, str]] = []
    for name in names:
        series = {
            run: [(step, values[name]) for step, values in steps if name in values] for run, steps in runs.items()
        }
        if series := {run: points for run, points in series.items() if points}:
            style = charts.format_percent if name.endswith("accuracy") else charts.format_number
            rendered_charts.append(
                (TITLES[name], charts.draw_line_chart(TITLES[name], series, x_title="Step", value_format=style))
            )
    return rendered_charts


def format_metric(name: str, value: float) -> str:
    if name.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:,.0f}" if name == "tokens_per_second" else f"{value:.3f}"


def list_held_out_rows(held_out: dict[str, Any] | None) -> list[tuple[str, str, str]]:
    """(title, before, after)"""
    before, after = ((held_out or {}).get(when) or {} for when in ("before", "after"))
    return [
        (title, format_metric(n, before[n]), format_metric(n, after[n]))
        for n, title in TITLES.items()
        if n in before and n in after
    ]
