"""Fitting a run on this worker's device, beside the engine."""

from collections.abc import Callable
from dataclasses import asdict, replace

import psutil
import torch

from inference.errors import Refused
from inference.llm import loading
from training.config.estimate import MAX_MEMORY_UTILIZATION, MB, Device, Estimator, MemoryPlan
from training.config.settings import MAX_SEQUENCE_LENGTH, Settings
from webapp.jobs.run import Run
from webapp.runtime import engine
from webapp.tuning import planning
from webapp.tuning.recipe import Recipe

ESTIMATE_ERROR = 1.25


def get_worker_device() -> Device:
    return planning.build_device(loading.get_device().type == "cuda", _get_free_mb(), loading.is_bfloat16_fast())


def _get_free_mb() -> float:
    if loading.get_device().type == "cuda":
        return torch.cuda.mem_get_info()[0] / MB
    return (psutil.virtual_memory().available + psutil.Process().memory_info().rss) / MB


def plan_attempt(
    run: Run, recipe: Recipe, estimate: Callable[[Recipe, Device], Estimator]
) -> tuple[MemoryPlan, Settings]:
    """The plan for this attempt, and the settings with the maximum length that fits.

    Later attempts keep the first one's precision and length, on which the losses depend.
    """
    device, settings = get_worker_device(), recipe.settings
    if previous_plan := run.state.get("plan"):
        length = run.state.get("max_length", settings.max_length) or MAX_SEQUENCE_LENGTH
        recipe = replace(recipe, settings=replace(settings, precision=previous_plan["precision"], max_length=length))
    free = _get_free_mb()
    missing_mb = (
        estimate(recipe, replace(device, free_mb=float("inf"))).plan().memory_mb / MAX_MEMORY_UTILIZATION - free
    )
    if missing_mb > 0:
        try:
            if freed := engine.get_client().release(int(missing_mb * MB)):
                run.log(f"The engine unloaded {freed // MB:,} MB of idle models to make room.")
        except Refused as error:  # A worker need not reach an engine.
            run.log(f"The engine could not be asked to free memory: {error}")
        free = _get_free_mb()
    estimator = estimate(recipe, replace(device, free_mb=free))
    plan = estimator.plan()
    if plan.memory_mb > free * ESTIMATE_ERROR:
        raise Refused(
            f"This run needs about {plan.memory_mb:,} MB, and {free:,.0f} MB are free. "
            "Use QLoRA, a lower maximum length or a smaller model."
        )
    if run.job.stalled > 1:  # It died twice in one place. That is how the kernel says that memory ran out.
        less = plan.memory_mb / 2 ** (run.job.stalled - 1)
        plan = replace(estimator, device=replace(device, free_mb=less)).plan()
    if not previous_plan:
        run.save(max_length=estimator.settings.max_length)
    run.save(plan=asdict(plan))
    how = (
        f"{plan.precision} on the {'GPU' if estimator.device.gpu else 'CPU'}"
        + f", sharded {settings.devices} ways" * plan.sharded
    )
    run.log(
        f"Using {how}, micro-batches of up to {plan.micro_tokens:,} tokens"
        f"{' and gradient checkpointing' * plan.checkpointing}: about {plan.memory_mb:,} MB."
    )
    return plan, replace(settings, max_length=run.state.get("max_length", settings.max_length))
