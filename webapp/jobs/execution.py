"""Running one attempt at a job, and recording how it ended."""

import traceback

from django.db import connection
from django.utils.module_loading import import_string

from inference.errors import Refused, TransientError
from webapp.jobs import leases
from webapp.jobs.kinds import KINDS
from webapp.jobs.models import Job
from webapp.jobs.run import LeaseLostError, Run
from webapp.runtime.outages import describe_outage


def execute(job: Job) -> None:
    """`job` has been claimed. A transient fault queues it again, and any other fails it."""
    try:
        result = import_string(KINDS[job.kind].function)(Run(job))
        leases.finish(job, job.Status.DONE, result=result or {}, note="")
    except LeaseLostError:
        leases.interrupt(job, "The attempt was stopped.")
    except TransientError as error:
        leases.postpone(job, str(error))
    except Refused as error:
        leases.finish(job, job.Status.FAILED, error=str(error))
    except Exception as error:
        if message := describe_outage(error):
            if connection.errors_occurred:
                connection.close()
            leases.postpone(job, message)
        elif leases.finish(job, job.Status.FAILED, error=f"{type(error).__name__}: {error}"):
            job.lines.create(text=traceback.format_exc())
