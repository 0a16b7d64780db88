"""What a job's function is given."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import F

from webapp.jobs import leases
from webapp.jobs.models import Job, Line, Metric, Options


class LeaseLostError(BaseException):
    """This attempt no longer owns the job. Not an `Exception`, so that no handler swallows it."""


class Run:
    """One attempt at a job. All that it writes is refused once the job is cancelled or another attempt has it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.state: dict[str, Any] = job.state  # what earlier attempts saved
        self._saved_keys: set[str] = set()
        self._reported_at = -math.inf
        self._note = ""
        self._rate_origin: tuple[float, float, float] | None = None  # time, done, total

    @property
    def storage_prefix(self) -> str:
        """The storage prefix for working files such as checkpoints. They are deleted some time after the job ends."""
        return f"jobs/{self.job.pk}"

    def get_options(self, schema: type[Options]) -> Options:
        return self.job.get_options(schema)

    def _update(self, **fields: Any) -> None:
        if not leases.select_owned_row(self.job).filter(cancel_requested=False).update(**fields):
            raise LeaseLostError

    @contextmanager
    def open_fenced_transaction(self) -> Iterator[None]:
        """A transaction that commits only if this attempt owns the job. Keep it short."""
        with transaction.atomic():
            self._update(attempt=F("attempt"))
            yield

    def save(self, **state: Any) -> None:
        """Add to the state that a later attempt starts from. In a fenced transaction, it commits with the work
        it records.

        Changing a value that this attempt saved before counts as progress, like a new high in `report_progress`.
        """
        made_progress = any(name in self._saved_keys and self.state[name] != value for name, value in state.items())
        self._update(state=self.state | state, **(leases.PROGRESS_FIELDS if made_progress else {}))
        self._saved_keys.update(state)
        self.state |= state

    def report_progress(self, done: float, total: float, note: str = "") -> None:
        """Record that `done` of `total` units are complete. Cheap to call often: it writes about twice a second."""
        now = time.monotonic()
        if self._rate_origin is None or self._rate_origin[2] != total or done < self._rate_origin[1]:
            self._rate_origin = now, done, total
        if now - self._reported_at < 0.5 and done < total and note[:6] == self._note[:6]:
            return
        self._reported_at, self._note = now, note
        since, done_at_origin, _ = self._rate_origin
        seconds_left = (
            (now - since) / (done - done_at_origin) * (total - done) if done_at_origin < done <= total else None
        )
        fields = {"done": done, "total": total, "note": note[:200], "seconds_left": seconds_left}
        if total and self.job.furthest < done / total < 1:
            self.job.furthest = done / total
            fields |= {"furthest": self.job.furthest, **leases.PROGRESS_FIELDS}
        self._update(**fields)

    def log(self, text: str) -> None:
        with self.open_fenced_transaction():
            Line.objects.create(job=self.job, text=text.replace("\0", ""))

    def record_metrics(self, step: int, **values: float) -> None:
        """Store the finite `values` of `step` for charts, merged into any that the step already has."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with self.open_fenced_transaction():
            row, created = Metric.objects.get_or_create(job=self.job, step=step, defaults={"values": finite})
            if not created:
                row.values |= finite
                row.save(update_fields=["values"])
