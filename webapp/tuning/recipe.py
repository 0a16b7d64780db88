"""What a training job is asked to do, with its datasets loaded and every default resolved."""

from dataclasses import dataclass, field
from typing import Any

from inference.errors import NotFound
from training.config.settings import Settings
from webapp.datasets.models import DatasetKind, Version
from webapp.evals.options import VerdictOptions
from webapp.tuning.improve.options import ImproveSources
from webapp.tuning.options import TrainJob
from webapp.tuning.rewards import RewardChoice


@dataclass(frozen=True)
class Recipe:
    name: str  # of the model to make
    model: str  # to start from; it may be one that an earlier job of the chain has yet to make
    versions: list[Version]
    settings: Settings
    guide: str = ""  # the name of the reward or of the teacher
    imitate: str = ""  # one of IMITATIONS, for distillation
    reward_kind: str = "reward_model"  # what `guide` names, for a method that needs a reward
    validation: list[Version] = field(default_factory=list)  # scored in place of a held-out share
    judge: str = ""  # the model that answers the questions of a rubric
    verdict: VerdictOptions = field(default_factory=VerdictOptions)
    improve: ImproveSources | None = None  # what Improve learns from beside `versions`

    @property
    def reward(self) -> RewardChoice | None:
        if self.settings.description.guide != "reward":
            return None
        return RewardChoice(self.reward_kind, self.guide, self.judge)

    @property
    def title(self) -> str:
        return f"{self.settings.description.label}: {self.name}"

    @property
    def teacher_writes(self) -> bool:
        if self.settings.description.on_policy:
            return False
        only_prompts = any(version.kind == DatasetKind.PROMPTS for version in self.versions)
        return self.settings.description.guide == "teacher" and (only_prompts or self.imitate == "answers")

    @property
    def loads_guide(self) -> bool:
        """Whether the guide is held beside the student, and not asked through the engine."""
        return bool(self.guide) and self.imitate != "answers" and self.reward_kind == "reward_model"

    def to_job(self) -> TrainJob:
        version_ids: dict[str, Any] = {
            name: [version.pk for version in getattr(self, name)] for name in ("versions", "validation")
        }
        return TrainJob(**vars(self) | version_ids)

    @classmethod
    def from_job(cls, job: TrainJob) -> "Recipe":
        datasets: dict[str, Any] = {
            "versions": find_versions(job.versions),
            "validation": find_versions(job.validation),
        }
        return cls(**dict(job) | datasets)


def find_versions(keys: list[int]) -> list[Version]:
    versions_by_id = Version.objects.published().in_bulk(keys)
    if len(versions_by_id) < len(keys):
        raise NotFound("A dataset of this job has been deleted.")
    return [versions_by_id[key] for key in keys]
