"""The options of a training job: as they are requested, and as they are stored with every default resolved."""

from typing import Any, Literal

from pydantic import create_model

from training.config.descriptions import TRAIN_METHODS
from training.config.settings import OPTIONS, Option, Settings
from webapp.evals.options import VerdictOptions
from webapp.jobs.options import JobOptions, define_option
from webapp.rubrics.lookup import list_judge_choices
from webapp.tuning.improve.options import ImproveSources
from webapp.tuning.rewards import CHECKERS

IMITATIONS = {
    "answers": "Answers that the teacher writes",
    "tokens": "The teacher's token distributions",
    "on-policy": "The teacher's token distributions on the model's own rollouts",
}
MethodName: Any = Literal[tuple(TRAIN_METHODS)]
CheckerName: Any = Literal[("", *CHECKERS)]
Imitation: Any = Literal[("", *IMITATIONS)]


def _define_hyperparameter(option: Option) -> tuple[Any, Any]:
    """Return the annotation and the field of `option`. Left unset, it takes the method's default."""
    presentation: dict[str, Any] = {"label": option.label, "help": option.help, "advanced": True}
    if option.type is bool:
        return bool | None, define_option(False, **presentation)
    if option.limits:
        return option.type | None, define_option(None, ge=option.limits[0], le=option.limits[1], **presentation)
    return Literal[option.choices] | None, define_option(None, **presentation)


_hyperparameter_fields: dict[str, Any] = {name: _define_hyperparameter(option) for name, option in OPTIONS.items()}
Hyperparameters: Any = create_model("TrainingHyperparameters", __base__=JobOptions, **_hyperparameter_fields)


class TrainOptions(Hyperparameters, VerdictOptions):
    """The options of the `train` command, with underscores."""

    method: MethodName = define_option(positional=True)
    model: str = define_option("", label="Start from", help="The catalog model to start from.")
    datasets: list[str] = define_option(flag="--dataset", metavar="DATASET", min_length=1, help="NAME or NAME@VERSION.")
    validation: list[str] = define_option([], metavar="DATASET", help="Scored in place of a held-out share.")
    name: str = define_option(label="Name of the new model")
    reward_model: str | None = define_option(None, metavar="MODEL", help="The reward of PPO or GRPO.")
    judge: str = define_option(
        "",
        label="Judge",
        help="Answers the rubric's questions. Alone, its grades are the reward of PPO or GRPO.",
        metavar="MODEL",
        choices=list_judge_choices,
    )
    checker: CheckerName | None = define_option(None, help="A check whose outcome is the reward.")
    teacher: str | None = define_option(None, metavar="MODEL", help="The model to distill.")
    imitate: Imitation | None = define_option(None, help="By default tokens, or answers for a dataset of prompts.")
    then_dpo: str | None = define_option(None, metavar="DATASET", help="Continue with DPO, which makes NAME-dpo.")
    then_evaluate: str = define_option("", metavar="SUITE", help="Run a suite of benchmarks on the last model.")


class TrainJob(JobOptions):
    """A `Recipe` as its job stores it, with datasets by id."""

    name: str
    model: str = define_option(refers_to="model")
    versions: list[int]
    settings: Settings
    guide: str = ""
    imitate: str = ""
    reward_kind: str = "reward_model"
    validation: list[int] = []
    judge: str = define_option("", refers_to="model")
    verdict: VerdictOptions = VerdictOptions()
    improve: ImproveSources | None = None

    @property
    def guide_model(self) -> str:
        """The name of the teacher, judge or reward model. Empty where `guide` names a check."""
        return self.guide if self.reward_kind in ("reward_model", "judge") else ""

    def list_references(self, kind: str) -> list[Any]:
        guides = {"model": self.guide_model, "rubric": self.guide if self.reward_kind == "rubric" else ""}
        return [*super().list_references(kind), *filter(None, [guides.get(kind)])]
