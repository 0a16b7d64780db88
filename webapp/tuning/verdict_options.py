"""Which of a training request's options decide its verdict."""

from collections.abc import Mapping
from typing import Any

from inference.errors import Refused
from training.config.descriptions import MethodDescription
from webapp.datasets import test_sets
from webapp.evals import planning
from webapp.evals.options import VerdictOptions


def split_verdict_options(
    description: MethodDescription, options: Mapping[str, Any]
) -> tuple[VerdictOptions, dict[str, Any]]:
    """Return the verdict's options, with the test set and rubric pinned to their versions, and the remaining options.

    For a method with a reward, `rubric` and `judge` name that reward. With a test set or a baseline they also score the
    verdict, and only the verdict if a reward model or a checker is given too.
    """
    remaining = dict(options)
    values = {name: remaining.pop(name, None) for name in ("test_set", "baseline", "margin")}
    has_reward = description.guide == "reward"
    if not has_reward or values["test_set"] or values["baseline"]:
        values |= {"rubric": options.get("rubric") or options.get("checker"), "judge": options.get("judge")}
        if not has_reward or options.get("reward_model") or options.get("checker"):
            remaining.pop("rubric", None)
            remaining.pop("judge", None)
    verdict = VerdictOptions.parse(values)
    if verdict == VerdictOptions():
        return verdict, remaining
    if not can_answer(description):
        raise Refused(f"{description.label} makes a model that gives no answers, so it cannot be scored on a test set.")
    if verdict.judge and not (verdict.rubric or has_reward):
        raise Refused(f"--judge has no meaning for {description.label} without --rubric.")
    pinned = planning.resolve_rubric_and_judge(verdict.rubric, verdict.judge) if verdict.rubric else {"judge": ""}
    if verdict.test_set:
        pinned["test_set"] = str(test_sets.find_test_set(verdict.test_set))
    return verdict.model_copy(update=pinned), remaining


def can_answer(description: MethodDescription) -> bool:
    return description.makes in ("causal", "classifier")
