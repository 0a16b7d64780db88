"""A project's tasks as the source of the labelling job. A judge's answer never counts as an annotator's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from django.db.models import QuerySet

from annotate import criteria, gold, ledger, results
from annotate.answers import FIRST, SECOND, TIE, SubmittedRanking
from annotate.content import as_record, as_response
from annotate.models import JudgeAnswer, Project, Task, in_batches
from evaluation.statistics import compute_wilson_interval
from inference.errors import NotFound
from training.records import Record
from webapp.datasets.models import Version
from webapp.jobs.run import Run
from webapp.tuning.labelling.labellers import Question
from webapp.tuning.labelling.options import LabelJob
from webapp.tuning.labelling.sources import Source

State = Task.State

MAX_COMPARED = 100  # tasks that people have ranked
BATCH_SIZE = 8  # tasks between two saves
RANKING = ""  # its name among those of the criteria


class ProjectSource(Source):
    """The tasks that people have ranked, to measure the judge; and, for a dataset, those that nobody has answered."""

    def __init__(self, run: Run, options: LabelJob) -> None:
        project = Project.objects.filter(pk=options.project or 0).first()
        if project is None:
            raise NotFound("The project was deleted.")
        self._run, self._project, self._judge_name = run, project, options.judge
        self.guidelines = project.guidelines
        self.questions = [_build_question(criterion) for criterion in project.criteria]
        compared_ids = get_comparable_tasks(project).order_by("pk").values_list("pk", flat=True)[:MAX_COMPARED]
        self._compared = project.tasks.filter(pk__in=list(compared_ids))
        self._unranked = get_rankable_tasks(project) if options.name else project.tasks.none()
        self._saved = JudgeAnswer.objects.filter(job=run.job)
        # 0.2.0 saved ranks alone, which do not say which pairs were decided.
        self._saved.filter(answer__has_key="ranks").exclude(answer__has_key="preferred").delete()
        self.done, self.total = self._saved.count(), self._compared.count() + self._unranked.count()

    def iter_pending_batches(self) -> Iterator[list[Record]]:
        for tasks in self._compared, self._unranked:
            for batch in in_batches(tasks.exclude(pk__in=self._saved.values("task")), BATCH_SIZE):
                yield [_build_record(task) for task in batch]

    def save_batch(self, batch: list[Record], labelled: Sequence[Record | None]) -> None:
        rows = [
            JudgeAnswer(job=self._run.job, task_id=record.meta["task"], answer=result and _serialize_answer(result))
            for record, result in zip(batch, labelled, strict=True)
        ]
        with self._run.open_fenced_transaction():
            JudgeAnswer.objects.bulk_create(rows)
        self.done += len(batch)

    def iter_labelled(self) -> Iterator[Record | None]:
        """A task that somebody has answered meanwhile is left to them."""
        for row in self._iter_saved(self._unranked):
            yield _build_record(row.task, row.answer) if row.answer else None

    def describe(self) -> list[str]:
        share = self._agreement["agreement"]
        measured = (
            f"agrees with the annotators on {share['value']:.0%} of pairs" if share else "was not compared with people"
        )
        return [f"Unanswered tasks of the project “{self._project}”", f"The judge {self._judge_name} {measured}"]

    def summarize(self, version: Version | None) -> dict[str, Any]:
        return {"judge": self._judge_name, **self._agreement, **(results.summarize_version(version) if version else {})}

    def _iter_saved(self, tasks: QuerySet[Task]) -> Iterator[JudgeAnswer]:
        for batch in in_batches(self._saved.filter(task__in=tasks).select_related("task")):
            yield from batch

    @cached_property
    def _agreement(self) -> dict[str, Any]:
        """As for an annotator: the share of the judge's choices that match a person's, with each task as one trial."""
        shares: dict[str, list[float]] = defaultdict(list)
        for row in self._iter_saved(self._compared):
            human_answers = gold.get_human_answers(row.task, list(row.task.assignments.all()))
            for name, matches in _compare_answers(row.answer, human_answers).items() if row.answer else ():
                if matches:
                    shares[name].append(fmean(matches))
        estimates = {
            name: asdict(compute_wilson_interval(fmean(values), len(values))) for name, values in shares.items()
        }
        labels = {criterion["name"]: criterion["label"] for criterion in self._project.criteria}
        return {
            "compared": len(shares[RANKING]),
            "agreement": estimates.get(RANKING),
            "criteria": {label: estimates[name] for name, label in labels.items() if name in estimates},
        }


def get_comparable_tasks(project: Project) -> QuerySet[Task]:
    return project.tasks.filter(results.is_answered(), state__in=[*ledger.FINISHED, State.GOLD])


def get_rankable_tasks(project: Project) -> QuerySet[Task]:
    return results.get_unranked_tasks(project).exclude(state=State.SAMPLING)


def _build_question(criterion: criteria.Criterion) -> Question:
    options = {str(option): option for option in criterion["options"]}
    scale = f", from 1 for the lowest to {len(options)} for the highest" if criteria.is_scale(criterion) else ""
    return Question(criterion["name"], f"rate it on the criterion “{criterion['label']}”{scale}.", options)


def _serialize_answer(record: Record) -> dict[str, Any]:
    ranks = [response.rank for response in record.responses]
    return {"ranks": ranks, "preferred": list(record.pairs()), "criteria": record.meta.get("criteria", {})}


def _build_record(task: Task, answer: dict[str, Any] | None = None) -> Record:
    """Return the task as a record, ranked by the judge's `answer` if there is one."""
    candidates = task.content["responses"]
    if answer is None:
        return as_record(task.content, [as_response(candidate) for candidate in candidates], {"task": task.pk})
    responses = [as_response(candidate, rank=rank) for candidate, rank in zip(candidates, answer["ranks"], strict=True)]
    meta = {"task": task.pk} | ({"criteria": answer["criteria"]} if answer["criteria"] else {})
    preferred = [(winner, loser) for winner, loser in answer["preferred"]]
    return replace(as_record(task.content, responses, meta), preferred=preferred)


def _compare_answers(judge_answer: dict[str, Any], human_answers: list[SubmittedRanking]) -> dict[str, list[bool]]:
    """Return for the ranking and each criterion whether each choice matches. An undecided pair is a tie."""
    verdicts = {tuple(pair): FIRST for pair in judge_answer["preferred"]}  # JSON gives each pair as a list.
    verdicts |= {(loser, winner): SECOND for winner, loser in judge_answer["preferred"]}
    size = len(judge_answer["ranks"])
    human_verdicts = [item for answer in human_answers for item in answer.iter_pair_verdicts(size)] if size > 1 else []
    matches = {RANKING: [verdicts.get(pair, TIE) == verdict for pair, verdict in human_verdicts]}
    for name, responses in criteria.group_by_response([answer.criteria for answer in human_answers]).items():
        rated = zip(judge_answer["criteria"].get(name, ()), responses, strict=False)
        matches[name] = [rating == other for rating, ratings in rated for other in ratings]
    return matches
