"""What the scheduler asks of a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inference.llm.adapters import Adapter
from inference.sampling import Draw, SampledToken

BLOCK = 16  # tokens in a block of the KV cache
Output = np.ndarray | SampledToken  # of one position: its logits, or the token that a `Draw` sampled from them
Outputs = np.ndarray | Sequence[Output]


@dataclass(slots=True)
class Segment:
    """The next tokens of one sequence."""

    tokens: list[int]
    start: int  # the position of the first; all before it is in the cache
    blocks: list[int]  # where the sequence's keys and values are, these tokens' included
    outputs: int  # logits are requested after this many of the last tokens
    adapter: Adapter | None = None
    state: dict[str, Any] = field(default_factory=dict)  # the runner's own; lasts as long as the blocks
    slot: int = 0  # where the sequence's recurrent state is, after `start` tokens
    snapshots: dict[int, int] = field(default_factory=dict)  # length -> the slot that gets the state at that length
    length: int = 0  # of the whole sequence so far, where that is more than `end`
    draws: Sequence[Draw] = ()  # one for each output, to be sampled on the device; or none, for the logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Runner(ABC):
    blocks: int  # in the cache
    max_rows: int  # tokens in one step
    row_cost: float  # the time that one more token adds to a step, as a share of a step with one token
    shares_prefixes = True  # a sequence can go on from what another has computed
    state_slots = 0  # recurrent states that it has room for; 0 for a model of attention layers alone
    short_context = sys.maxsize  # LongRoPE: all positions of a sequence that is longer than this are rotated otherwise
    samples_on_device = False  # `compute_outputs` carries out `Segment.draws`

    @abstractmethod
    def forward(self, segments: list[Segment]) -> np.ndarray:
        """Float32 logits [outputs of all segments, vocabulary], valid until the next call."""

    def compute_outputs(self, segments: list[Segment]) -> Outputs:
        """Return an `Output` for each output position of the segments, in order."""
        return self.forward(segments)

    def copy_block(self, source: int, target: int) -> None:
        raise NotImplementedError

    def copy_state(self, source: int, target: int) -> None:
        raise NotImplementedError


def count_blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


def get_layer_window(config: Any, layer: int) -> int | None:
    """How many tokens back a layer looks, itself included. None: all."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None


def get_output_rows(segments: list[Segment]) -> list[int]:
    """Which of the segments' tokens, laid end to end, need logits."""
    rows: list[int] = []
    end = 0
    for segment in segments:
        end += len(segment.tokens)
        rows += range(end - segment.outputs, end)
    return rows
