"""The fresh process in which one attempt at a job runs: `python -m webapp.jobs.process JOB ATTEMPT`."""

import os
import sys

import django
from django.db import InterfaceError, OperationalError

from inference.garbage_collection import reduce_collection_frequency
from webapp.runtime import child_process

# People who are chatting go first. The engine's threads wait for each other at every layer, so any time that training
# takes from one of them holds up all.
NICENESS = {"training": 19, "light": 5}


def main() -> None:
    child_process.exit_with_parent()
    reduce_collection_frequency()
    django.setup()
    from webapp.jobs.execution import execute
    from webapp.jobs.models import Job

    exit_code = 0
    try:
        job = Job.objects.get(pk=sys.argv[1], attempt=sys.argv[2])
        os.nice(NICENESS[job.queue])
        execute(job)
    except (OperationalError, InterfaceError):  # The worker records the outage once the database is back.
        exit_code = os.EX_TEMPFAIL
    sys.stdout.flush()
    os._exit(exit_code)  # Threads that a library left behind must not keep the device taken.


if __name__ == "__main__":
    main()
