"""Which prompts Improve trains on, and which it keeps for the verdict. Imports no torch."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from training import verdict
from training.records import Record, compute_split_point

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 64


class PromptSplit(NamedTuple):
    training: list[Record]
    held_out: list[Record]


def split_prompts(records: Sequence[Record], seen: Collection[float] = ()) -> PromptSplit:
    """Split the distinct prompts of `records`, in the order of their split points.

    Prompts without responses are held out first, since nothing else is learned from them. `seen` holds the split
    points of prompts that an ancestor of the model trained on, which are never held out.
    """
    by_point: dict[float, Record] = {}
    for record in sorted(records, key=lambda record: len(record.responses)):
        if record.context:
            by_point[compute_split_point(record)] = record
    unseen = [point for point in by_point if point not in seen]
    unseen.sort(key=lambda point: (bool(by_point[point].responses), point))
    held_out = unseen[: count_held_out(len(by_point))]
    training = sorted(by_point.keys() - set(held_out))
    return PromptSplit([by_point[point] for point in training], [by_point[point] for point in held_out])


def count_held_out(prompt_count: int) -> int:
    return min(max(verdict.MIN_PROMPTS, int(prompt_count * HELD_OUT_SHARE)), MAX_HELD_OUT, prompt_count // 2)


def exclude_prompts(records: Sequence[Record], excluded: Sequence[Record]) -> list[Record]:
    """Return the records whose prompts are not those of `excluded`."""
    points = set(map(compute_split_point, excluded))
    return [record for record in records if compute_split_point(record) not in points]
