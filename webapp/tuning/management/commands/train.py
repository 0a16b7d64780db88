from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandParser

from training import verdict
from webapp.accounts import audit
from webapp.jobs import actions as jobs
from webapp.jobs.arguments import add_option_arguments
from webapp.jobs.models import Job
from webapp.runtime import commands
from webapp.tuning import actions, curves
from webapp.tuning.options import TrainOptions


class Command(commands.Command):
    help = "Train a model on a worker, and enter the result in the catalog."

    def add_arguments(self, parser: CommandParser) -> None:
        add_option_arguments(parser, TrainOptions, exclude={"then_evaluate"})
        parser.add_argument(  # Unlike the other options, it may be given without a value.
            "--then-evaluate",
            nargs="?",
            const="held-out",
            metavar="SUITE",
            help=TrainOptions.model_fields["then_evaluate"].description,
        )
        parser.add_argument("--estimate", action="store_true", help="print the memory and time, and start nothing")
        parser.add_argument("--wait", action="store_true", help="return when the run, or its whole chain, has ended")

    def handle(self, *args: Any, **options: Any) -> None:
        train_options = TrainOptions.parse(options)
        recipe = actions.resolve_options(train_options)
        if options["estimate"]:
            plan, device = actions.estimate(recipe)
            cost = f"{plan.memory_mb:,} MB and {plan.seconds / 60:,.1f} minutes"
            return self.report(asdict(plan), f"About {cost} for {plan.steps:,} steps on {device}.")
        actions.check(recipe)
        jobs.require_worker()
        queued = actions.submit(train_options)
        audit.record(None, f"train {train_options.method}", recipe.name)
        if options["wait"]:
            with self.show_progress() as progress:
                for job in queued:
                    jobs.wait_for_job(job, progress)
        first, *followers = (job.summarize() for job in queued)
        self.report(first | ({"then": followers} if followers else {}), "\n".join(map(_describe, queued)))


def _describe(job: Job) -> str:
    lines = [f"Job {job.pk}: {job.title} ({job.status})"]
    if job.kind == "train":
        scores = curves.list_held_out_rows(job.result.get("held_out"))
        lines += [f"  Held-out {title.lower()}: {before} -> {after}" for title, before, after in scores]
        lines += [f"  {message}" for message in job.result.get("interventions", ())]
    if job.kind == "train" and job.status == Job.Status.DONE:
        comparison = verdict.load_comparison(job.result)
        lines.append(f"  {comparison.label}. {comparison.explanation}")
        if "test_summary" in job.result:
            lines.append(f"  {job.result['test_summary']}")
    return "\n".join(lines)
