import json
from typing import Any

from django.core.management.base import CommandParser

from webapp.accounts import audit
from webapp.jobs import actions
from webapp.jobs.models import Job
from webapp.runtime import commands


class Command(commands.Command):
    help = "List, show, cancel or resume jobs."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        verbs.add_parser("list", help="the 200 newest")
        for verb in "show", "cancel", "resume":
            verb_parser = verbs.add_parser(verb)
            verb_parser.add_argument("number", type=int)
            if verb != "cancel":
                verb_parser.add_argument("--wait", action="store_true", help="return when the job has ended")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "list":
            jobs = Job.objects.order_by("-pk")[:200]
            rows = [
                (job.pk, "no model made" if job.result.get("reason") else job.status, job.kind, job.title)
                for job in jobs
            ]
            return self.report(
                [job.summarize() for job in jobs], commands.format_table(["Job", "Status", "Kind", "Title"], rows)
            )
        job = actions.find_job(options["number"])
        if verb != "show":
            {"cancel": actions.cancel, "resume": actions.resume}[verb](job)
            audit.record(None, f"job {verb}", str(job.pk))
        if options.get("wait"):
            if job.active:
                actions.require_worker()
            with self.show_progress() as progress:
                actions.wait_for_job(job, progress)
        self.report(job.summarize(), _describe(job))


def _describe(job: Job) -> str:
    status = "cancelling" if job.active and job.cancel_requested else job.status
    lines = [f"Job {job.pk}: {job.title} ({status})", actions.describe_wait_reason(job), job.error]
    if job.active and job.total:
        lines.append(f"{job.done / job.total:.0%} {job.note}")
    lines += [f"{name}: {json.dumps(value):.200}" for name, value in job.get_outcome().items()]
    return "\n".join(filter(None, lines))
