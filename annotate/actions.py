"""What an admin does with a project. What annotators do is in `work`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone
from django.utils.text import slugify

from annotate import intake, leases, ledger, results, sampling, work
from annotate.answers import clean_text, parse_answer
from annotate.content import as_record
from annotate.models import MAX_GUIDELINES, MAX_NAME, Assignment, Project, Source, Task, get_voting_answers
from inference.errors import NotFound, Refused
from webapp.accounts.models import Role, User
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.datasets.models import DatasetKind, Labels, Version
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.serving import routing

State = Task.State

MAX_TOKENS = 8192
DEFAULT_COUNT, DEFAULT_TEMPERATURE, DEFAULT_MAX_TOKENS = 4, 0.9, 256
MAX_ROLLOUT_PROMPTS = 2000
SETTINGS = ["name", "guidelines", "overlap", "adaptive", "everyone", "gold_percent", "lease_minutes", "paused"]
SETTINGS += ["criteria", "system_prompt", "thinking", "archived"]


def split_prompts(text: str) -> list[str]:
    """One prompt on each line, or prompts of several lines with a line of dashes between them."""
    text = text.replace("\r\n", "\n")
    parts = re.split(r"(?m)^[ \t]*---+[ \t]*$", text)
    return [prompt.strip() for prompt in (parts if len(parts) > 1 else text.split("\n")) if prompt.strip()]


def load_starter_prompts() -> list[str]:
    return split_prompts(Path(__file__).with_name("prompts.txt").read_text("utf-8"))


def find_project(name: str) -> Project:
    if project := Project.objects.filter(name=name).order_by("pk").first():
        return project
    raise NotFound(f"There is no project named {name}.")


@transaction.atomic
def save_project(project: Project, members: Sequence[User] | None = None, user: User | None = None) -> Project:
    """Create the project, or change its settings. A new overlap also applies to the tasks that have answers."""
    project.name = clean_text(project.name, "name", MAX_GUIDELINES)
    project.guidelines = clean_text(project.guidelines, "guidelines", MAX_GUIDELINES)
    project.system_prompt = clean_text(project.system_prompt, "system prompt", MAX_GUIDELINES)
    if project.archived and project.kind != Project.Kind.RANK:
        raise Refused("A queue of chat feedback cannot be archived, since tasks keep arriving. Pause it instead.")
    if not 0 < len(project.name) <= MAX_NAME:
        raise Refused(f"A project's name has 1 to {MAX_NAME} characters.")
    if Project.objects.filter(name=project.name).exclude(pk=project.pk).exists():
        raise Refused(f"There is a project named {project.name} already.")
    if project.adaptive and project.overlap < 3:
        raise Refused("Adaptive overlap starts with two opinions, so it needs room for at least three.")
    if project.pk is None:
        project.save()
    else:
        with ledger.lock_project(project.pk) as old:
            project.save(update_fields=SETTINGS)
        new_overlap = (old.overlap, old.adaptive) != (project.overlap, project.adaptive)
        # A task that some have skipped may be waiting for somebody who is no longer in the team.
        smaller_team = old.everyone > project.everyone or (members is not None and {*old.members.all()} - {*members})
        affected = project.assignments.filter(Q() if new_overlap else Q(status=Assignment.Status.SKIPPED))
        if (new_overlap or smaller_team) and affected.exists():
            _submit_restate_job(project, user)
    if members is not None:
        project.members.set(members)
    if project.archived or not project.everyone:  # Whoever can no longer work on it gives their tasks back.
        with ledger.lock_project(project.pk) as current:
            team = Q(annotator__in=project.members.all()) | Q(annotator__role=Role.ADMIN)
            leases.release_leases(current, Q() if project.archived else ~team)
    return project


def _submit_restate_job(project: Project, user: User | None) -> Job:
    from annotate.options import ProjectJob  # Schemas load pydantic, which light commands do without.

    options = ProjectJob(project=project.pk)
    return jobs.submit("annotate.restate", f"Apply the new settings of {project}", options, user=user)


@transaction.atomic
def add_tasks(
    project: Project,
    label: str,
    origin: dict[str, Any],
    *,
    responses: str = intake.AUTO,
    samplers: Sequence[dict[str, Any]] = (),
    max_tokens: int = DEFAULT_MAX_TOKENS,
    user: User | None = None,
) -> Job:
    """`origin` is {"prompts": [text]}, {"file": a storage key}, {"version": its id} or {"tasks": their ids}."""
    from annotate.options import AddTasksJob

    if project.archived:
        raise Refused("This project is archived. Take it out of the archive in its settings first.")
    if project.kind != Project.Kind.RANK:
        raise Refused("This queue takes its tasks from chat alone.")
    if not 1 <= max_tokens <= MAX_TOKENS:
        raise Refused(f"Max new tokens is 1 to {MAX_TOKENS:,}.")
    if not samplers and ("prompts" in origin or responses in (intake.EXTEND, intake.REPLACE)):
        raise Refused("Pick at least one model to write the responses.")
    can_extend = responses in (intake.AUTO, intake.EXTEND) and "prompts" not in origin
    if not can_extend and sum(sampler["count"] for sampler in samplers) == 1:
        raise Refused("A ranking needs at least two responses.")
    models = [routing.resolve(name).model for name in dict.fromkeys(sampler["model"] for sampler in samplers)]
    source = Source.objects.create(project=project, label=label[:300], samplers=list(samplers), max_tokens=max_tokens)
    names = [model.name for model in models]
    options = AddTasksJob.parse(
        {"project": project.pk, "source": source.pk, "responses": responses, "models": names} | origin
    )
    source.job = jobs.submit("annotate.add", f"Add {label} to {project}", options, user=user)
    source.save(update_fields=["job"])
    return source.job


def resolve_task(project_id: int, task_id: int, user: User, outcome: str, answer: object = None) -> Task:
    """Make a task settled or gold with the admin's own answer, drop it, or (`open`) take the last of these back."""
    with ledger.lock_project(project_id) as project:
        work.check_not_archived(project)
        task = project.tasks.filter(pk=task_id).first()
        if task is None:
            raise NotFound("This task no longer exists.")
        if task.state == State.SAMPLING or not task.size:
            raise Refused("This task has no responses.")
        if outcome not in (State.SETTLED, State.GOLD, State.DROPPED, State.OPEN):
            raise Refused("A task can be settled, made gold, dropped or reopened.")
        previous_state = task.state
        with ledger.update_task(
            project, task, "verdict", "settled_by", "settled_at", "note", "dropped_from"
        ) as assignments:
            if outcome == State.DROPPED and previous_state != State.DROPPED:
                task.dropped_from, task.note = previous_state, "An admin dropped it."
                results.withdraw_judgments(task, assignments)
            elif outcome != State.DROPPED:
                outcome = _set_verdict(project, task, user, outcome, answer)
            ledger.move_task(project, task, outcome)
            if previous_state == State.DROPPED and outcome != State.DROPPED:
                for assignment, ranking in get_voting_answers(assignments).items():
                    results.publish_judgment(task, assignment, ranking)
        if task.state in (State.DROPPED, State.SETTLED):
            leases.release_leases(project, Q(task=task))
        return task


