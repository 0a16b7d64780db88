"""Jobs on real Celery workers."""

import json
import sqlite3
from contextlib import closing

import psutil
import pytest

from tests.support.migrated_database import DATABASE_NAME
from tests.support.servers import wait_until
from tests.support.services import RabbitMQ
from tests.support.site import Site

SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.support.probe"}


def submit(site, queue, **params):
    imports = "from tests.support.probe import CountOptions; from webapp.jobs.actions import submit"
    return int(site.run_python(f"{imports}; print(submit('count-{queue}', 'Count', CountOptions(**{params})).pk)"))


def select_rows(site, query, *parameters):
    """Reads the database directly, since starting a command for each poll would starve the workers."""
    with closing(sqlite3.connect(site.home / DATABASE_NAME, timeout=30)) as connection:
        return connection.execute(query, parameters).fetchall()


def read_job_row(site, job):
    [(state, worker, status)] = select_rows(site, "SELECT state, worker, status FROM jobs_job WHERE id = ?", job)
    lines = [text for (text,) in select_rows(site, "SELECT text FROM jobs_line WHERE job_id = ? ORDER BY id", job)]
    return {"state": json.loads(state), "worker": worker, "status": status, "lines": lines}


def wait_until_counting(site, job):
    """The job's process, once it has got somewhere."""
    return psutil.Process(wait_until(lambda: (state := read_job_row(site, job)["state"]).get("next") and state)["pid"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("workers") / "home", **SETTINGS).serve() as site:
        yield site


def test_training_runs_one_at_a_time_does_not_block_light_jobs_and_can_be_cancelled(served):
    long, second = submit(served, "training", to=10_000, pause=0.1), submit(served, "training", to=2)
    process = wait_until_counting(served, long)
    assert served.run_command("job", "show", submit(served, "light", to=2), "--wait")["counted"] == 2
    assert read_job_row(served, second)["status"] == "queued"
    served.run_command("job", "cancel", long)
    assert served.run_command("job", "show", second, "--wait")["status"] == "done"
    assert read_job_row(served, long)["status"] == "cancelled"
    assert not process.is_running()


def test_a_killed_job_goes_on_and_does_nothing_twice(served):
    job = submit(served, "light", to=60, pause=0.08)
    wait_until_counting(served, job).kill()
    served.run_command("job", "show", job, "--wait")
    lines = read_job_row(served, job)["lines"]
    assert [line for line in lines if line.startswith("counted")] == [f"counted {n}" for n in range(60)]
    assert any("was killed" in line for line in lines)


def test_with_rabbitmq_an_idle_worker_gets_the_job_that_a_busy_one_cannot_run(tmp_path):
    with RabbitMQ() as broker, Site(tmp_path / "home", BROKER_URL=broker.url, **SETTINGS).serve(role="web") as site:
        site.start("worker")
        site.start("worker")
        wait_until(lambda: len(select_rows(site, "SELECT * FROM jobs_worker")) == 2)
        long = submit(site, "training", to=10_000, pause=0.1)
        wait_until_counting(site, long)
        for _ in range(2):
            short = submit(site, "training", to=2)
            site.run_command("job", "show", short, "--wait")
            assert read_job_row(site, short)["worker"] != read_job_row(site, long)["worker"]
