"""From tasks and their answers to training records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from annotate import gold, ledger
from annotate.answers import SubmittedRanking
from annotate.content import as_record, as_response
from annotate.models import Assignment, Project, Task, get_voting_answers, in_batches
from inference.errors import Refused
from training.records import Record, Response
from webapp.datasets import judgments, versions
from webapp.datasets.curation.expressions import Condition
from webapp.datasets.models import DatasetKind, Judgment, Labels, Version

State = Task.State


@dataclass(frozen=True, slots=True)
class Selection:
    """What goes into a version."""

    kind: str = DatasetKind.PREFERENCES
    min_margin: int = 1
    in_review: bool = True  # also tasks that wait for review; the pairs in dispute are left out either way
    unfinished: bool = False  # also tasks that have some of their answers
    winners: bool = False  # for instructions: also the best response of each ranking
    where: str = ""  # an expression over the criteria, which a response must pass to win a pair or be an example
    test_set: bool = False  # the version is scored whole and never trained on

    @staticmethod
    def get_default_kind(project: Project) -> str:
        return DatasetKind.PREFERENCES.value if project.kind == Project.Kind.RANK else DatasetKind.INSTRUCTIONS.value

    def describe(self) -> list[str]:
        lines = ["Finished and unfinished tasks" if self.unfinished else "Finished tasks"]
        if not self.in_review:
            lines.append("No task that waits for review")
        if self.kind == DatasetKind.PREFERENCES or self.winners:
            lines.append(f"Pairs won by a margin of {self.min_margin} or more, or settled by an admin")
        if self.kind == DatasetKind.INSTRUCTIONS:
            lines.append("Rewrites and approved answers" + (", and each ranking's winner" if self.winners else ""))
        if self.where:
            lines.append(f"A response is bad unless {self.where}")
        return lines

    def build_condition(self, project: Project) -> Condition | None:
        if self.where and not project.criteria:
            raise Refused("This project has no criteria to filter by.")
        return Condition(self.where, [criterion["name"] for criterion in project.criteria]) if self.where else None

    def iter_records(self, task: Task, assignments: list[Assignment], condition: Condition | None) -> Iterator[Record]:
        if task.state == State.DROPPED or (task.state == State.REVIEW and not self.in_review):
            return
        if not (task.verdict or task.state in ledger.FINISHED or self.unfinished):
            return
        if not (task.settled_by_id and task.verdict) and not get_voting_answers(assignments):
            return  # Nobody here has judged it: a gold task's known answer comes from a file.
        record = build_ranking_record(task, assignments, self.min_margin)
        if condition:
            record = _apply_condition(record, task.size, condition)
        if self.kind == DatasetKind.INSTRUCTIONS:
            yield from _iter_examples(record, task.size, self.winners)
        elif len(record.responses) > 1:
            yield record

    def describe_empty_result(self, project: Project) -> str:
        if not (project.tally.get("answers") or project.tally.get("ranked")):
            return "Nobody has answered a task of this project yet."
        if self.kind == DatasetKind.INSTRUCTIONS:
            return "No task that you chose has a rewrite, an approved answer or, if asked for, a clear winner."
        return "No task that you chose has a ranking or a rewrite. Include unfinished tasks, or freeze instructions."


def _format_judgment_key(task: Task) -> str:
    return f"project:{task.project_id}:task:{task.pk}"


def withdraw_judgments(task: Task, assignments: list[Assignment]) -> None:
    origins = [f"{_format_judgment_key(task)}:by:{assignment.annotator_id}" for assignment in assignments]
    Judgment.objects.filter(origin__in=origins).delete()


def publish_judgment(task: Task, assignment: Assignment, answer: SubmittedRanking) -> None:
    """For the leaderboard. Models that wrote the same text tie."""
    key = _format_judgment_key(task)
    origin = f"{key}:by:{assignment.annotator_id}"
    if len(answer.ranks) > 1:
        responses = [
            as_response(response, rank=rank, model=model)
            for response, rank in zip(task.content["responses"], answer.ranks, strict=True)
            for model in response["models"] or [""]
        ]
        judgments.save(origin, key, assignment.annotator_id, as_record(task.content, responses))
    elif assignment.earlier:
        Judgment.objects.filter(origin=origin).delete()


def freeze(
    project: Project,
    name: str,
    selection: Selection,
    user: Any = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Version:
    condition = selection.build_condition(project)
    versions.check_labels(name, Labels.PEOPLE)

    def iter_selected_records() -> Iterator[Record]:
        done, has_records = 0, False
        for task, assignments in iter_answered_tasks(project):
            for record in selection.iter_records(task, assignments, condition):
                has_records = True
                yield record
            done += len(assignments)
            progress(done, project.tally.get("answers", 0))
        if not has_records:
            raise Refused(selection.describe_empty_result(project))

    rule = f"{'up to ' * project.adaptive}{project.overlap} per task"
    sources = [f"Annotation project “{project}” (annotators: {rule})"]
    for source in project.sources.filter(added__gt=0).order_by("pk"):
        sampled = ", ".join("{count} × {model} at temperature {temperature:g}".format(**s) for s in source.samplers)
        sources.append(f"From {source}: {source.added:,} added" + (f", each sampled {sampled}" if sampled else ""))
    filters = selection.describe()
    version = versions.freeze(
        name,
        iter_selected_records(),
        sources=sources,
        filters=filters,
        labels=Labels.PEOPLE,
        user=user,
        test_set=selection.test_set,
    )
    project.versions.add(version)
    return version


def summarize_version(version: Version) -> dict[str, Any]:
    """For the result of a job that froze it."""
    facts = {"records": version.records, "pairs": version.pairs}
    return {"version": str(version), "url": version.get_absolute_url(), **facts}


def is_answered() -> Q:
    """The filter for tasks that have an answer or a verdict."""
    answers = Assignment.objects.filter(task=OuterRef("pk"), answer__isnull=False)
    return Q(verdict__isnull=False) | Q(Exists(answers))


def get_unranked_tasks(project: Project) -> QuerySet[Task]:
    return project.tasks.filter(~is_answered(), state__in=[State.SAMPLING, State.IN_PROGRESS, *ledger.AVAILABLE])


def iter_answered_tasks(project: Project) -> Iterator[tuple[Task, list[Assignment]]]:
    """Tasks that have an answer or a verdict, in the order in which they were added. Reads a page at a time."""
    answered = Assignment.objects.filter(answer__isnull=False).defer("draft")
    for page in in_batches(project.tasks.filter(is_answered())):
        by_task: dict[int, list[Assignment]] = {task.pk: [] for task in page}
        for assignment in answered.filter(task__in=list(by_task)).order_by("pk"):
            by_task[assignment.task_id].append(assignment)
        yield from ((task, by_task[task.pk]) for task in page)


def build_ranking_record(task: Task, assignments: list[Assignment], min_margin: int = 1) -> Record:
    """The task's responses and then its rewrites, which rank above them all. `meta` holds every raw answer."""
    size, result = task.size, gold.compute_result(task, assignments, min_margin)
    answers = gold.get_human_answers(task, assignments)
    by_verdict = [answer.written for answer in answers] if gold.has_human_verdict(task) else []
    written = [answer.written for answer in answers + gold.list_unreviewed_answers(task, assignments) if answer.written]
    rewrites = [rewrite for index, rewrite in enumerate(written) if rewrite not in written[:index]]
    # A rewrite has the votes of those who wrote it, since nobody else has seen it.
    winning = [
        size + index
        for index, rewrite in enumerate(rewrites)
        if rewrite in by_verdict or written.count(rewrite) >= min_margin
    ]
    responses = [
        as_response(candidate, rank=rank + bool(rewrites), bad=bad)
        for candidate, rank, bad in zip(task.content["responses"], result.ranks, result.bad, strict=True)
    ]
    meta: dict[str, Any] = {"task": task.pk, "rankings": list(_iter_raw_answers(task, assignments, rewrites))}
    if task.exchange_id:
        meta["exchange"] = task.exchange_id
    if any("temperatures" in candidate for candidate in task.content["responses"]):
        meta["temperatures"] = [candidate.get("temperatures", []) for candidate in task.content["responses"]]
    if ratings := gold.aggregate_ratings(task, assignments):
        meta["criteria"] = {name: values + [None] * len(rewrites) for name, values in ratings.items()}
    preferred = [*result.pairs, *((winner, loser) for winner in winning for loser in range(size))]
    return replace(as_record(task.content, [*responses, *rewrites], meta), preferred=preferred)


