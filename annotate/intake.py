"""Turning records into tasks."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

import orjson
from django.db import connection
from django.db.models import F

from annotate import gold, ledger
from annotate.content import (
    ESCAPED_NUL,
    MAX_RESPONSES,
    build_content,
    compute_digest,
    make_candidate,
    merge_candidates,
)
from annotate.models import Project, Source, Task
from inference.errors import Refused
from inference.messages import prepend_system_prompt
from training.records import Record
from webapp.datasets import texts

State = Task.State

MAX_TASK_BYTES = 1_000_000
BATCH_BYTES = 4_000_000  # what one transaction writes, so that annotators wait only a moment
MAX_SKIPS_LISTED = 100

# What to do with the responses that a record holds. AUTO extends a lone one if models are picked, and else keeps.
AUTO, KEEP, EXTEND, REPLACE, GOLD = "auto", "keep", "extend", "replace", "gold"

Row = tuple[int, Record | str]  # its number, and its record or why it has none


@dataclass(slots=True)
class Report:
    tasks: int = 0
    duplicates: int = 0
    made_gold: int = 0  # tasks that the project had, and that now have a known answer
    skipped: int = 0
    reasons: list[dict[str, Any]] = field(default_factory=list)  # for the first rows that were skipped

    def skip(self, row: int, reason: str) -> None:
        self.skipped += 1
        if len(self.reasons) < MAX_SKIPS_LISTED:
            self.reasons.append({"row": row, "reason": reason})


def add_rows(
    source: Source,
    rows: Iterable[Row],
    responses: str = AUTO,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Read all rows, then write their tasks in batches. So input that is refused adds nothing.

    A task that the project has is not added again, and running this twice finishes what a crash broke off.
    """
    report = Report()
    with tempfile.TemporaryFile(buffering=2**20) as spool:
        total = _prepare(source, rows, responses, spool, report)
        if not total:
            first = " Row {row}: {reason}".format(**report.reasons[0]) if report.reasons else ""
            raise Refused(f"{source.label} holds nothing that makes a task.{first}")
        spool.seek(0)
        done = 0
        while lines := spool.readlines(BATCH_BYTES):
            report.made_gold += _insert(source, lines)
            progress(done := done + len(lines), total)
    source.refresh_from_db()
    report.tasks, report.duplicates = source.added, total - source.added - report.made_gold
    return report


def _prepare(source: Source, rows: Iterable[Row], responses: str, spool: IO[bytes], report: Report) -> int:
    samples, total = sum(sampler["count"] for sampler in source.samplers), 0
    settings = orjson.dumps([source.samplers, source.max_tokens], option=orjson.OPT_SORT_KEYS)
    for number, record in rows:
        try:
            if isinstance(record, str):
                raise Refused(record)
            lines = list(_serialize_tasks(record, responses, samples, settings, source.project.system_prompt))
        except Refused as reason:
            report.skip(number, str(reason))
        else:
            spool.writelines(lines)
            total += len(lines)
    return total


def _serialize_tasks(
    record: Record, responses: str, samples: int, settings: bytes, system_prompt: str
) -> Iterator[bytes]:
    """The columns of each task that the record makes, between tabs, which JSON never holds as they are."""
    if not record.context or record.context[-1]["role"] == "system":
        raise Refused("It has no prompt.")
    if "exchange" in record.meta:
        raise Refused("It comes from a shared chat, which only the chat queues can keep withdrawable.")
    candidates = [] if responses == REPLACE else merge_candidates(map(make_candidate, record.responses))
    extends = responses == EXTEND or (responses == AUTO and len(candidates) == 1 and samples > 0)
    sampled = responses != GOLD and (not candidates or extends)
    if sampled and not samples:
        raise Refused("It needs responses, and no model was picked to write them.")
    if sampled and len(candidates) + samples < 2:
        raise Refused("It has no response, and a ranking needs at least two sampled ones.")
    if sampled and len(candidates) + samples > MAX_RESPONSES:
        raise Refused(f"Its {len(candidates)} responses and {samples} samples make more than {MAX_RESPONSES}.")
    if not sampled and len(candidates) < min(len(record.responses), 2):
        raise Refused("Its responses are all the same, or empty.")
    if not candidates:  # Responses that a record brings were not written under the project's system prompt.
        record = replace(record, context=prepend_system_prompt(record.context, system_prompt))
    columns = {name: value for name, value in texts.get_columns(record).items() if name != "annotations"}
    extras = {"columns": columns, "split_point": record.split_point}
    extras = {key: value for key, value in extras.items() if value not in (None, {})}
    # More responses than fit on a screen make several tasks of nearly equal size.
    parts = math.ceil(len(candidates) / MAX_RESPONSES) or 1
    for part in range(parts):
        group = candidates[part::parts]
        task_content = build_content(record, group)
        identity = orjson.dumps(task_content)
        content = orjson.dumps({**task_content, **extras}) if extras else identity
        if len(content) > MAX_TASK_BYTES:
            raise Refused(f"It has {len(content):,} bytes, and a task has at most {MAX_TASK_BYTES:,}.")
        if b"\\u0000" in content and ESCAPED_NUL.search(content):
            raise Refused("It holds a NUL character.")
        state = State.GOLD if responses == GOLD else State.SAMPLING if sampled else State.OPEN
        verdict = orjson.dumps(gold.build_known_answer(record, group).dump()) if responses == GOLD else b""
        yield b"%d\t%s\t%s\t%s\n" % (
            compute_digest(identity + settings if sampled else identity),
            state.encode(),
            verdict,
            content,
        )


def _insert(source: Source, lines: list[bytes]) -> int:
    """Plain SQL, since building model instances would take longer than all the rest of an import.

    Returns how many of the tasks that the project had became gold.
    """
    statement = (
        f"INSERT INTO {Task._meta.db_table} (project_id, source_id, state, ticket, digest, verdict, content, note) "
        "VALUES (%s, %s, %s, %s, %s, %s, %s, '') ON CONFLICT DO NOTHING"
    )
    columns = [line.decode().split("\t", 3) for line in lines]
    added: Counter[str] = Counter()
    with ledger.lock_project(source.project_id) as project, connection.cursor() as cursor:
        for state in {row[1] for row in columns}:
            values = [
                (
                    project.pk,
                    source.pk,
                    state,
                    ledger.allocate_ticket(project, state),
                    int(key),
                    verdict or None,
                    content,
                )
                for key, row_state, verdict, content in columns
                if row_state == state
            ]
            cursor.executemany(statement, values)
            added[f"state {state}"] = cursor.rowcount
        ledger.add_totals(project, added)
        Source.objects.filter(pk=source.pk).update(added=F("added") + added.total())
        return _make_gold(project, {int(key): verdict for key, _, verdict, _ in columns if verdict})


def _make_gold(project: Project, verdicts: dict[int, str]) -> int:
    """Give the tasks with these digests their known answers. What an admin decided about a task stands."""
    changed = 0
    for start in range(0, len(digests := list(verdicts)), 500):
        tasks = project.tasks.filter(digest__in=digests[start : start + 500], settled_by=None)
        for task in tasks.exclude(state__in=[State.DROPPED, State.SAMPLING]):
            if task.verdict != (verdict := orjson.loads(verdicts[task.digest])):
                with ledger.update_task(project, task, "verdict"):
                    task.verdict = verdict
                    ledger.move_task(project, task, State.GOLD)
                changed += 1
    return changed
