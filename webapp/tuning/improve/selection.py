"""Selects the prompts that Improve trains on where a judge decides which rules apply.

A small judge orders prompts well and errs near its threshold. Each such error would teach a rule for the wrong prompts.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median_low

from evaluation.rubrics.scoring import RubricScorer
from training.records import Record

BATCH_SIZE = 32


def select_clear_prompts(
    scorer: RubricScorer, prompts: Sequence[Record], min_certainty: float, report_progress: Callable[[str], object]
) -> list[Record]:
    """Return the prompts for which the judge gives each condition's answer a probability of `min_certainty` or more.

    That limit drops to the median of the prompts with the same answer, so that a rule never loses all its prompts.
    """
    rows: list[dict[str, float]] = []
    for start in range(0, len(prompts), BATCH_SIZE):
        report_progress(f"Finding the rules that apply: {start:,} of {len(prompts):,} prompts")
        rows += scorer.compute_condition_probabilities(prompts[start : start + BATCH_SIZE])
    certainties = [{(question, value >= 0.5): max(value, 1 - value) for question, value in row.items()} for row in rows]
    by_answer = defaultdict(list)
    for row in certainties:
        for answer, certainty in row.items():
            by_answer[answer].append(certainty)
    limits = {answer: min(min_certainty, median_low(values)) for answer, values in by_answer.items()}
    shortfalls = [sum(max(0, limits[answer] - value) for answer, value in row.items()) for row in certainties]
    # With many conditions, few prompts are clear in all of them.
    max_shortfall = sorted(shortfalls)[len(shortfalls) // 3] if shortfalls else 0
    return [prompt for prompt, shortfall in zip(prompts, shortfalls, strict=True) if shortfall <= max_shortfall]