def _apply_condition(record: Record, size: int, condition: Condition) -> Record:
    """A response that fails is bad and wins no pair, as if it were flagged. Rewrites have no ratings, and pass."""
    ratings = record.meta.get("criteria", {})
    failed = {i for i in range(size) if not condition.evaluate({name: values[i] for name, values in ratings.items()})}
    responses = [
        replace(response, bad=True) if i in failed else response for i, response in enumerate(record.responses)
    ]
    return replace(record, responses=responses, preferred=[pair for pair in record.pairs() if pair[0] not in failed])


def _iter_raw_answers(task: Task, assignments: list[Assignment], rewrites: list[Response]) -> Iterator[dict[str, Any]]:
    """People appear by number. A version cannot change, so a name in it could not be erased."""

    def serialize_answer(annotator_id: int, role: str, data: dict[str, Any], **more: Any) -> dict[str, Any]:
        answer = SubmittedRanking.load(data)
        ranks: list[int | None] = [*answer.ranks] or [0 if answer.written else None] * task.size
        if answer.written in rewrites:
            ranks = [(rank or 0) + 1 for rank in ranks]
        ranks += [0 if rewrite == answer.written else None for rewrite in rewrites]
        return {**data, "annotator": f"person-{annotator_id}", "role": role, "ranks": ranks, **more}

    for a in assignments:
        if a.answer and a.finished:
            role = "late" if a.status == Assignment.Status.LATE else "annotator"
            more = {"shown": a.order, "at": a.finished.isoformat(), "seconds": round(a.seconds, 1)}
            yield serialize_answer(
                a.annotator_id, role, a.answer, **more, **({"amended": a.earlier} if a.earlier else {})
            )
    if task.verdict and task.settled_by_id and task.settled_at:
        role = "gold" if State.GOLD in (task.state, task.dropped_from) else "review"
        yield serialize_answer(task.settled_by_id, role, task.verdict, at=task.settled_at.isoformat())


def _iter_examples(record: Record, size: int, winners: bool) -> Iterator[Record]:
    """Each rewrite. Without one, an approved answer, or if asked for the clear winners."""
    chosen = list(range(size, len(record.responses)))
    if not chosen and (size == 1 or winners):
        chosen = [index for index, good in record.labels() if good]
    meta = {key: value for key, value in record.meta.items() if key not in ("rankings", "temperatures", "criteria")}
    for index in chosen:
        ratings = {name: [values[index]] for name, values in record.meta.get("criteria", {}).items()}
        example_meta = meta | ({"criteria": ratings} if ratings else {})
        yield replace(record, responses=[replace(record.responses[index], rank=0)], preferred=None, meta=example_meta)
