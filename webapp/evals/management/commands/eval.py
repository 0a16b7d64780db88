import sys
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from evaluation import sources, tasks
from webapp.accounts import audit
from webapp.evals import actions, exports, formatting, planning
from webapp.evals.models import Evaluation
from webapp.evals.options import EvaluationOptions
from webapp.jobs import actions as jobs
from webapp.jobs.arguments import add_option_arguments
from webapp.runtime import commands

NOT_PASSED = 3  # the exit status when the model is not shown to be within the margin of the baseline, or better


class Command(commands.Command):
    help = "Run a benchmark on a model. With --baseline or --margin, exit with 3 unless the model passes."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("model", help="A model or a deployment.")
        add_option_arguments(parser, EvaluationOptions, exclude=["models"])
        parser.add_argument("--data", type=Path, metavar="PATH", help="A file or directory, in place of the hub.")
        parser.add_argument("--csv", type=Path, metavar="FILE", help="Also write the items here.")

    def handle(self, *args: Any, model: str, data: Path | None, csv: Path | None, **values: Any) -> None:
        options = EvaluationOptions.parse(values | {"models": [model]})
        paths = sources.collect_files(tasks.find_task(options.task), data) if data else {}
        planned = planning.plan_options(options, data.resolve().name if data else "")
        jobs.require_worker()
        evaluation = actions.start_evaluations(planned, ((name, path.open("rb")) for name, path in paths.items()))[-1]
        audit.record(None, "eval", str(evaluation))
        with self.show_progress() as progress:
            jobs.wait_for_job(evaluation.job, progress)
        evaluation.refresh_from_db()
        if csv:
            with csv.open("w", encoding="utf-8", newline="") as file:
                file.writelines(exports.as_csv(evaluation))
        agreement = actions.find_judge_agreement(evaluation.judge)
        result = exports.serialize_summary(evaluation)
        result["judge_agreement"] = agreement and exports.serialize_score(agreement)
        result["items"] = list(exports.iter_items(evaluation)) if self.json else []
        self.report(result, _describe_run(evaluation, agreement))
        if evaluation.has_chosen_baseline and not (evaluation.verdict and evaluation.verdict.passed):
            sys.exit(NOT_PASSED)


def _describe_run(evaluation: Evaluation, agreement: Evaluation | None) -> str:
    summary, bounded = evaluation.summary, evaluation.summary["bounded"]
    rows = [(summary["metric"], _format_estimate(summary, bounded)), *formatting.list_metrics(evaluation)]
    rows += [(f"  {row['name']}", _format_estimate(row)) for row in summary.get("criteria_details", ())]
    if "chance" in summary:
        picks = (f"{chr(ord('A') + i)} {share:.0%}" for i, share in enumerate(summary["letters"]["predicted"]))
        rows += [("chance", formatting.format_score(summary["chance"])), ("picked", ", ".join(picks))]
    if summary["contaminated"]:
        label = f"without {summary['contaminated']:,} seen in training"
        rows.append((label, _format_estimate(summary["uncontaminated"], bounded)))
    if evaluation.judge:
        text = _format_estimate(agreement.summary) if agreement else "not measured"
        rows.append(("judge's agreement with people", text))
    lines = [f"{evaluation} ({evaluation.conditions})", commands.format_table(rows[0], rows[1:]), *summary["notes"]]
    verdicts = filter(None, (evaluation.previous_verdict, evaluation.verdict))
    return "\n".join([*lines, *(f"{verdict.label}. {verdict.explanation}" for verdict in verdicts)])


def _format_estimate(estimate: dict[str, Any], bounded: bool = True) -> str:
    interval = formatting.format_interval(estimate["interval"], bounded)
    return f"{formatting.format_score(estimate['score'], bounded)} ({interval})"
