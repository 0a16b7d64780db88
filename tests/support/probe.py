"""Settings that add a kind of job for tests: it counts slowly, and logs each number exactly once."""

import os
import time

from webapp.jobs import kinds
from webapp.jobs.options import JobOptions
from webapp.settings import *  # noqa: F403


class CountOptions(JobOptions):
    to: int = 3
    pause: float = 0


def count(run):
    options = run.get_options(CountOptions)
    run.save(pid=os.getpid())
    for number in range(run.state.get("next", 0), options.to):
        time.sleep(options.pause)
        with run.open_fenced_transaction():
            run.log(f"counted {number}")
            run.save(next=number + 1)
        run.report_progress(number + 1, options.to, "Counting")
    return {"counted": options.to}


for queue in kinds.QUEUES:
    kinds.register(
        f"count-{queue}",
        "tests.support.probe.count",
        options="tests.support.probe.CountOptions",
        queue=queue,
        label="Counting",
    )
