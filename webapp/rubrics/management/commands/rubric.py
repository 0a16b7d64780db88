from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from evaluation.rubrics.schema import MAX_FILE_BYTES, dump_rubric, parse_rubric
from webapp.accounts import audit
from webapp.jobs import actions as jobs
from webapp.jobs.arguments import add_option_arguments
from webapp.jobs.models import Job
from webapp.rubrics import actions, lookup
from webapp.rubrics.options import AgreementOptions, FitOptions, read_guidelines
from webapp.runtime import commands


class Command(commands.Command):
    help = "Import, export, list, fit or delete rubrics, or measure a rubric's agreement with people."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        importer = verbs.add_parser("import", help="store a YAML or JSON file as the next version of a rubric")
        importer.add_argument("name")
        importer.add_argument("file", type=Path)
        importer.add_argument("--judge", default="", metavar="MODEL", help="the default judge of its questions")
        verbs.add_parser("export", help="print a rubric as YAML").add_argument("name", help="NAME or NAME@VERSION")
        verbs.add_parser("list", help="the latest version of every rubric")
        verbs.add_parser("delete", help="delete a rubric with all its versions").add_argument("name")
        fit = verbs.add_parser("fit", help="draft criteria, fit their weights to rankings, and make a version")
        add_option_arguments(fit, FitOptions, exclude=["guidelines"])
        fit.add_argument("--guidelines", type=Path, metavar="FILE", help="a text file of rules")
        fit.add_argument("--wait", action="store_true", help="wait for the job, and report its result")
        agreement = verbs.add_parser("agreement", help="how often a rubric orders two replies as people did")
        add_option_arguments(agreement, AgreementOptions)

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        getattr(self, f"_{verb}")(**options)

    def _import(self, name: str, file: Path, judge: str, **_: Any) -> None:
        with file.open("rb") as source:
            rubric = parse_rubric(source.read(MAX_FILE_BYTES + 1))
        version = actions.save_rubric(name, rubric, note="Imported", judge=lookup.find_judge(judge) if judge else None)
        audit.record(None, "rubric import", str(version))
        self.report(version.summarize(), f"Imported {version}. Criteria: {len(rubric.criteria)}.")

    def _export(self, name: str, **_: Any) -> None:
        rubric = lookup.resolve_rubric(name).rubric
        self.report(rubric.to_data(), dump_rubric(rubric))

    def _list(self, **_: Any) -> None:
        summaries = [version.summarize() for version in actions.list_latest_versions()]
        rows = [[entry["name"], entry["version"], len(entry["criteria"]), entry["judge"]] for entry in summaries]
        table = commands.format_table(["Rubric", "Version", "Criteria", "Judge"], rows)
        self.report(summaries, table if rows else "There is no rubric yet.")

    def _delete(self, name: str, **_: Any) -> None:
        actions.delete_rubric(lookup.find_rubric(name))
        audit.record(None, "rubric delete", name)
        self.report({"name": name}, f"Deleted {name}.")

    def _fit(self, guidelines: Path | None, wait: bool, **arguments: Any) -> None:
        options = FitOptions.parse(arguments | {"guidelines": read_guidelines(guidelines) if guidelines else None})
        jobs.require_worker()
        job = actions.submit_fit(options)
        audit.record(None, "rubric fit", options.name)
        if not wait:
            return self.report({"name": options.name, "job": job.pk}, f"Job {job.pk} will fit {options.name}.")
        self._report_result(job)

    def _agreement(self, **arguments: Any) -> None:
        options = AgreementOptions.parse(arguments)
        jobs.require_worker()
        self._report_result(actions.submit_agreement(options))

    def _report_result(self, job: Job) -> None:
        with self.show_progress() as on_progress:
            result = jobs.wait_for_job(job, on_progress).result
        self.report(result | {"job": job.pk}, _format_result(result))


def _format_accuracy(entry: dict[str, Any]) -> str:
    if entry.get("accuracy") is None:
        return ""
    low, high = entry["interval"]
    return f"{entry['accuracy']:.1%} ({low:.1%} to {high:.1%}) of {entry['pair_count']:,} pairs"


def _format_result(result: dict[str, Any]) -> str:
    agreements = {entry["name"]: _format_accuracy(entry) for entry in result.get("criteria", [])}
    rows = [
        [criterion.name, f"{criterion.weight:g}", agreements.get(criterion.name), criterion.describe_check()]
        for criterion in lookup.resolve_rubric(result["rubric"]).rubric.criteria
    ]
    heading = result["rubric"]
    if "accuracy" in result:
        heading += f" agrees on {_format_accuracy(result)}. Length alone: {result['length_baseline']:.1%}."
    table = commands.format_table(["Criterion", "Weight", "Agreement", "Check"], rows)
    return "\n".join([heading, table, *result["notes"]])
