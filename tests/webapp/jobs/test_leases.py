import errno
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from inference.errors import Refused, Unavailable
from tests.support import probe
from tests.support.servers import wait_until
from webapp.accounts.models import AuditEntry
from webapp.catalog import actions as catalog
from webapp.jobs import actions, heartbeat, kinds, leases, sweeps
from webapp.jobs.models import Job, Worker
from webapp.jobs.options import JobOptions
from webapp.jobs.run import LeaseLostError, Run
from webapp.site import retention
from webapp.storage import files

pytestmark = pytest.mark.django_db
FAULTS = {
    "refused": Refused("Bad data."),
    "bug": KeyError("x"),
    "engine": Unavailable("No engine."),
    "disk": OSError(errno.ENOSPC, "No space left on device"),
}


class FailOptions(JobOptions):
    fault: str


def fail(run):
    raise FAULTS[run.get_options(FailOptions).fault]


kinds.register("fail", f"{__name__}.fail", options=f"{__name__}.FailOptions", label="Failing")


def submit(**options):
    return actions.submit("count-training", "Count", probe.CountOptions(), **options)


def claim_job(job):
    job = Job.objects.get(pk=job.pk)
    assert leases.claim(job, "worker")
    return job


def expire():
    Job.objects.update(lease_until=timezone.now() - timedelta(seconds=1))
    sweeps.recover_jobs()


def get_status(job):
    return Job.objects.get(pk=job.pk).status


def test_a_redelivered_message_claims_nothing():
    job = submit()
    claim_job(job)
    assert not leases.claim(job, "other")


def test_an_attempt_that_was_given_up_can_write_nothing():
    job = submit()
    stale = Run(claim_job(job))
    expire()
    claim_job(job)
    for write in lambda: stale.log("x"), lambda: stale.save(x=1), lambda: stale.report_progress(1, 2):
        with pytest.raises(LeaseLostError):
            write()
    assert not leases.finish(stale.job, "done")
    assert get_status(job) == "running"


def test_a_job_fails_after_three_attempts_without_progress():
    job = submit()
    for done in 1, 2, 3, 4, 4, 3, 4:  # Doing the same part again is no progress.
        Run(claim_job(job)).report_progress(done, 10)
        expire()
    job.refresh_from_db()
    assert (job.status, job.attempt) == ("failed", 7)
    assert "3 attempts without progress" in job.error


@pytest.mark.parametrize(
    ("fault", "outcome", "message"),
    [
        ("refused", "failed", "Bad data."),
        ("bug", "failed", "KeyError"),
        ("engine", "queued", "No engine."),
        ("disk", "queued", "disk is full"),
    ],
)
def test_only_passing_faults_are_tried_again(run_jobs, fault, outcome, message):
    actions.submit("fail", "Fail", FailOptions(fault=fault))
    [job] = run_jobs()
    assert job.status == outcome
    assert message in job.error + "".join(map(str, job.lines.all()))


def test_an_outage_uses_up_no_attempts_and_backs_off_until_its_limit(run_jobs, monkeypatch):
    job = actions.submit("fail", "Fail", FailOptions(fault="engine"))
    started, delays = timezone.now(), []
    clock = started
    monkeypatch.setattr(timezone, "now", lambda: clock)
    while run_jobs()[0].status == "queued":
        job.refresh_from_db()
        assert job.stalled == 0 and "No engine. It will try again" in actions.describe_wait_reason(job)
        delays.append((job.not_before - clock).total_seconds())
        clock = job.not_before
    assert delays == sorted(delays) and (delays[0], delays[-1]) == (10, 300)
    assert timedelta(hours=6) < clock - started < timedelta(hours=6, minutes=6)
    assert "6 hours" in Job.objects.get().error


