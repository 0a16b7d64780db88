"""Which model's responses a project's annotators prefer, and each model's ratings on the criteria."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from annotate import criteria, gold
from annotate.answers import SubmittedRanking
from annotate.models import Assignment, Project, Task
from evaluation.statistics import Estimate, estimate
from evaluation.verdict import Verdict, compute_vote_verdict

MAX_ANSWERS = 1000  # Only the latest are read, so that the page does not slow down as the project grows.


@dataclass
class ModelResult:
    name: str
    # For each opponent and each task with responses of both: the share of comparisons won, a tie being half.
    wins: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    task_wins: list[float] = field(default_factory=list)  # the same for each task, over all opponents
    ratings: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))  # by criterion name

    @property
    def win_rate(self) -> Estimate | None:
        return estimate(self.task_wins) if self.task_wins else None

    def list_rating_shares(self, criterion: criteria.Criterion) -> list[tuple[Any, float]]:
        """Return (option, share of this model's ratings) for the options that were picked."""
        counts = self.ratings[criterion["name"]]
        return [(option, counts[option] / counts.total()) for option in criterion["options"] if counts[option]]


@dataclass(frozen=True)
class ProjectResults:
    models: list[ModelResult]  # the highest win rate first
    is_partial: bool  # the project has more than MAX_ANSWERS answers

    @property
    def verdict(self) -> Verdict | None:
        """The leading model against the runner-up, with each task as one vote. None if no two models met."""
        for opponent in self.models[1:]:
            if shares := self.models[0].wins.get(opponent.name):
                wins, losses = sum(share > 0.5 for share in shares), sum(share < 0.5 for share in shares)
                return compute_vote_verdict(wins, len(shares) - wins - losses, losses, opponent.name, unit="task")
        return None


def compute_results(project: Project) -> ProjectResults:
    results: dict[str, ModelResult] = {}
    for task, answers in _iter_latest_tasks(project):
        indices: dict[str, list[int]] = defaultdict(list)
        for index, response in enumerate(task.content["responses"]):
            for name in response["models"]:
                indices[name].append(index)
        for name in indices:
            _add_task(results.setdefault(name, ModelResult(name)), indices, answers)
    ordered = sorted(results.values(), key=lambda result: (-fmean(result.task_wins or [-1]), result.name))
    return ProjectResults(ordered, project.tally.get("answers", 0) > MAX_ANSWERS)


def _iter_latest_tasks(project: Project) -> Iterator[tuple[Task, list[SubmittedRanking]]]:
    answered = project.assignments.filter(status=Assignment.Status.ANSWERED)
    settled = project.tasks.filter(state=Task.State.SETTLED)
    task_ids = {
        *answered.order_by("-pk").values_list("task", flat=True)[:MAX_ANSWERS],
        *settled.order_by("-ticket").values_list("pk", flat=True)[:MAX_ANSWERS],
    }
    assignments: dict[int, list[Assignment]] = defaultdict(list)
    for assignment in Assignment.objects.filter(task__in=task_ids).only("task", "status", "answer"):
        assignments[assignment.task_id].append(assignment)
    for task in Task.objects.filter(pk__in=task_ids).exclude(state__in=[Task.State.DROPPED, Task.State.GOLD]):
        yield task, gold.get_human_answers(task, assignments[task.pk])


def _add_task(result: ModelResult, indices: dict[str, list[int]], answers: list[SubmittedRanking]) -> None:
    """Add one task to `result`. `indices` gives the responses that each model wrote."""
    rankings = [answer.ranks for answer in answers if answer.ranks]
    shares = []
    for opponent, opponent_indices in indices.items():
        if opponent != result.name and rankings:
            pairs = [(ranks[i], ranks[j]) for ranks in rankings for i in indices[result.name] for j in opponent_indices]
            shares.append(fmean(0.5 if rank == other else rank < other for rank, other in pairs))
            result.wins[opponent].append(shares[-1])
    if shares:
        result.task_wins.append(fmean(shares))
    for criterion_name, responses in criteria.group_by_response([answer.criteria for answer in answers]).items():
        for index in indices[result.name]:
            result.ratings[criterion_name].update(responses[index])
