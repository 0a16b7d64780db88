"""What a decoder computes, as a list of residual branches that `runners/decoder.py` turns into kernel calls.

Weights are named by the modules and parameters of the model's transformers skeleton, which holds no data.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from inference.llm.kernels.recurrent import StateShape
from inference.llm.kernels.rows import Activation

Module: TypeAlias = Any
Parameter: TypeAlias = Any


class UnsupportedArchitectureError(Exception):
    """The fused kernels cannot compute this model. The message says why."""


@dataclass(frozen=True)
class Norm:
    """RMS normalization, times `(weight + offset) * scale`. No weight is a weight of 1."""

    weight: Parameter | None
    epsilon: float
    offset: float = 0
    scale: float = 1


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding, of twice as many channels as it has frequencies."""

    frequencies: np.ndarray
    amplitude: float = 1
    long_frequencies: np.ndarray | None = None  # LongRoPE's, for a sequence of more than `short_context` tokens
    short_context: int = sys.maxsize
    query_growth: tuple[float, int] = (0, 1)  # (beta, n): queries are scaled by 1 + beta ln(1 + position // n)

    def compute_angles(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For each row: the cosines, the sines, and the factor of its queries."""
        frequencies, (beta, period) = self.frequencies, self.query_growth
        if self.long_frequencies is not None:
            frequencies = np.where(lengths[:, None] > self.short_context, self.long_frequencies, frequencies)
        angles = positions[:, None].astype(np.float32) * frequencies
        growth = 1 + beta * np.log1p(positions[:, None] // period)
        return np.hstack([np.cos(angles) * self.amplitude, np.sin(angles) * self.amplitude, growth])


NO_ROPE = Rope(np.zeros(0, np.float32))


@dataclass(frozen=True, eq=False)
class Attention:
    projections: tuple[Module, ...]  # side by side they give queries, keys and values, or keys that are also the values
    output: Module
    queries: int  # heads
    keys: int
    size: int
    scale: float
    rope: Rope
    window: int | None = None  # how many tokens back it looks, itself included
    norms: tuple[Norm, ...] = ()  # of each query head, and of each key head
    normalized_values: bool = False
    gated: bool = False  # each query is followed by a sigmoid gate for its head's output
    sinks: Parameter | None = None
    cache_of: "Attention | None" = None  # an earlier layer whose keys and values it uses, having none itself


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """LFM2's: output(C * convolution(B * x))."""

    projection: Module
    convolution: Module
    output: Module


@dataclass(frozen=True, eq=False)
class LinearAttention:
    """A convolution, then a recurrence over a matrix for each head, then a gated norm."""

    convolution: Module
    shape: StateShape
    log_decay: Parameter
    step_bias: Parameter
    norm: Norm
    output: Module


@dataclass(frozen=True, eq=False)
class GatedDeltaNet(LinearAttention):
    projections: tuple[Module, Module]  # of queries, keys and values; of the gate
    controls: tuple[Module, Module]  # of the step; of the strength of each write


@dataclass(frozen=True, eq=False)
class Mamba2(LinearAttention):
    projection: Module  # of the gate, the values, keys and queries, and the step
    skip: Parameter


@dataclass(frozen=True, eq=False)
class FeedForward:
    projections: tuple[Module, ...]  # side by side they give the gate, then what it multiplies
    output: Module
    activation: Activation
    layer_input: int | None = None  # The gate multiplies this layer's part of `Decoder.layer_inputs` instead.


@dataclass(frozen=True, eq=False)
class Experts:
    router: Module
    stacks: Module  # holds gate_up_proj and down_proj, each stacked over the experts
    active: int
    activation: Activation
    renormalize: bool = True  # the chosen experts' weights add up to 1
    router_norm: Norm | None = None  # The router reads the residual stream through this, not the experts' input.
    scales: Parameter | None = None  # of each expert's output


@dataclass(frozen=True, eq=False)
class Branch:
    """sigmoid(gate(x)) * scale * post_norm(the sum of its parts at x), with x = norm(input)."""

    parts: "tuple[Part, ...]"
    norm: Norm | None = None
    post_norm: Norm | None = None
    scale: float = 1
    gate: Module | None = None
    rescale: Parameter | None = None  # of the residual stream, once the branch has been added to it


Part = Attention | ShortConvolution | GatedDeltaNet | Mamba2 | FeedForward | Experts | Branch


@dataclass(frozen=True)
class LayerInputs:
    """Gemma 4's: (norm(projection(embedding)) + table(token)) / sqrt(2) gives each layer a vector of its own."""

    table: Module
    projection: Module
    norm: Norm
    width: int  # for one layer


@dataclass
class Decoder:
    skeleton: Module
    branches: list[Branch]
    norm: Norm
    embedding_scale: float = 1
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None
    parts: list[Part] = field(init=False)  # of all branches, in order

    def __post_init__(self) -> None:
        self.parts = [part for branch in self.branches for part in _flatten(branch)]

    @property
    def cached_numbers(self) -> int:
        """Keys and values, for one token."""
        return sum(2 * part.keys * part.size for part in self.attention if not part.cache_of)

    @property
    def state_numbers(self) -> int:
        """Recurrent state, for one sequence."""
        convolutions = [p.convolution.weight for p in self.parts if isinstance(p, ShortConvolution | LinearAttention)]
        matrices = [p.shape.key_size * p.shape.values for p in self.parts if isinstance(p, LinearAttention)]
        return sum(len(weight) * (weight.shape[2] - 1) for weight in convolutions) + sum(matrices)

    @property
    def attention(self) -> list[Attention]:
        return [part for part in self.parts if isinstance(part, Attention)]


def _flatten(part: Part) -> Iterator[Part]:
    yield part
    for inner in part.parts if isinstance(part, Branch) else ():
        yield from _flatten(inner)
