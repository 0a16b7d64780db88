from dataclasses import asdict
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from training import verdict
from webapp.accounts import audit
from webapp.jobs import actions as jobs
from webapp.jobs.arguments import add_option_arguments
from webapp.jobs.models import Job
from webapp.rubrics.options import read_guidelines
from webapp.runtime import commands
from webapp.tuning import actions as tuning
from webapp.tuning.improve import actions
from webapp.tuning.improve.estimate import estimate_tokens
from webapp.tuning.improve.options import ImproveOptions


class Command(commands.Command):
    help = "Teach a model your rules and the preferences of your rankings."

    def add_arguments(self, parser: CommandParser) -> None:
        add_option_arguments(parser, ImproveOptions, exclude={"guidelines"})
        parser.add_argument("--guidelines", type=Path, metavar="FILE", help="A text file of rules.")
        parser.add_argument("--estimate", action="store_true", help="Print the tokens it would use, and start nothing.")
        parser.add_argument("--wait", action="store_true", help="Return when the run has ended.")

    def handle(self, *args: Any, guidelines: Path | None, **options: Any) -> None:
        text = read_guidelines(guidelines) if guidelines else None
        recipe = actions.build_recipe(ImproveOptions.parse(options | {"guidelines": text}))
        estimate = estimate_tokens(recipe)
        if options["estimate"]:
            return self.report(asdict(estimate), str(estimate))
        jobs.require_worker()
        [job] = tuning.start(recipe)
        audit.record(None, "improve", recipe.name)
        if options["wait"]:
            if estimate.teacher_tokens or estimate.judge_tokens:
                self.stderr.write(str(estimate), style_func=str)
            with self.show_progress() as progress:
                jobs.wait_for_job(job, progress)
        detail = str(estimate)
        if job.status == Job.Status.DONE:
            comparison = verdict.load_comparison(job.result)
            detail = job.result.get("reason") or f"{comparison.label}. {comparison.explanation}"
        summary = job.summarize() | {"estimate": asdict(estimate)}
        self.report(summary, f"Job {job.pk}: {job.title} ({job.status})\n  {detail}")
