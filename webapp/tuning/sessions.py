"""One training session inside a job: its memory plan, its events, its checkpoints and its result."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from django.core.files.storage import default_storage

from inference.home import get_home
from inference.protocol import ModelSpec
from training.config.task import Checkpoint, Event, Finished, Note, OptimizerStep, TrainingProgress, TrainingTask
from training.records import Record
from training.run import launch
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.evals import lineage
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.rubrics.lookup import resolve_rubric
from webapp.storage import files
from webapp.tuning import memory_planning, planning
from webapp.tuning.improve.rules import describe_rubric
from webapp.tuning.recipe import Recipe
from webapp.tuning.registration import register_model

CHECKPOINT_SECONDS = 30
# A shorter run, or a smaller model, says more about overhead than about the device.
PACE_FROM_SECONDS, PACE_FROM_PARAMETERS = 5, 30_000_000


def run_session(
    run: Run,
    recipe: Recipe,
    model: LanguageModel | None,
    guide: LanguageModel | None,
    records: list[Record],
    directory: Path,
    step_offset: int = 0,
    **task_fields: Any,
) -> Finished:
    """Plan the memory, and train in `directory` from the job's checkpoint.

    `step_offset` counts the steps of the job's earlier sessions. `task_fields` override `TrainingTask`'s.
    """
    plan, settings = memory_planning.plan_attempt(
        run, recipe, lambda candidate, device: planning.build_estimator(candidate, model, guide, device, records)
    )
    parent = None if settings.from_scratch else model
    scored_share = 1.0 if settings.description.staged or recipe.validation else settings.held_out
    task = TrainingTask(
        replace(settings, method="sft") if recipe.imitate == "answers" else settings,
        plan,
        directory,
        model.to_spec() if model else None,
        _build_guide_spec(recipe, guide) if guide and recipe.loads_guide else None,
        _fetch_checkpoint(run, directory),
        CHECKPOINT_SECONDS,
        reward=recipe.reward.build(guide, f"job:{run.job.pk}") if recipe.reward and not recipe.loads_guide else None,
        seen=lineage.collect_trained_split_points(parent, scored_share) if parent else frozenset(),
        validation=read_records(run, recipe, recipe.validation) if recipe.validation else (),
    )
    finished = _consume_events(run, launch.run_task(replace(task, **task_fields), records), step_offset)
    _save_pace(run, task, finished)
    facts = {"precision": plan.precision, "estimated_memory_mb": plan.memory_mb}
    return replace(finished, result=finished.result | facts)


def _build_guide_spec(recipe: Recipe, guide: LanguageModel) -> ModelSpec:
    """In on-policy distillation, the teacher alone sees the rubric's rules, after its own system prompt."""
    spec = guide.to_spec()
    if recipe.imitate != "on-policy" or not recipe.verdict.rubric:
        return spec
    rules = describe_rubric(resolve_rubric(recipe.verdict.rubric).rubric)
    return spec.model_copy(update={"system_prompt": f"{spec.system_prompt}\n\n{rules}".strip()})


def save_result(run: Run, recipe: Recipe, parent: LanguageModel | None, finished: Finished) -> None:
    """Store and register the model, if the session made one, and save `result` in the job's state."""
    storage_key = files.store(finished.directory, "models") if finished.directory else None
    with run.open_fenced_transaction():
        model_name = register_model(run, recipe, parent, storage_key, finished).name if storage_key else None
        run.save(result=finished.result | {"model": model_name})
    files.delete(run.state.get("checkpoint", ""))


def discard_checkpoint(run: Run, **state: Any) -> None:
    """Make the job's next session start from its first step. `state` is saved in the same update."""
    key = run.state.get("checkpoint", "")
    run.save(checkpoint="", **state)
    files.delete(key.rpartition("/")[0])


def read_records(run: Run, recipe: Recipe, datasets: list[Version]) -> list[Record]:
    records = [record for version in datasets for record in versions.read(version)]
    scorable_records = recipe.reward.filter_scorable(records) if recipe.reward else records
    if len(scorable_records) < len(records):
        run.log(f"Skipped {len(records) - len(scorable_records):,} of the records: {recipe.reward} cannot score them.")
    return scorable_records


@contextmanager
def create_work_directory(job: Job) -> Iterator[Path]:
    """Also removes those of attempts that were killed."""
    root = get_home() / "cache" / "training"
    present = list(root.glob("*"))
    running = Job.objects.filter(kind="train", status=Job.Status.RUNNING).values_list("pk", "attempt")
    in_use = {f"{pk}-{attempt}" for pk, attempt in running}
    for stale in present:
        if stale.name not in in_use:
            shutil.rmtree(stale, ignore_errors=True)
    directory = root / f"{job.pk}-{job.attempt}"
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _save_pace(run: Run, task: TrainingTask, finished: Finished) -> None:
    """Record the device's speed for later estimates, if the run did all the planned work in its timed steps."""
    seconds = finished.result.get("train_seconds", 0)
    is_as_planned = not (task.settings.description.steps_per_epoch or finished.result.get("stopped_early"))
    if is_as_planned and seconds > PACE_FROM_SECONDS and finished.info.get("parameters", 0) > PACE_FROM_PARAMETERS:
        device = memory_planning.get_worker_device()
        flops = task.plan.operations / seconds / task.settings.devices
        run.save(pace={"gpu": device.gpu, "fast_bfloat16": device.fast_bfloat16, "flops": flops})


def _consume_events(run: Run, events: Iterator[Event], step_offset: int) -> Finished:
    steps, finished = (0, 0), None
    for event in events:
        match event:
            case TrainingProgress(text):
                run.report_progress(*steps, text)
            case Note(text):
                run.log(text)
            case OptimizerStep(number, total, measures):
                number, total = steps = number + step_offset, total + step_offset
                run.record_metrics(number, **measures)
                run.report_progress(*steps, f"Step {number:,} of {total:,}")
            case Checkpoint(path):
                previous_key = run.state.get("checkpoint", "")
                run.save(checkpoint=files.store(path, run.storage_prefix))
                files.delete(previous_key.rpartition("/")[0])
                path.unlink()
            case Finished():
                finished = event
    assert finished is not None
    return finished


def _fetch_checkpoint(run: Run, directory: Path) -> Path | None:
    if not (key := run.state.get("checkpoint")):
        return None
    if not default_storage.exists(key):
        run.log("The checkpoint has been cleaned up, so the run starts again.")
        return None
    path = directory / "resume.safetensors"
    with default_storage.open(key) as stored, path.open("wb") as local:
        shutil.copyfileobj(stored, local)
    return path