def _set_verdict(project: Project, task: Task, user: User, outcome: str, answer: object) -> str:
    """Set the verdict, and return the task's new state. A dropped task is reopened as it was, with its verdict."""
    restored = task.dropped_from if task.verdict else None
    task.dropped_from, task.note = None, ""
    if outcome == State.OPEN and restored:
        return restored
    verdict = None if outcome == State.OPEN else parse_answer(answer, task.content, project.criteria)
    if verdict and outcome == State.GOLD and not dict(verdict.iter_pair_verdicts(task.size)):
        raise Refused("A gold task needs a ranking to compare answers with.")
    task.verdict = verdict and verdict.dump()
    task.settled_by, task.settled_at = user if verdict else None, timezone.now()
    return outcome if verdict else State.RETURNED


def submit_freeze_job(project: Project, name: str, selection: results.Selection, user: User | None = None) -> Job:
    from annotate.options import FreezeJob

    versions.check_name(name)
    versions.check_labels(name, Labels.PEOPLE)
    selection.build_condition(project)
    options = FreezeJob(project=project.pk, name=name, selection=selection)
    return jobs.submit("annotate.freeze", f"Freeze {project} as {name}", options, user=user)


def choose_dataset_name(project: Project, kind: str = DatasetKind.PREFERENCES, ending: str = "") -> str:
    """The name under which the project froze this kind before. Else a name that no unrelated dataset has."""
    previous_version = project.versions.published().filter(kind=kind).order_by("-pk").first()
    if previous_version and not ending:
        return previous_version.name
    stem = name = (slugify(project.name, allow_unicode=True).strip("_-")[:80] or "project") + ending
    existing_versions = Version.objects.published().exclude(name__in=project.versions.filter(kind=kind).values("name"))
    number = 1
    while existing_versions.filter(name=name).exists():
        name = f"{stem}-{(number := number + 1)}"
    return name


