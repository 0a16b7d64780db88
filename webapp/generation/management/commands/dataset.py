"""Adds `generate` to the `dataset` command. This app precedes `datasets` in the settings, so Django loads this one."""

from argparse import _SubParsersAction
from typing import Any

from django.core.management.base import CommandParser

from inference.messages import format_answer
from training.records import from_json
from webapp.accounts import audit
from webapp.datasets.management.commands import dataset
from webapp.jobs import actions as jobs


def _add_generate_arguments(parser: CommandParser) -> None:
    from webapp.generation.options import GenerateOptions  # It loads pydantic.
    from webapp.jobs.arguments import add_option_arguments

    add_option_arguments(parser, GenerateOptions)
    parser.add_argument("--wait", action="store_true", help="wait for the job, and report its result")


class Command(dataset.Command):
    help = "Import, generate, derive, export, list, describe or delete datasets."

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        verbs = next(action for action in parser._actions if isinstance(action, _SubParsersAction))
        generate_help = "have a teacher model write the next version of NAME"
        verbs.add_parser("generate", help=generate_help, configure=_add_generate_arguments)

    def _generate(self, wait: bool, **arguments: Any) -> None:
        from webapp.generation import actions
        from webapp.generation.options import GenerateOptions

        options = GenerateOptions.parse(arguments)
        jobs.require_worker()
        job = actions.start_generation(options)
        audit.record(None, "dataset generate", options.name)
        if not (wait or options.preview):
            return self.report({"name": options.name, "job": job.pk}, f"Job {job.pk} will generate {options.name}.")
        with self.show_progress() as on_progress:
            result = jobs.wait_for_job(job, on_progress).result
        lines = [f"{reason}: {count:,} dropped." for reason, count in result["dropped"].items()]
        if options.preview:
            records = [from_json(data) for data in result["preview"]]
            for record in records:
                lines += [
                    f"Prompt: {record.prompt}",
                    *(f"Answer: {format_answer(response.message)}" for response in record.responses),
                    "",
                ]
            lines.append(
                f"{options.count:,} records will take about {sum(result['estimated_tokens'].values()):,} tokens."
            )
        else:
            lines += [*result["warnings"], f"{options.name}@{result['version']} has {result['records']:,} records."]
        self.report(result | {"job": job.pk}, "\n".join(lines))
