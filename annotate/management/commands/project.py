from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any

from django.db import transaction

from annotate import criteria, metrics
from annotate.models import MAX_OVERLAP, Project
from inference.errors import Refused
from webapp.accounts import audit
from webapp.jobs import actions as jobs
from webapp.runtime import commands
from webapp.storage import files


def _add_task_arguments(parser: ArgumentParser) -> None:
    from annotate.options import TasksOptions  # `project list` starts sooner without schemas and actions.
    from webapp.jobs.arguments import add_option_arguments

    parser.add_argument("name")
    parser.add_argument("file", type=Path)
    add_option_arguments(parser, TasksOptions)
    parser.add_argument("--overlap", type=int, choices=range(1, MAX_OVERLAP + 1), help="Annotators per task.")
    parser.add_argument("--system-prompt", help="For prompts that have none.")
    parser.add_argument("--thinking", action=BooleanOptionalAction, help="Of models that can reason first.")
    parser.add_argument(
        "--criterion", action="append", metavar="LINE", help="As in 'Correct: yes, no'. May be repeated."
    )


def _add_judge_arguments(parser: ArgumentParser) -> None:
    from annotate.options import JudgeOptions
    from webapp.jobs.arguments import add_option_arguments

    parser.add_argument("name")
    add_option_arguments(parser, JudgeOptions)


def _add_freeze_arguments(parser: ArgumentParser) -> None:
    from annotate.options import FreezeOptions
    from webapp.jobs.arguments import add_option_arguments

    parser.add_argument("name")
    parser.add_argument("dataset")
    add_option_arguments(parser, FreezeOptions, exclude=("name",))


class Command(commands.Command):
    help = "List annotation projects, add tasks to one, have a model judge one, or freeze one into a dataset."

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="action", required=True, parser_class=commands.LazyParser)
        verbs.add_parser("list", help="progress and agreement of each project")
        add_help = "add a file's prompts or responses, and make the project if it is new"
        verbs.add_parser("add", help=add_help, configure=_add_task_arguments)
        verbs.add_parser("judge", help="measure a judge model against the annotators", configure=_add_judge_arguments)
        freeze_help = "freeze the answers into the next version of a dataset"
        verbs.add_parser("freeze", help=freeze_help, configure=_add_freeze_arguments)

    def handle(self, *, action: str, **options: Any) -> None:
        getattr(self, action)(**options)

    def list(self, **_: Any) -> None:
        rows, lines = [], []
        for project in Project.objects.order_by("pk"):
            progress, alpha = metrics.ProjectProgress.from_totals(project.tally), metrics.compute_alpha(project.tally)
            rows.append(
                {
                    "id": project.pk,
                    "name": project.name,
                    "archived": project.archived,
                    **metrics.summarize_project(project),
                }
            )
            counts = progress.total, progress.finished, progress.states["review"], progress.answers
            lines.append([project.name, *counts, alpha and f"{alpha.value:.3f}"])
        self.report(rows, commands.format_table(["Project", "Tasks", "Done", "To review", "Answers", "Alpha"], lines))

    def add(self, *, name: str, file: Path, overlap: int | None, **options: Any) -> None:
        from annotate import actions
        from annotate.options import TasksOptions

        arguments = TasksOptions.parse(options).to_arguments()
        if not file.is_file():
            raise Refused(f"There is no file at {file}.")
        jobs.require_worker()
        origin = {"file": files.store(file, "uploads")}
        with transaction.atomic():
            project = Project.objects.filter(name=name).first() or Project(name=name)
            project.overlap = overlap or project.overlap
            project.criteria = (
                criteria.parse_criteria(options["criterion"]) if options["criterion"] else project.criteria
            )
            for setting in "system_prompt", "thinking":
                if options[setting] is not None:
                    setattr(project, setting, options[setting])
            actions.save_project(project)
            job = actions.add_tasks(project, file.name, origin, **arguments)
            audit.record(None, "project add", f"{name}: {file.name}")
        with self.show_progress() as progress:
            result: dict[str, Any] = jobs.wait_for_job(job, progress).summarize()
        result["project"] = project.pk
        lines = ["Added {tasks:,} tasks. {duplicates:,} were there already; {skipped:,} rows skipped.".format(**result)]
        lines += ["{made_gold:,} tasks that the project had are now gold.".format(**result)] * bool(result["made_gold"])
        self.report(result, "\n".join([*lines, *("Row {row}: {reason}".format(**skip) for skip in result["reasons"])]))

    def judge(self, *, name: str, model: str, dataset: str | None, **_: Any) -> None:
        from annotate import actions

        project = actions.find_project(name)
        jobs.require_worker()
        job = actions.submit_judge_job(project, model, dataset or "")
        audit.record(None, "project judge", f"{name}: {model}")
        with self.show_progress() as progress:
            result = jobs.wait_for_job(job, progress).result
        shares = {"Rankings": result["agreement"], **result["criteria"]}
        line = "{}: it agrees with the annotators on {value:.0%} ({low:.0%} to {high:.0%})."
        lines = [line.format(what, **share) for what, share in shares.items() if share]
        lines += ["Froze {version}: {records:,} model-labelled records.".format(**result)] if dataset else []
        self.report(result, "\n".join(lines))

    def freeze(self, *, name: str, dataset: str, **options: Any) -> None:
        from annotate import actions, results
        from annotate.options import FreezeOptions

        project = actions.find_project(name)
        selection = FreezeOptions.parse(options | {"name": dataset}).to_selection(project)
        with self.show_progress() as progress:
            version = results.freeze(project, dataset, selection, None, lambda done, total: progress(done, total, name))
        audit.record(None, "project freeze", f"{name}: {version}")
        summary = {"version": str(version), "kind": version.kind, "records": version.records, "pairs": version.pairs}
        self.report(summary, f"Froze {version}: {version.records:,} records and {version.pairs:,} pairs.")
