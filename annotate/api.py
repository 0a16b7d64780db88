"""Projects, their tasks and their results under /api/projects."""

from datetime import datetime
from typing import Annotated, Any

from django.db.models import QuerySet
from ninja import Schema
from pydantic import Field

from annotate import actions, criteria, intake, metrics, results, rounds, work
from annotate.content import anonymize_content
from annotate.models import MAX_GUIDELINES, MAX_NAME, MAX_OVERLAP, Project, Task
from annotate.options import FreezeOptions, JudgeOptions, TasksOptions
from inference.errors import NotFound, Refused
from training.records import to_json
from webapp.accounts.access import Request, Role, requires
from webapp.accounts.models import User
from webapp.api.routing import Body, JobOut, Router
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.jobs.models import Job

router = Router()


class ProjectChanges(Body):
    """A field that is left out keeps its value, or in a new project its default."""

    name: str = Field("", max_length=MAX_NAME)
    guidelines: str = Field("", max_length=MAX_GUIDELINES)
    criteria: list[str] = Field([], examples=[["Correct: yes, no", "Tone: 1-5"]])
    system_prompt: str = Field("", max_length=MAX_GUIDELINES)
    thinking: bool | None = None
    members: list[str] = Field([], description="User names. None lets every annotator in.")
    overlap: int = Field(1, ge=1, le=MAX_OVERLAP)
    adaptive: bool = False
    gold_percent: int = Field(10, ge=0, le=100)
    lease_minutes: int = Field(20, ge=1, le=24 * 60)
    paused: bool = False
    archived: bool = False


class ProjectOut(Schema):
    id: int
    name: str
    kind: Project.Kind
    guidelines: str
    criteria: list[dict[str, Any]]
    system_prompt: str
    thinking: bool | None
    everyone: bool
    members: list[str]
    overlap: int
    adaptive: bool
    gold_percent: int
    lease_minutes: int
    paused: bool
    archived: bool
    created: datetime
    progress: dict[str, Any]

    @staticmethod
    def resolve_members(project: Project) -> list[str]:
        return [member.username for member in project.members.all()]

    @staticmethod
    def resolve_progress(project: Project) -> dict[str, Any]:
        return metrics.summarize_project(project)


class NewTasks(TasksOptions):
    """Give either `prompts` or `dataset`."""

    prompts: list[Annotated[str, Field(min_length=1)]] = []
    dataset: str = ""


class TaskOut(Schema):
    id: int
    state: Task.State
    note: str
    context: list[dict[str, Any]] = Field(alias="content.context")
    responses: list[dict[str, Any]] = Field(alias="content.responses")
    tools: list[dict[str, Any]] = Field([], alias="content.tools")


class AnswerIn(Body):
    ranks: list[int] = Field([], description="One for each response. 0 is best, and equal ranks tie.")
    all_bad: bool = False
    flagged: list[int] = []
    rewrite: str = ""
    rewrite_calls: list[dict[str, Any]] = []
    criteria: dict[str, list[str | int | None]] = {}
    comment: str = ""


class AssignmentOut(Schema):
    """A leased task. It names no model, and its responses are in this person's own order."""

    id: int
    context: list[dict[str, Any]]
    responses: list[dict[str, Any]]
    tools: list[dict[str, Any]]


class LeasesOut(Schema):
    assignments: list[AssignmentOut]
    late: bool = Field(description="The answer just given is kept, but has no vote.")


class ModelChoice(Body):
    model: str


def _get_project(number: int) -> Project:
    if project := Project.objects.filter(pk=number).first():
        return project
    raise NotFound(f"There is no project {number}.")


def _apply_changes(project: Project, changes: ProjectChanges, user: User) -> Project:
    values, members = changes.model_dump(exclude_unset=True), None
    if "criteria" in values:
        values["criteria"] = criteria.parse_criteria(values["criteria"])
    if (names := values.pop("members", None)) is not None:
        members = list(User.objects.filter_by_role(Role.ANNOTATOR).filter(username__in=names))
        if unknown := set(names) - {member.username for member in members}:
            raise Refused(f"There is no annotator named {min(unknown)}.")
        project.everyone = not members
    for name, value in values.items():
        setattr(project, name, value)
    return actions.save_project(project, members, user)


def _serialize_leases(leased: work.LeasedTasks) -> dict[str, Any]:
    cards = [anonymize_content(lease.task.content, lease.order) | {"id": lease.pk} for lease in leased.leases]
    return {"assignments": cards, "late": leased.late}


@router.get("", response=list[ProjectOut])
def list_projects(request: Request) -> QuerySet[Project]:
    return Project.objects.prefetch_related("members").order_by("-pk")


@router.post("", response={201: ProjectOut})
def create_project(request: Request, body: ProjectChanges) -> Project:
    return _apply_changes(Project(), body, request.user)


