"""Packing sequences into one tree of tokens, in which every shared beginning is computed once.

That covers the context of a ranking, the system prompt of a whole batch, and answers that start alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

MIN_ROW_FILL = 0.6  # of a padded row; a shorter example starts a new micro-batch


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """One sequence: what the model is fed, the positions at which its output is read, and the ids due there."""

    ids: np.ndarray
    reads: np.ndarray
    labels: np.ndarray  # for a model that scores a whole text, an encoder's segment ids instead

    @classmethod
    def from_loss_mask(cls, ids: Sequence[int], loss_mask: Sequence[bool]) -> "TokenSequence":
        """Nothing after the last learned id is fed in, and neither is that id."""
        tokens = np.array(ids, np.int32)
        reads = np.flatnonzero(loss_mask[1:]).astype(np.int32)
        return cls(tokens[: reads[-1] + 1], reads, tokens[reads + 1])

    @classmethod
    def from_prompt_and_answer(cls, prompt: Sequence[int], answer: Sequence[int]) -> "TokenSequence":
        return cls.from_loss_mask([*prompt, *answer], [False] * len(prompt) + [True] * len(answer))

    @classmethod
    def from_scored_ids(cls, ids: Sequence[int], segments: Sequence[int] = ()) -> "TokenSequence":
        return cls(np.array(ids, np.int32), np.array([len(ids) - 1], np.int32), np.array(segments, np.int32))

    @property
    def sort_key(self) -> bytes:
        """Sorting by this puts the sequences that share a beginning next to each other."""
        return self.ids.tobytes()

    def count_shared_prefix(self, other: "TokenSequence") -> int:
        length = min(len(self.ids), len(other.ids))
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Example:
    """A record as token ids. It is never split between micro-batches."""

    sequences: list[TokenSequence]
    pairs: list[tuple[int, int]] = field(default_factory=list)  # (winner, loser) indexes into `sequences`
    best: list[int] = field(default_factory=list)  # the sequences that are fit to imitate
    number: int = 0  # tells it from the run's other examples
    extra: dict[str, Any] = field(default_factory=dict)  # a method's own notes

    @cached_property
    def max_length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    @cached_property
    def size(self) -> int:
        """The tokens of its tree."""
        sequences = sorted(self.sequences, key=lambda sequence: sequence.sort_key)
        return sum(len(sequence.ids) for sequence in sequences) - sum(
            a.count_shared_prefix(b) for a, b in pairwise(sequences)
        )


def split_micro_batches(examples: Sequence[Example], max_tokens: int, shared: bool = True) -> Iterator[list[Example]]:
    """Groups of at most `tokens` tokens to compute, as one tree or as padded rows. A larger example is by itself."""
    group: list[Example] = []
    used = 0
    for example in sorted(
        examples, key=lambda example: example.sequences[0].sort_key if shared else -example.max_length
    ):
        size = added = example.size if shared else len(example.sequences) * example.max_length
        if group and shared:
            added -= example.sequences[0].count_shared_prefix(group[-1].sequences[0])
        elif group:
            added = len(example.sequences) * group[0].max_length
        too_padded = not shared and group and example.max_length < MIN_ROW_FILL * group[0].max_length
        if group and (used + added > max_tokens or too_padded):
            yield group
            group, used, added = [], 0, size
        group.append(example)
        used += added
    if group:
        yield group


class Pack:
    """The tree of some examples' sequences. Its nodes are in depth-first order, so a subtree is a range of them."""

    def __init__(self, examples: Sequence[Example], device: torch.device, weight: float = 1.0) -> None:
        self.device = device
        self.weight = weight  # of its loss: 0 for a pack that only keeps a rank in step with the others
        self.sequences = [sequence for example in examples for sequence in example.sequences]
        self.sequence_counts = [len(example.sequences) for example in examples]
        self.lengths = [len(sequence.reads) for sequence in self.sequences]
        paths: dict[TokenSequence, np.ndarray] = {}
        capacity = sum(len(sequence.ids) for sequence in self.sequences)
        ids, positions, ends = np.empty((3, capacity), np.int64)
        size, previous = 0, None
        for sequence in sorted(self.sequences, key=lambda sequence: sequence.sort_key):
            common = paths[previous][: sequence.count_shared_prefix(previous)] if previous else np.empty(0, np.int64)
            start, size = size, size + len(sequence.ids) - len(common)
            path = paths[sequence] = np.concatenate([common, np.arange(start, size)])
            ids[path], positions[path], ends[path] = sequence.ids, np.arange(len(path)), size
            previous = sequence
        self.paths = list(paths.values())  # each sequence's nodes
        self.ids, self.positions = ids[:size], positions[:size]
        self.ends = ends[:size]  # node k is on the way to node q when k <= q < ends[k]
        # The nodes that are read, each once, and for every read of every sequence its index among them.
        self.nodes, self.rows = np.unique(
            np.concatenate([paths[t][t.reads] for t in self.sequences]), return_inverse=True
        )

    def to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)

    @cached_property
    def labels(self) -> Tensor:
        return self.to_tensor(np.concatenate([sequence.labels for sequence in self.sequences]))

    def sum_per_sequence(self, values: Tensor) -> Tensor:
        """One value per read -> one sum per sequence."""
        return sum_segments(values, self.lengths)

    def sum_per_example(self, values: Tensor) -> Tensor:
        """One value per sequence -> one sum per example."""
        return sum_segments(values, self.sequence_counts)


def sum_segments(values: Tensor, lengths: list[int]) -> Tensor:
    """The sum of each of the consecutive runs of `values` that have these lengths."""
    return torch.stack([part.sum() for part in values.split(lengths)])