def test_old_logs_are_deleted_except_those_of_a_model(run_jobs):
    old, with_model, recent = submit(), submit(), submit()
    for job in run_jobs():
        job.metrics.create(step=1, values={})
    catalog.register("tuned", "endpoint", job=with_model)
    long_ago = timezone.now() - timedelta(days=366)
    Job.objects.filter(pk__in=[old.pk, with_model.pk]).update(finished=long_ago)
    AuditEntry.objects.bulk_create([AuditEntry(action="old", at=long_ago), AuditEntry(action="recent")])
    retention.delete_expired_logs()
    assert [(job.lines.count(), job.metrics.count()) for job in (old, with_model, recent)] == [(0, 0), (3, 1), (3, 1)]
    assert AuditEntry.objects.get().action == "recent"


def test_a_chain_waits_is_cancelled_with_its_head_and_resumes_with_it(run_jobs):
    first = submit()
    second = submit(after=first)
    assert list(actions.list_ready_jobs()) == [first]
    actions.cancel(first)
    sweeps.recover_jobs()
    assert get_status(second) == "cancelled"
    actions.resume(first)
    assert [(job, job.result) for job in run_jobs()] == [(first, {"counted": 3}), (second, {"counted": 3})]


def test_a_waiting_job_says_why():
    first, second, large = submit(), submit(), submit(gpus=2)
    assert "No worker" in actions.describe_wait_reason(first)
    devices = [{"id": "GPU-0", "name": "GPU", "memory_mb": 8000}]
    Worker.objects.create(name="w", queues=["training"], devices=devices, seen=timezone.now())
    assert actions.describe_wait_reason(second) == "Number 2 in the queue."
    assert "2 GPUs" in actions.describe_wait_reason(large)
    assert "9,000 MB" in actions.describe_wait_reason(submit(memory_mb=9000))


def test_checkpoints_go_once_they_cannot_be_needed(tmp_path):
    (tmp_path / "checkpoint").write_text("weights")
    ages = {"done": 0, "failed": 0, "cancelled": 8}
    keys = {}
    for state, days in ages.items():
        job = submit()
        Job.objects.filter(pk=job.pk).update(status=state, finished=timezone.now() - timedelta(days=days))
        keys[state] = files.store(tmp_path / "checkpoint", Run(job).storage_prefix)
    sweeps.clean_up()
    assert [state for state, key in keys.items() if files.get_local_path(key).exists()] == ["failed"]


def test_the_page_and_the_command_show_the_same_job(users, signed_in, command, run_jobs):
    job = submit()
    run_jobs()
    assert "counted 2" in signed_in(users.admin).get(job.get_absolute_url()).text
    assert command("job", "show", job.pk).items() >= {"job": job.pk, "status": "done", "counted": 3}.items()


def test_the_time_taken_leaves_out_the_time_that_a_job_lay_cancelled(monkeypatch):
    job, now = submit(), timezone.now()

    def set_clock(seconds):
        monkeypatch.setattr(timezone, "now", lambda: now + timedelta(seconds=seconds))

    set_clock(0)
    attempt = claim_job(job)
    set_clock(10)
    actions.cancel(job)
    leases.interrupt(attempt, "Stopped.")
    set_clock(5000)
    actions.resume(job)
    attempt = claim_job(job)
    set_clock(5007)
    assert Job.objects.get().seconds == 17
    leases.finish(attempt, "done")
    set_clock(9000)
    assert Job.objects.get().seconds == 17


def test_saved_work_counts_as_progress():
    job = submit()
    for attempt in range(5):
        run = Run(claim_job(job))
        run.save(done=2 * attempt)
        run.save(done=2 * attempt + 1)
        expire()
    assert get_status(job) == "queued"


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite's one writer can hold up a renewal.")
def test_a_live_worker_that_could_not_renew_keeps_its_job():
    job = claim_job(submit())
    with heartbeat.run_heartbeat("worker"):
        wait_until(lambda: heartbeat.is_beating("worker"))
        expire()
        assert get_status(job) == "running"
    expire()
    assert get_status(job) == "queued"
