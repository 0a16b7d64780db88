"""The loop around a project: improving a model on its rankings, and the next round with the improved model."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import transaction

from annotate import actions, intake, results, sampling
from annotate.models import MAX_NAME, Project, Task, in_batches
from annotate.options import ImproveJob
from inference.errors import Refused
from webapp.accounts.models import User
from webapp.catalog.models import LanguageModel
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.rubrics.options import MAX_GUIDELINES_LENGTH
from webapp.tuning.improve import actions as improving

ROUND_TASKS = 40  # or as many as the round before ranked
MAX_ROUND_TASKS = 1000
INHERITED = ["guidelines", "criteria", "system_prompt", "thinking", "everyone", "overlap", "adaptive", "gold_percent"]
INHERITED += ["lease_minutes"]


def choose_model_to_improve(project: Project) -> LanguageModel | None:
    """Of the models that can be tuned, the one that wrote the most responses."""
    written: Counter[str] = Counter()
    for samplers, added in project.sources.values_list("samplers", "added"):
        for sampler in samplers:
            written[sampler["model"]] += sampler["count"] * added
    candidates = filter(improving.can_improve, LanguageModel.objects.visible_to(None).ready().filter(name__in=written))
    return max(candidates, key=lambda model: written[model.name], default=None)


def freeze_for_improve(project: Project, user: User | None = None) -> Callable[[LanguageModel], Job]:
    """Freeze the rankings, and the unranked prompts to practise on. Gives what starts Improve on them."""
    version, prompts = actions.freeze_rankings(project, user), actions.freeze_unranked_prompts(project, user)
    guidelines = project.guidelines[:MAX_GUIDELINES_LENGTH]
    return partial(improving.start, version=version, prompts=prompts, guidelines=guidelines, earlier=True, user=user)


def submit_improve_job(project: Project, model: LanguageModel, user: User | None = None) -> Job:
    """For a project too large to freeze within a request."""
    options = ImproveJob(project=project.pk, models=[model.name])
    return jobs.submit("annotate.improve", f"Freeze {project} to improve {model}", options, user=user)


def find_previous_project(model: LanguageModel) -> Project | None:
    """The one whose dataset the model, or else its nearest ancestor, was trained on. A curated version counts too."""
    for stage in model.get_lineage():
        trained_on = Project.objects.filter(kind=Project.Kind.RANK, versions__name__in=stage.versions.values("name"))
        if project := trained_on.order_by("-pk").first():
            return project
    return None


@transaction.atomic
def start_next_round(model: LanguageModel, user: User | None = None) -> Project:
    """A project like the earlier one, whose responses `model` writes. Asking again gives the same project."""
    if not model.is_generative:
        raise Refused(f"{model} does not write text.")
    if started := Project.objects.filter(round_of=model).first():
        return started
    previous = find_previous_project(model)
    project = Project(name=_choose_round_name(previous, model), earlier=previous, round_of=model)
    count, temperatures, max_tokens = actions.DEFAULT_COUNT, [actions.DEFAULT_TEMPERATURE], actions.DEFAULT_MAX_TOKENS
    origin: dict[str, Any] = {"prompts": actions.load_starter_prompts()}
    label = "the starter prompts"
    if previous:
        for setting in INHERITED:
            setattr(project, setting, getattr(previous, setting))
        label, origin = _select_prompts(previous)
        if source := previous.sources.exclude(samplers=[]).order_by("-pk").first():
            count, max_tokens = max(sum(sampler["count"] for sampler in source.samplers), 2), source.max_tokens
            temperatures = sorted({sampler["temperature"] for sampler in source.samplers} - {0}) or temperatures
    actions.save_project(project, list(previous.members.all()) if previous else None, user)
    samplers = sampling.plan_samplers([model.name], count, temperatures, greedy=False)
    actions.add_tasks(
        project, label, origin, responses=intake.REPLACE, samplers=samplers, max_tokens=max_tokens, user=user
    )
    return project


def _list_rounds(latest: Project) -> list[Project]:
    return [latest, *(_list_rounds(latest.earlier) if latest.earlier else [])]


def _choose_round_name(previous: Project | None, model: LanguageModel) -> str:
    rounds = _list_rounds(previous) if previous else []
    stem, number = (rounds[-1].name if rounds else model.name)[: MAX_NAME - 15], len(rounds) + 1
    while Project.objects.filter(name=(name := f"{stem}, round {number}")).exists():
        number += 1
    return name


def _select_prompts(previous: Project) -> tuple[str, dict[str, Any]]:
    """Tasks of the earlier rounds whose prompts no round has ranked. With none left, the last round's prompts again."""
    rounds = _list_rounds(previous)
    task_count = min(max(ROUND_TASKS, previous.tally.get("ranked", 0)), MAX_ROUND_TASKS)
    seen: set[int] = set()
    for project in rounds:
        ranked = project.tasks.filter(results.is_answered()).values_list("content__context", flat=True)
        seen.update(hash(str(context)) for context in ranked.iterator())
    chosen: list[int] = []
    for project in rounds:
        for batch in in_batches(results.get_unranked_tasks(project)):
            for task in batch:
                if (key := hash(str(task.content["context"]))) not in seen and len(chosen) < task_count:
                    seen.add(key)
                    chosen.append(task.pk)
            if len(chosen) == task_count:
                break
    if chosen:
        return f"the unranked prompts of {previous}", {"tasks": chosen}
    again = previous.tasks.exclude(state__in=[Task.State.DROPPED, Task.State.GOLD]).order_by("pk")
    return f"the prompts of {previous} again", {"tasks": list(again.values_list("pk", flat=True)[:task_count])}
