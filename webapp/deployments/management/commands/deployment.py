from functools import partial
from typing import Any

from django.core.management.base import CommandParser
from django.utils.module_loading import import_string

from inference.errors import Refused
from webapp.accounts import audit
from webapp.catalog.models import Deployment
from webapp.deployments import descriptions, lookup
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.runtime import commands


class Command(commands.Command):
    help = "Create, update, roll back, refresh, list or delete deployments."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True, parser_class=commands.LazyParser)
        verbs.add_parser("list")
        parsers = {
            verb: verbs.add_parser(verb, help=effect, configure=schema and partial(_add_schema_arguments, schema))
            for verb, effect, schema in [
                ("create", "give a model a stable name", "DeploymentChanges"),
                ("update", "make a revision or shift traffic; waits for the test set", "DeploymentChanges"),
                ("rollback", "end a rollout, or else return to the revision before", None),
                ("show", "print its revisions, and compare the arms of its rollout", None),
                ("refresh", "train a candidate on stored traffic: now or, with --schedule, regularly", "RecipeOptions"),
                ("delete", "remove the name; its models stay", None),
            ]
        }
        for verb_parser in parsers.values():
            verb_parser.add_argument("name")
        parsers["rollback"].add_argument("--revision", type=int, metavar="NUMBER", help="return to this one")
        parsers["refresh"].add_argument("--wait", action="store_true", help="return when the refresh has ended")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "list":
            return self.report_list()
        if verb in ("create", "update"):
            deployment = self.change_deployment(verb, options)
        else:
            deployment = lookup.find_deployment(options["name"])
        if verb == "refresh":
            return self.refresh_deployment(deployment, options)
        if verb in ("rollback", "delete"):
            from webapp.deployments import actions

            if verb == "delete":
                actions.delete_deployment(deployment)
                audit.record(None, "deployment delete", deployment.name)
                return self.report({"name": deployment.name}, f"Deleted {deployment}.")
            actions.roll_back(deployment, options["revision"])
            audit.record(None, "deployment rollback", str(deployment.live))
        description = descriptions.describe_deployment(deployment)
        self.report(description, _format_details(description) if verb == "show" else _format_state(description))

    def report_list(self) -> None:
        summaries = descriptions.list_summaries()
        columns = ["name", "revision", "model", "fallback", "candidate_model", "traffic"]
        headings = [column.replace("_", " ").capitalize() for column in columns]
        rows = [[summary[column] or None for column in columns] for summary in summaries]
        self.report(summaries, commands.format_table(headings, rows))

    def change_deployment(self, verb: str, options: dict[str, Any]) -> Deployment:
        from webapp.deployments import actions
        from webapp.deployments.options import DeploymentChanges

        changes = DeploymentChanges.parse(options)
        if verb == "create":
            result = actions.create_deployment(options["name"], changes)
        else:
            result = actions.update_deployment(lookup.find_deployment(options["name"]), changes)
        audit.record(None, f"deployment {verb}", options["name"])
        if result.job:
            try:
                self.wait_for_job(result.job)
            except Refused:
                result.job.refresh_from_db()
                if result.job.active:  # No worker runs, and the change must not take effect unattended later.
                    jobs.cancel(result.job)
                if verb == "create":  # so that the name is free for another try
                    actions.delete_deployment(result.deployment)
                raise
        result.deployment.refresh_from_db()
        return result.deployment

    def refresh_deployment(self, deployment: Deployment, options: dict[str, Any]) -> None:
        from webapp.deployments import refresh
        from webapp.deployments.options import RecipeOptions

        recipe = refresh.save_recipe(deployment, RecipeOptions.parse(options))
        audit.record(None, "deployment refresh", deployment.name)
        if options["schedule"] is not None:
            text = f"The next refresh is at {recipe.next_run:%Y-%m-%d %H:%M %Z}." if recipe.next_run else "Unscheduled."
            return self.report(descriptions.describe_deployment(deployment), text)
        jobs.require_worker()
        refresh_run = refresh.start_refresh(deployment)
        if not options["wait"]:
            return self.report(refresh_run.job.summarize(), f"Job {refresh_run.job.pk} refreshes {deployment}.")
        while pending := [job for job in refresh_run.list_jobs() if job.status != Job.Status.DONE]:
            self.wait_for_job(pending[0])
        refresh.report_ended_runs()
        refresh_run.refresh_from_db()
        result = refresh_run.list_jobs()[-1].result
        self.report(result | {"job": refresh_run.job_id}, refresh_run.message)

    def wait_for_job(self, job: Job) -> None:
        jobs.require_worker()
        with self.show_progress() as progress:
            jobs.wait_for_job(job, progress)


def _add_schema_arguments(schema_name: str, parser: CommandParser) -> None:
    from webapp.jobs.arguments import add_option_arguments

    add_option_arguments(parser, import_string(f"webapp.deployments.options.{schema_name}"))


def _format_state(description: dict[str, Any]) -> str:
    if description["revision"] is None:
        return f"{description['name']} has no live revision."
    lines = [f"{description['name']}: revision {description['revision']} ({description['model']}) is live."]
    if description["candidate"]:
        traffic = f"{description['traffic']:.1%} of requests" + (" and shadow traffic" if description["shadow"] else "")
        lines.append(f"Revision {description['candidate']} ({description['candidate_model']}) gets {traffic}.")
    for revision in description["revisions"]:
        calibration = revision["calibration"]
        if calibration and revision["number"] in (description["revision"], description["candidate"]):
            lines.append(calibration["summary"])
    return "\n".join(lines)


def _format_details(description: dict[str, Any]) -> str:
    revision_rows = [
        [
            revision["number"],
            revision.get("model"),
            revision.get("fallback"),
            revision["author"],
            f"{revision['created']:%Y-%m-%d %H:%M}",
            revision["gate"] and ("forced" if revision["gate"]["forced"] else revision["gate"]["explanation"]),
        ]
        for revision in description["revisions"]
    ]
    headings = ["Revision", "Model", "Fallback", "Author", "Created", "Gate"]
    sections = [_format_state(description), commands.format_table(headings, revision_rows)]
    if description["arms"]:
        arm_rows = [
            [
                arm["revision"],
                arm["requests"] + arm["shadow_requests"],
                *(_format_estimate(arm[name]["estimate"], ".1%") for name in ("rubric", "feedback", "errors")),
                _format_estimate(arm["latency"]["estimate"], ".3f"),
            ]
            for arm in description["arms"]
        ]
        headings = ["Revision", "Requests", "Rubric", "Feedback", "Errors", "Median seconds"]
        sections.append(commands.format_table(headings, arm_rows))
    return "\n\n".join(sections)


def _format_estimate(estimate: dict[str, float | None] | None, number_format: str) -> str:
    if estimate is None:
        return ""
    value, low, high = (estimate[name] for name in ("value", "low", "high"))
    interval = "" if high is None else f" ({low:{number_format}} to {high:{number_format}})"
    return f"{value:{number_format}}{interval}"
