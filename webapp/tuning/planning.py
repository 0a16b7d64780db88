"""A run's estimated memory and time, for the form and for the job that then makes it fit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from training.config.estimate import Device, Estimator
from training.config.workload import Workload, build_new_architecture
from training.data.answer_format import infer_answer_format
from training.records import Record
from webapp.catalog.measuring import get_architecture
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.jobs.models import Job, Worker
from webapp.tuning.recipe import Recipe

SAMPLE_SIZE = 400
MIN_AUTOMATIC_LENGTH = 1024
# Operations a second until a run has measured them: on a GPU, and on a CPU with and without fast bfloat16.
GPU_GUESS, BFLOAT16_GUESS, CPU_GUESS = 4e13, 2e11, 6e10


def sample_records(datasets: Sequence[Version]) -> list[Record]:
    """The first records of each, in proportion to its size."""
    total = sum(version.records for version in datasets)
    return [
        r for version in datasets for r in islice(versions.read(version), 1 + SAMPLE_SIZE * version.records // total)
    ]


def infer_labels(datasets: Sequence[Version]) -> list[str]:
    """Return the closed set that the answers in a sample of each dataset come from, if there is one."""
    records = (record for version in datasets for _, record in versions.sample(version))
    return infer_answer_format(records).get("labels", [])


def has_label_answers(version: Version) -> bool:
    """Whether the answers in a sample come from a closed set. It takes two queries, whatever the version's size."""
    records = (record for _, record in versions.sample(version))
    return "labels" in infer_answer_format(records)


def build_estimator(
    recipe: Recipe,
    model: LanguageModel | None,
    guide: LanguageModel | None,
    device: Device,
    records: Sequence[Record] | None = None,
) -> Estimator:
    """Without `records`, it goes by a sample. Where no maximum length was chosen, its settings have the longest that
    fits on the device."""
    total = sum(version.records for version in recipe.versions) if records is None else len(records)
    sample = sample_records(recipe.versions) if records is None else records
    shape = get_architecture(model) if model else None
    if shape is None or recipe.settings.from_scratch:
        shape = build_new_architecture(recipe.settings, shape.vocabulary if shape else 0)
    guide_architecture = get_architecture(guide) if guide and recipe.loads_guide else None
    settings = recipe.settings
    while True:
        candidate = Estimator(
            settings, shape, Workload.from_sample(sample, total, shape, settings), device, guide_architecture
        )
        max_length = min(candidate.workload.largest, settings.get_length_limit(shape.context))
        if recipe.settings.max_length or max_length <= MIN_AUTOMATIC_LENGTH or candidate.plan().fits:
            return candidate
        settings = replace(settings, max_length=max(MIN_AUTOMATIC_LENGTH, max_length * 2 // 3))


def find_largest_device() -> tuple[Device, str]:
    """The largest that a running worker offers, at the pace of the last run on its kind; and its name."""
    offered = [
        device for worker in Worker.objects.filter_alive() if "training" in worker.queues for device in worker.devices
    ]
    unknown = {"id": "cpu", "name": "a CPU", "memory_mb": float("inf")}
    best: dict[str, Any] = max(
        offered, key=lambda device: (device["id"] != "cpu", device["memory_mb"]), default=unknown
    )
    gpu = best["id"] != "cpu"
    return build_device(gpu, best["memory_mb"], best.get("bfloat16", gpu)), best["name"]


def build_device(gpu: bool, free_mb: float, fast_bfloat16: bool) -> Device:
    recent = Job.objects.filter(kind="train", status=Job.Status.DONE).order_by("-pk")
    for pace in recent.values_list("state__pace", flat=True)[:20]:
        if pace and (pace["gpu"], pace["fast_bfloat16"]) == (gpu, fast_bfloat16):
            return Device(gpu, free_mb, fast_bfloat16, pace["flops"])
    return Device(gpu, free_mb, fast_bfloat16, GPU_GUESS if gpu else BFLOAT16_GUESS if fast_bfloat16 else CPU_GUESS)
