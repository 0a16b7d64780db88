from typing import Any

from django.core.management.base import CommandParser

from webapp.accounts import audit
from webapp.jobs import actions as jobs
from webapp.jobs.arguments import add_option_arguments
from webapp.runtime import commands
from webapp.tuning import actions
from webapp.tuning.labelling import actions as labelling
from webapp.tuning.labelling.options import LabelOptions


class Command(commands.Command):
    help = "Use a reward model: score texts, or rank answers into a model-labelled dataset."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        score = verbs.add_parser("score")
        score.add_argument("reward_model")
        score.add_argument("texts", nargs="+", metavar="text")
        score.add_argument("--prompt", default="", help="what the texts answer")
        label = verbs.add_parser("label", help="returns when the dataset is frozen")
        add_option_arguments(label, LabelOptions)

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "score":
            scores = actions.score(options["reward_model"], options["prompt"], options["texts"])
            return self.report({"scores": scores}, "\n".join(f"{score:.4f}" for score in scores))
        label_options = LabelOptions.parse(options)
        jobs.require_worker()
        job = labelling.submit(label_options)
        audit.record(None, "reward label", options["name"])
        with self.show_progress() as progress:
            jobs.wait_for_job(job, progress)
        self.report(job.summarize(), "Froze {records:,} rankings ({pairs:,} pairs) as {dataset}.".format(**job.result))
