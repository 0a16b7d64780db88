"""The one verdict on a model against a baseline, for training jobs, benchmarks, suites, matches and projects."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from statistics import fmean
from typing import Any, Literal

from evaluation import statistics

Outcome = Literal["better", "no_worse", "worse", "unclear"]
MIN_GRADED_ITEMS = 8  # With fewer, a t-interval rests on a normality assumption that nothing checks.


@dataclass(frozen=True)
class Metric:
    name: str
    bounded: bool = True  # scores lie between 0 and 1
    higher_is_better: bool = True
    is_loss: bool = False  # a likelihood of given text, which does not show that generated answers are better
    unit: str = "example"  # what one score belongs to

    def format_score(self, score: float | None) -> str:
        if score is None:
            return "–"
        return f"{score:.1%}" if self.bounded else f"{score:.3f}"

    def format_difference(self, difference: float) -> str:
        text = f"{100 * difference:+.1f}" if self.bounded else f"{difference:+.3f}"
        return text.replace("-", "−")

    def format_margin(self, margin: float) -> str:
        if not self.bounded:
            return f"{margin:g}"
        return "1 point" if margin == 0.01 else f"{100 * margin:g} points"


@dataclass(frozen=True)
class Verdict:
    metric: Metric
    baseline: str = ""  # its name
    count: int = 0  # items that both models were scored on; all other fields are over these
    score: float | None = None
    baseline_score: float | None = None
    value: float = 0.0  # score - baseline_score
    low: float | None = None  # the 95% confidence interval of `value`
    high: float | None = None
    significant: bool = False
    p_value: float | None = None
    test: str = ""
    higher: int = 0  # items on which the model scored higher than the baseline
    lower: int = 0
    margin: float = 0.0  # the non-inferiority margin, on the scale of the scores
    degenerate: int = 0  # answers that are empty, repetitive or garbled
    baseline_degenerate: int = 0
    more_degenerate: bool = False  # significantly more than the baseline

    @property
    def outcome(self) -> Outcome:
        if self.more_degenerate:
            return "worse"
        if self.significant and (self.value > 0) == self.metric.higher_is_better:
            return "better"
        if self._is_within_margin():
            return "no_worse"
        return "worse" if self.significant else "unclear"

    @property
    def passed(self) -> bool:
        """Whether the model is shown to be better than the baseline, or within the margin of it."""
        return self.outcome in ("better", "no_worse")

    @property
    def label(self) -> str:
        """The text of the badge, which names the metric."""
        metric = self.metric
        if self.more_degenerate:
            return "Worse: degenerate answers"
        match self.outcome:
            case "better":
                return f"Lower {metric.name}" if metric.is_loss else f"Better: {metric.name}"
            case "worse":
                return f"Worse: higher {metric.name}" if metric.is_loss else f"Worse: {metric.name}"
            case "no_worse":
                return f"No worse than {self._baseline_name} within {metric.format_margin(self.margin)}: {metric.name}"
        return f"Too few {metric.unit}s to tell"

    @property
    def tone(self) -> str:
        """The CSS class of the badge. A lower loss is not shown as a success."""
        if self.outcome == "worse":
            return "bad"
        return "good" if self.passed and not self.metric.is_loss else ""

    @property
    def score_text(self) -> str:
        return self.metric.format_score(self.score)

    @property
    def baseline_score_text(self) -> str:
        return self.metric.format_score(self.baseline_score)

    @property
    def difference_text(self) -> str:
        """Such as "+2.0 points (95% interval −1.1 to +5.1)"."""
        write = self.metric.format_difference
        text = f"{write(self.value)} points" if self.metric.bounded else write(self.value)
        if self.low is None or self.high is None:
            return text
        return f"{text} (95% interval {write(self.low)} to {write(self.high)})"

    @property
    def explanation(self) -> str:
        """The evidence for the outcome, in sentences."""
        sentences = [self._describe_scores()]
        if self.margin and self.count and not (self.passed or self.more_degenerate):
            sentences.append(f"It is not shown to be within {self.metric.format_margin(self.margin)}.")
        if self.degenerate:
            counts = f"{self.degenerate:,}, against {self.baseline_degenerate:,} for {self._baseline_name}"
            sentences.append(f"Degenerate answers (empty, repetitive or garbled): {counts}.")
        return " ".join(sentences)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"outcome": self.outcome, "passed": self.passed, "label": self.label}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Verdict":
        values = {field.name: data[field.name] for field in fields(cls) if field.name in data}
        values["metric"] = Metric(**data["metric"])
        return cls(**values)

    @property
    def _baseline_name(self) -> str:
        return self.baseline or "its parent"

    def _is_within_margin(self) -> bool:
        if not self.margin or self.low is None or self.high is None:
            return False
        return self.low > -self.margin if self.metric.higher_is_better else self.high < self.margin

    def _describe_scores(self) -> str:
        metric = self.metric
        if not self.count:
            return f"There are no {metric.unit}s to compare."
        items = f"{self.count:,} {metric.unit}" + ("" if self.count == 1 else "s")
        title = metric.name[0].upper() + metric.name[1:]
        if self.score is None or self.baseline_score is None:
            return f"{title}, on {items}: {self.difference_text}."
        scores = f"{self.score_text} against {self.baseline_score_text}"
        return f"{title}: {scores} for {self._baseline_name}, on {items}. The difference is {self.difference_text}."


def compute_verdict(
    scores: Sequence[float],
    baseline_scores: Sequence[float],
    metric: Metric,
    *,
    baseline: str = "",
    weights: Sequence[float] | None = None,
    margin: float = 0.0,
    degenerate: Sequence[bool] = (),
    baseline_degenerate: Sequence[bool] = (),
    model_error: float = 0.0,
) -> Verdict:
    """Compare two models' scores on the same items, given in the same order.

    `degenerate` and `baseline_degenerate` flag their answers to the same prompts. `model_error` is the standard error
    of a metric that is itself estimated, which more items would not reduce.
    """
    verdict = Verdict(metric, baseline, margin=margin)
    if scores:
        difference = statistics.compare(
            scores, baseline_scores, weights, bounded=metric.bounded, model_error=model_error
        )
        verdict = replace(
            verdict,
            score=fmean(scores, weights),
            baseline_score=fmean(baseline_scores, weights),
            significant=difference.significant,
            **asdict(difference),
        )
        if len(scores) < MIN_GRADED_ITEMS and difference.test != statistics.MCNEMAR:
            verdict = replace(verdict, low=None, high=None, significant=False)
    return add_degeneration(verdict, degenerate, baseline_degenerate)


def add_degeneration(verdict: Verdict, degenerate: Sequence[bool], baseline_degenerate: Sequence[bool]) -> Verdict:
    """Return `verdict` with the counts of degenerate answers, and a one-sided sign test of whether they increased."""
    changes = [flag - baseline_flag for flag, baseline_flag in zip(degenerate, baseline_degenerate, strict=True)]
    p_value = statistics.compute_sign_tail(changes.count(1), changes.count(-1))
    return replace(
        verdict,
        degenerate=sum(degenerate),
        baseline_degenerate=sum(baseline_degenerate),
        more_degenerate=p_value < statistics.SIGNIFICANCE,
    )


def compute_vote_verdict(
    wins: int, ties: int, losses: int, baseline: str = "", *, margin: float = 0.0, unit: str = "vote"
) -> Verdict:
    """Compare by pairwise votes, a tie being half a win. The interval stays valid however often it is read."""
    metric = Metric("win rate", unit=unit)
    count = wins + ties + losses
    if not count:
        return Verdict(metric, baseline, margin=margin)
    rate = statistics.compute_confidence_sequence(wins, ties, losses)
    assert rate.low is not None and rate.high is not None
    return Verdict(
        metric,
        baseline,
        count,
        score=rate.value,
        baseline_score=1 - rate.value,
        value=2 * rate.value - 1,
        low=2 * rate.low - 1,
        high=2 * rate.high - 1,
        significant=not rate.low <= 0.5 <= rate.high,
        test="confidence sequence",
        higher=wins,
        lower=losses,
        margin=margin,
    )