@router.post("/next-round", response={201: ProjectOut})
def start_next_round(request: Request, body: ModelChoice) -> Project:
    """A project like the one that the model learned from, with the model's own responses to unranked prompts."""
    return rounds.start_next_round(catalog.find_model(body.model), request.user)


@router.get("/{int:project}", response=ProjectOut)
def get_project(request: Request, project: int) -> Project:
    return _get_project(project)


@router.patch("/{int:project}", response=ProjectOut)
def change_project(request: Request, project: int, body: ProjectChanges) -> Project:
    return _apply_changes(_get_project(project), body, request.user)


@router.delete("/{int:project}", response={204: None})
def delete_project(request: Request, project: int) -> None:
    """Only one that holds no answer. Archive the others."""
    actions.delete_project(_get_project(project))


@router.post("/{int:project}/tasks", response={201: JobOut})
def add_tasks(request: Request, project: int, body: NewTasks) -> Job:
    if bool(body.prompts) == bool(body.dataset):
        raise Refused("Give either prompts or a dataset.")
    arguments = body.to_arguments()
    origin: dict[str, Any]
    if body.dataset:
        version = versions.find(body.dataset)
        label, origin = f"dataset {version}", {"version": version.pk}
    else:
        label, origin, arguments["responses"] = "prompts from the API", {"prompts": body.prompts}, intake.KEEP
    return actions.add_tasks(_get_project(project), label, origin, **arguments, user=request.user)


@router.get("/{int:project}/tasks", response=list[TaskOut])
def list_tasks(request: Request, project: int, state: Task.State | None = None) -> QuerySet[Task]:
    tasks = _get_project(project).tasks.order_by("pk")
    return tasks.filter(state=state) if state else tasks


@router.put("/{int:project}/tasks/{int:task}/ranking", response=TaskOut)
def settle_task(request: Request, project: int, task: int, body: AnswerIn, gold: bool = False) -> Task:
    """The admin's own answer, over the responses as the task lists them. It takes the place of any votes."""
    return actions.resolve_task(project, task, request.user, "gold" if gold else "settled", body.model_dump())


@router.post("/{int:project}/tasks/{int:task}/drop", response=TaskOut)
def drop_task(request: Request, project: int, task: int) -> Task:
    return actions.resolve_task(project, task, request.user, Task.State.DROPPED)


@router.post("/{int:project}/tasks/{int:task}/reopen", response=TaskOut)
def reopen_task(request: Request, project: int, task: int) -> Task:
    return actions.resolve_task(project, task, request.user, Task.State.OPEN)


@router.post("/{int:project}/assignments", response=LeasesOut)
@requires(Role.ANNOTATOR)
def lease_tasks(request: Request, project: int) -> dict[str, Any]:
    """The caller's current task and the next one. Asking again takes no more."""
    return _serialize_leases(work.lease_tasks(project, request.user))


@router.put("/{int:project}/assignments/{int:assignment}/answer", response=LeasesOut)
@requires(Role.ANNOTATOR)
def answer_task(request: Request, project: int, assignment: int, body: AnswerIn) -> dict[str, Any]:
    """Over the responses as the assignment lists them. Sending another answer amends this one."""
    return _serialize_leases(work.submit_answer(project, request.user, assignment, body.model_dump()))


@router.post("/{int:project}/assignments/{int:assignment}/skip", response=LeasesOut)
@requires(Role.ANNOTATOR)
def skip_task(request: Request, project: int, assignment: int) -> dict[str, Any]:
    return _serialize_leases(work.skip_task(project, request.user, assignment))


class ResultOut(Schema):
    id: int
    state: Task.State
    record: dict[str, Any]

    @staticmethod
    def resolve_record(task: Task) -> dict[str, Any]:
        return to_json(
            results.build_ranking_record(task, sorted(task.assignments.all(), key=lambda assignment: assignment.pk))
        )


@router.get("/{int:project}/results", response=list[ResultOut])
def list_results(request: Request, project: int) -> QuerySet[Task]:
    """Each answered task as a record, with its consensus, and every answer under `meta.rankings`."""
    return _get_project(project).tasks.filter(results.is_answered()).prefetch_related("assignments").order_by("pk")


@router.post("/{int:project}/freeze", response={201: JobOut})
def freeze_project(request: Request, project: int, body: FreezeOptions) -> Job:
    selected_project = _get_project(project)
    return actions.submit_freeze_job(selected_project, body.name, body.to_selection(selected_project), request.user)


@router.post("/{int:project}/judge", response={201: JobOut})
def judge_project(request: Request, project: int, body: JudgeOptions) -> Job:
    return actions.submit_judge_job(_get_project(project), body.model, body.dataset, request.user)
