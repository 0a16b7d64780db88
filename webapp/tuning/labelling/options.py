"""The options of the labelling job: as they are requested, and as they are stored."""

from typing import Any

from training.config.settings import OPTIONS
from webapp.jobs.options import JobOptions, define_option
from webapp.tuning.options import CheckerName
from webapp.tuning.rewards import RewardChoice

MAX_SAMPLES = 16
REWARD_OPTIONS = ("reward_model", "judge", "checker", "rubric")
_MAX_NEW_TOKENS = max(OPTIONS["max_new_tokens"].limits or ())


class LabellerOptions(JobOptions):
    reward_model: str = define_option("", positional=True, refers_to="model", help="Rank by this reward model.")
    judge: str = define_option(
        "", metavar="MODEL", refers_to="model", help="The rubric's judge. Alone, its grades give the ranking."
    )
    checker: CheckerName = define_option("", help="Rank by a check.")
    rubric: str = define_option("", metavar="RUBRIC", help="Rank by a rubric's score.")
    pairwise: bool = define_option(
        False,
        label="Compare pairs instead of grading",
        help="The judge sees each pair in both orders, and only the pairs that it decides are kept.",
    )
    model: str = define_option(
        "", refers_to="model", help="Writes the answers. Without it, the dataset's own are ranked."
    )
    samples: int = define_option(4, ge=2, le=MAX_SAMPLES, label="Answers to each prompt")
    max_new_tokens: int = define_option(256, ge=1, le=_MAX_NEW_TOKENS, label="Max new tokens")

    @property
    def reward(self) -> RewardChoice:
        return RewardChoice.from_options(**{name: getattr(self, name) for name in REWARD_OPTIONS})


class LabelOptions(LabellerOptions):
    dataset: str = define_option(help="NAME or NAME@VERSION, whose prompts are used.")
    name: str = define_option(label="Name of the new dataset", max_length=100)


class LabelJob(LabellerOptions):
    name: str = ""  # of the new dataset; empty where a project's judge is only measured
    version: int | None = None  # the id of the dataset version to label,
    project: int | None = None  # or of the annotation project

    @classmethod
    def migrate_stored(cls, params: dict[str, Any]) -> dict[str, Any]:
        if "models" in params:  # the kind annotate.judge of 0.2.0
            return {
                "project": params["project"],
                "judge": params["models"][0],
                "name": params["dataset"],
                "pairwise": True,
            }
        if "writer" in params:  # Up to 0.2.0, `reward_model` named a reward of any kind.
            reward = {"reward_model": "", params.get("reward_kind", "reward_model"): params["reward_model"]}
            return params | reward | {"model": params["writer"]}
        return params
