"""A training run's comparison with the model it started from: the verdict, and sample answers. Imports no torch.

A run stores a `Comparison` as JSON, and every page and command reads it with `load_comparison`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from evaluation.statistics import compute_constant_interval
from evaluation.verdict import MIN_GRADED_ITEMS, Metric, Outcome, Verdict, add_degeneration, compute_verdict
from inference.degeneration import is_degenerate

COMPARED_ANSWERS, COMPARED_TOKENS = 16, 48  # greedy answers that a run generates before and after training
MIN_PROMPTS = MIN_GRADED_ITEMS
MIN_CHANGED_FRACTION = 0.5  # of the sample answers, for a better proxy score to count as a better model

# A run is judged by the first of these that it measures. A preference loss also grows when a model that orders more
# pairs correctly is overconfident about the rest, so accuracy comes before it.
MEASURES = {
    "pass_rate": Metric("pass rate"),
    "win_rate": Metric("win rate estimated by the training reward"),
    "reward": Metric("training reward", bounded=False),
    "correct": Metric("correct answers"),
    "accuracy": Metric("held-out accuracy"),
    "loss": Metric("loss", bounded=False, higher_is_better=False, is_loss=True),
}
CHECKED_MEASURES = ("pass_rate", "correct")  # of generated answers against what is expected, and so no proxies


@dataclass(frozen=True)
class AnswerPair:
    prompt: str
    before: str
    after: str
    trained_on: bool = False  # the prompt is in the training split
    expected: str = ""
    before_correct: bool | None = None  # None: not checked
    after_correct: bool | None = None


@dataclass(frozen=True)
class Comparison:
    measure: str = ""  # a key of MEASURES; empty when nothing was held out
    details: Verdict = field(default_factory=lambda: Verdict(MEASURES["loss"]))
    answers: list[AnswerPair] = field(default_factory=list)
    evaluation: int | None = None  # the id of the benchmark run that gave the verdict, if one did
    data_name: str = ""  # what that run was scored on
    serving: dict[str, Any] = field(default_factory=dict)  # the model's system prompt and sampling defaults in that run
    is_stale: bool = False  # `serving` has changed since; not stored
    failure_reason: str = ""  # why the run made no model; not stored here

    @property
    def prompts(self) -> int:
        return self.details.count

    @property
    def before(self) -> float:
        return self.details.baseline_score or 0.0

    @property
    def after(self) -> float:
        return self.details.score or 0.0

    @property
    def interval(self) -> list[float] | None:
        """The 95% interval of `after - before`."""
        low, high = self.details.low, self.details.high
        return None if low is None or high is None else [low, high]

    @property
    def range(self) -> tuple[float, float] | None:
        """The interval, as values of `after`."""
        if self.interval is None:
            return None
        low, high = (self.before + end for end in self.interval)
        return (max(0.0, low), min(1.0, high)) if self.details.metric.bounded else (low, high)

    @property
    def changed(self) -> int:
        return sum(pair.before != pair.after for pair in self.answers)

    @property
    def verdict(self) -> Outcome:
        return "unclear" if self._has_only_proxy_gain() else self.details.outcome

    @property
    def label(self) -> str:
        if self.failure_reason:
            return "No model made"
        if self._has_only_proxy_gain():
            return "Answers hardly changed"
        if self.measure in CHECKED_MEASURES and self.verdict == "unclear" and not self.after:
            return "No correct answers"
        return self.details.label

    @property
    def tone(self) -> str:
        if self.failure_reason or self.is_stale:
            return "warn"
        return "" if self._has_only_proxy_gain() else self.details.tone

    @property
    def explanation(self) -> str:
        """The evidence for the verdict, in sentences."""
        if self.failure_reason:
            return self.failure_reason
        sentences = [self.details.explanation]
        if self.measure and self.interval is None and self.prompts < MIN_PROMPTS:
            sentences.append(f"A verdict needs {MIN_PROMPTS}.")
        if self.answers and self.measure not in CHECKED_MEASURES:
            sentences.append(f"In the sample, {self.changed} of {len(self.answers)} answers changed.")
        if self.details.metric.is_loss and self.verdict == "better":
            sentences.append("A lower loss does not show that the answers are correct.")
        return " ".join(sentences)

    def to_json(self) -> dict[str, Any]:
        names = ("measure", "prompts", "before", "after", "interval", "verdict", "changed", "label")
        data = {name: getattr(self, name) for name in names}
        data |= {"answers": [asdict(pair) for pair in self.answers], "details": self.details.to_json()}
        if self.evaluation:
            data |= {"evaluation": self.evaluation, "data_name": self.data_name, "serving": self.serving}
        return data

    def _has_only_proxy_gain(self) -> bool:
        """Whether a proxy score improved while the generated answers stayed the same."""
        is_unchanged = self.changed < MIN_CHANGED_FRACTION * len(self.answers)
        return self.measure not in CHECKED_MEASURES and self.details.outcome == "better" and is_unchanged


def compare(
    before: Mapping[str, Sequence[float]] | None,
    after: Mapping[str, Sequence[float]] | None,
    answers: Sequence[AnswerPair] = (),
    model_error: float = 0.0,
) -> dict[str, Any]:
    """Return a `Comparison` as JSON. `before` and `after` give each measure's value for every held-out prompt.

    `answers` that were checked give the measure "correct". `model_error` is as in `compute_verdict`.
    """
    scores = {name: (values, before[name]) for name, values in (after or {}).items() if before and values}
    if checked := [pair for pair in answers if pair.after_correct is not None]:
        scores["correct"] = (
            [float(bool(pair.after_correct)) for pair in checked],
            [float(bool(pair.before_correct)) for pair in checked],
        )
    measure = next((name for name in MEASURES if name in scores), "")
    details = compute_verdict(*scores.get(measure, ((), ())), MEASURES[measure or "loss"], model_error=model_error)
    return Comparison(measure, _add_degeneration(details, answers), list(answers)).to_json()


def load_comparison(stored: Mapping[str, Any] | None, serving: Mapping[str, Any] | None = None) -> Comparison:
    """Read the comparison in a job's result or a model's `held_out`. `serving` is the model's current settings."""
    stored = stored or {}
    data = stored.get("comparison") or {"measure": "", "answers": stored.get("samples", ())}  # 0.1.0 kept only averages
    answers = [AnswerPair(**pair) for pair in data["answers"]]
    if "details" in data:
        comparison = Comparison(data["measure"], Verdict.from_json(data["details"]), answers)
    else:
        comparison = _load_earlier_comparison(data, answers)
    recorded = data.get("serving", {})
    return replace(
        comparison,
        evaluation=data.get("evaluation"),
        data_name=data.get("data_name", ""),
        serving=recorded,
        is_stale=bool(recorded and serving and recorded != serving),
        failure_reason=stored.get("reason") or "",
    )


def _load_earlier_comparison(data: Mapping[str, Any], answers: list[AnswerPair]) -> Comparison:
    """Convert what release 0.2.0 stored: the means, a t-interval that could be a point, and held-out answers first."""
    details = Verdict(MEASURES[data["measure"] or "loss"])
    if data["measure"]:
        count, change = data["prompts"], data["after"] - data["before"]
        details = replace(details, count=count, score=data["after"], baseline_score=data["before"], value=change)
        answers = [replace(pair, trained_on=index >= count) for index, pair in enumerate(answers)]
    if data.get("interval"):
        low, high = data["interval"]
        if details.metric.bounded and high - low < 1e-5:
            low, high = compute_constant_interval(details.value, details.count)
        details = replace(details, low=low, high=high, significant=not low <= 0 <= high)
    return Comparison(data["measure"], _add_degeneration(details, answers), answers)


def _add_degeneration(details: Verdict, answers: Sequence[AnswerPair]) -> Verdict:
    after = [is_degenerate(pair.after) for pair in answers]
    return add_degeneration(details, after, [is_degenerate(pair.before) for pair in answers])