def freeze_rankings(project: Project, user: User | None = None) -> Version:
    """Every ranking so far, without a form. Unchanged rankings give the version that they gave before."""
    return results.freeze(project, choose_dataset_name(project), results.Selection(unfinished=True), user)


def freeze_unranked_prompts(project: Project, user: User | None = None) -> Version | None:
    """The prompts of tasks that nobody has answered, for Improve to practise on."""
    tasks = results.get_unranked_tasks(project).filter(exchange=None).order_by("pk")[:MAX_ROLLOUT_PROMPTS]
    records = {str(task.content["context"]): as_record(task.content, []) for task in tasks.iterator()}
    if not records:
        return None
    name, sources = (
        choose_dataset_name(project, DatasetKind.PROMPTS, "-prompts"),
        [f"Unranked tasks of the project “{project}”"],
    )
    version = versions.freeze(name, records.values(), sources=sources, user=user)
    project.versions.add(version)
    return version


def submit_judge_job(project: Project, model_name: str, dataset: str = "", user: User | None = None) -> Job:
    """Measure a judge against the annotators. With `dataset`, it also ranks the unanswered tasks into that."""
    from annotate import judging
    from webapp.tuning.labelling.options import LabelJob

    model = catalog.find_model(model_name)
    if not model.is_generative:
        raise Refused(f"{model} does not write text, so it cannot judge.")
    if project.kind != Project.Kind.RANK:
        raise Refused("A queue of chat feedback has no rankings to judge.")
    if dataset:
        versions.check_name(dataset)
        if Version.objects.published().filter(name=dataset).exclude(labels=Labels.MODEL).exists():
            raise Refused(f"{dataset} is not model-labelled, and a judge's rankings are kept apart. Pick another name.")
    tasks = judging.get_rankable_tasks(project) if dataset else judging.get_comparable_tasks(project)
    if not tasks.exists():
        if dataset:
            raise Refused("No task waits for a ranking.")
        raise Refused("No task is finished yet, so there is nothing to compare the judge with.")
    if not tasks.filter(content__responses__1__isnull=False).exists() and (dataset or not project.criteria):
        raise Refused("Each task has only one response, so there is nothing to rank. Add tasks with sampled responses.")
    options = LabelJob(project=project.pk, judge=model.name, pairwise=True, name=dataset)
    return jobs.submit("label", f"{model} judges {project}", options, user=user)


def discard_waiting(project: Project) -> None:
    """Delete the tasks whose sampling job was cancelled or failed."""
    for source in project.sources.exclude(job__status__in=Job.ACTIVE):
        while True:
            with ledger.lock_project(project.pk) as current:
                if not (count := _delete_batch(sampling.get_waiting_tasks(source))):
                    break
                ledger.add_totals(current, {f"state {State.SAMPLING}": -count})
                Source.objects.filter(pk=source.pk).update(added=F("added") - count)


def has_answers(project: Project) -> bool:
    decided = project.tasks.filter(state__in=[State.SETTLED, State.GOLD, State.DROPPED], verdict__isnull=False)
    return project.assignments.filter(answer__isnull=False).exists() or decided.exclude(settled_by=None).exists()


def delete_project(project: Project) -> None:
    """Only a project that holds nobody's work."""
    if project.kind != Project.Kind.RANK:
        raise Refused("A queue of chat feedback cannot be deleted. Pause it instead.")
    if project.sources.filter(job__status__in=Job.ACTIVE).exists():
        raise Refused("Tasks are still being added to this project. Cancel that job first.")
    while True:
        with ledger.lock_project(project.pk):
            if has_answers(project):
                raise Refused("This project holds people's answers, so it cannot be deleted. Archive it instead.")
            Project.objects.filter(pk=project.pk).update(paused=True)
            project.assignments.all().delete()
            if not _delete_batch(project.tasks.all()):
                project.delete()
                return


def _delete_batch(tasks: QuerySet[Task]) -> int:
    """One batch, so that other writers get their turn."""
    batch = list(tasks.values_list("pk", flat=True)[:2000])
    Task.objects.filter(pk__in=batch).only("pk").delete()
    return len(batch)
