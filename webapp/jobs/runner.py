"""The part of a worker that claims jobs and watches their processes.

A Celery message is acknowledged as soon as the job is claimed, so no broker redelivers a long job, and a worker
with no room holds nothing back from the others.
"""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from django.db import DatabaseError, InterfaceError, connection
from django.db.models import F
from django.utils import timezone

from webapp.jobs import actions, devices, leases
from webapp.jobs.models import LEASE, Job, Worker
from webapp.runtime import child_process

logger = logging.getLogger(__name__)
MAX_LIGHT_JOBS = 4
TICK_SECONDS = 0.25
TICKS_PER_RENEWAL = 6


@dataclass
class Attempt:
    job: Job
    devices: list[str]
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]


class JobRunner:
    def __init__(self, queues: list[str]) -> None:
        name = f"{socket.gethostname()}:{os.getpid()}"
        self.worker = Worker(name=name, queues=queues, devices=devices.discover_devices(), seen=timezone.now())
        self.attempts: list[Attempt] = []
        self.lock = threading.Lock()
        self.stopping = False

    def poll_jobs(self) -> None:
        """Start the oldest queued jobs for which this worker has capacity."""
        with self._acquire_lock():
            self._start_jobs()

    def watch(self, should_continue: Callable[[], bool]) -> None:
        """Notice processes that end, renew leases, and report that this worker is alive."""
        self.poll_jobs()
        tick = 0
        while should_continue():
            time.sleep(TICK_SECONDS)
            tick += 1
            with self._acquire_lock():
                if tick % TICKS_PER_RENEWAL == 0:
                    self._renew_leases()
                for attempt in [attempt for attempt in self.attempts if attempt.process.poll() is not None]:
                    self._reap(attempt)
                    self._start_jobs()

    def stop(self) -> None:
        """Hand running jobs back. Being stopped on purpose does not count against them."""
        self.stopping = True
        with self._acquire_lock():
            child_process.terminate(*(attempt.process for attempt in self.attempts), timeout=1)
            for attempt in self.attempts:
                leases.select_owned_row(attempt.job).filter(stalled__gt=0).update(stalled=F("stalled") - 1)
                leases.interrupt(attempt.job, "The worker was stopped.")
            self.attempts.clear()
            Worker.objects.filter(pk=self.worker.pk).delete()

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        """Celery's thread and the watching thread take turns. A database fault only skips this round."""
        with self.lock:
            try:
                yield
            except (DatabaseError, InterfaceError, OSError) as error:
                logger.warning("The worker will try again: %s", error)
                connection.close()

    def _list_free_devices(self) -> list[str]:
        busy_devices = {device for attempt in self.attempts for device in attempt.devices}
        return [device["id"] for device in self.worker.devices if device["id"] not in busy_devices]

    def _list_free_queues(self) -> list[str]:
        light_job_count = sum(attempt.job.queue == "light" for attempt in self.attempts)
        has_capacity = {"light": light_job_count < MAX_LIGHT_JOBS, "training": bool(self._list_free_devices())}
        return [queue for queue in self.worker.queues if has_capacity[queue]]

    def _start_jobs(self) -> None:
        if self.stopping:
            return
        for job in actions.list_ready_jobs().filter(queue__in=self._list_free_queues())[:200]:
            device_count = max(job.gpus, 1) if job.queue == "training" else 0
            free = [device for device in self.worker.find_suitable_devices(job) if device in self._list_free_devices()]
            fits = job.queue in self._list_free_queues() and self.worker.can_run(job) and len(free) >= device_count
            if fits and leases.claim(job, self.worker.name):
                self.attempts.append(_launch(job, free[:device_count]))
        self._publish_capacity()

    def _publish_capacity(self) -> None:
        self.worker.free_queues, self.worker.seen = self._list_free_queues(), timezone.now()
        self.worker.save()

    def _renew_leases(self) -> None:
        for attempt in self.attempts:
            if not leases.renew(attempt.job):
                child_process.terminate(attempt.process, timeout=2)
        if timezone.now() - self.worker.seen > LEASE / 5:
            self._publish_capacity()

    def _reap(self, attempt: Attempt) -> None:
        """Clean up after a job's process. If it died before it recorded an ending, log its output and retry the job."""
        child_process.terminate(attempt.process)
        exit_code = attempt.process.returncode
        if exit_code:
            attempt.output.seek(max(0, attempt.output.seek(0, os.SEEK_END) - 4000))
            tail = attempt.output.read().decode(errors="replace").replace("\0", "").strip()
            if tail:
                attempt.job.lines.create(text=tail)
        if exit_code == os.EX_TEMPFAIL:
            leases.postpone(attempt.job, "The database was not answering.")
        elif exit_code == -signal.SIGKILL:
            leases.interrupt(attempt.job, "The job's process was killed, perhaps for lack of memory.")
        else:
            leases.interrupt(attempt.job, f"The job's process ended ({exit_code}).")
        attempt.output.close()
        self.attempts.remove(attempt)


def _launch(job: Job, device_ids: list[str]) -> Attempt:
    output = tempfile.TemporaryFile()  # noqa: SIM115  (`_reap` closes it)
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(device for device in device_ids if device != "cpu")}
    arguments = ["-m", "webapp.jobs.process", str(job.pk), str(job.attempt)]
    return Attempt(job, device_ids, child_process.spawn(arguments, environment, stdout=output, stderr=output), output)
