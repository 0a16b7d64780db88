"""Layers that carry a state from token to token. A task takes some channels of one sequence through its new tokens.

`sequences` holds each sequence's state slot and its span of `order`, which lists its rows in time. `snapshots[row]` is
the slot that gets a copy of the state after that row, or -1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.formats import GROUP, Scheme
from inference.llm.kernels.language import (
    F32,
    LANES,
    ByteRows,
    FloatRows,
    Floats,
    Grid,
    Integers,
    Pointer,
    Real,
    Value,
    Variable,
    as_value,
    emit_if,
    exp,
    fma,
    loop,
    reciprocal,
    sigmoid,
    silu,
    softplus,
    sqrt,
    vector,
)
from inference.llm.kernels.rows import compute_inverse_rms, get_result_sizes, pack_row, sum_of_squares

SEQUENCE_WORDS = 3
CHANNELS = GROUP  # of a convolution, in one task


@dataclass(frozen=True)
class StateShape:
    """A matrix [key size, value size] for each value head. Several value heads may share a key head."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def strip(self) -> int:
        """Columns are independent. So many are one task, and stay in the first-level cache."""
        return next(width for width in (64, 32, LANES) if self.value_size % width == 0)

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size


def _get_sequence_sizes(a: Any) -> dict[str, Any]:
    return {"sequences": a.rows * SEQUENCE_WORDS} | dict.fromkeys(("order", "positions", "snapshots"), a.rows)


@contextmanager
def _iterate_sequence_rows(
    sequence: Pointer, order: Pointer, positions: Pointer, snapshots: Pointer, states: Grid, offset: Value, size: int
) -> Iterator[tuple[Value, Pointer]]:
    """Loops over a sequence's rows, with the `size` floats of its state at `offset`."""
    state = states[sequence[0]] + offset
    with emit_if(positions[order[sequence[1]]].equals(0)), loop(0, size, LANES) as i:
        state[i] = as_value(0.0, vector(F32))
    with loop(sequence[1], sequence[2]) as time:
        row = order[time]
        yield row, state
        with emit_if(snapshots[row] >= 0), loop(0, size, LANES) as i:
            (states[snapshots[row]] + offset)[i] = state.load(i)


def _get_convolve_sizes(a: Any) -> dict[str, Any]:
    rows = {"inputs": (a.rows, a.width * (3 if a.gated else 1)), "outputs": (a.rows, a.width)}
    return _get_sequence_sizes(a) | rows | {"states": (1, a.width * (a.taps - 1)), "filters": (a.taps + 1, a.width)}


@kernel(_get_convolve_sizes)
def convolve(
    task: Value,
    sequences: Integers,
    order: Integers,
    positions: Integers,
    snapshots: Integers,
    states: FloatRows,
    inputs: FloatRows,
    filters: FloatRows,
    outputs: FloatRows,
    width: Value,
    *,
    taps: int,
    gated: bool,
) -> None:
    """A causal depthwise convolution. `filters` holds the taps, oldest first, and then the bias.

    It gives silu(conv(x)); or, gated as in LFM2, C * conv(B * x) of inputs that hold B, C and x.
    """
    sequence, column = sequences + task // (width // CHANNELS) * SEQUENCE_WORDS, task % (width // CHANNELS) * CHANNELS
    *weights, bias = (filters[tap].load(column, CHANNELS) for tap in range(taps + 1))
    channel_state = states, column * (taps - 1), CHANNELS * (taps - 1)
    with _iterate_sequence_rows(sequence, order, positions, snapshots, *channel_state) as (row, state):
        new = inputs[row].load(column, CHANNELS)
        if gated:
            new *= inputs[row].load(width * 2 + column, CHANNELS)
        window = [*(state.load(tap * CHANNELS, CHANNELS) for tap in range(taps - 1)), new]
        value = bias
        for tap_input, weight in zip(window, weights, strict=True):
            value = fma(tap_input, weight, value)
        for tap, retained_input in enumerate(window[1:]):
            state[tap * CHANNELS] = retained_input
        outputs[row][column] = value * inputs[row].load(width + column, CHANNELS) if gated else silu(value)


def _get_scan_sizes(a: Any) -> dict[str, Any]:
    shape, heads = a.shape, a.shape.value_heads
    widths = {"queries": shape.keys, "keys": shape.keys, "values": shape.values, "outputs": shape.values}
    widths |= {"steps": heads, "strengths": heads * a.delta_rule}
    rows = {name: width and (a.rows, width) for name, width in widths.items()}
    return _get_sequence_sizes(a) | rows | {"states": (1, shape.key_size * shape.values), "constants": (3, heads)}


@kernel(_get_scan_sizes)
def scan(
    task: Value,
    sequences: Integers,
    order: Integers,
    positions: Integers,
    snapshots: Integers,
    states: FloatRows,
    queries: FloatRows,
    keys: FloatRows,
    values: FloatRows,
    steps: FloatRows,
    strengths: FloatRows,
    constants: FloatRows,
    outputs: FloatRows,
    *,
    shape: StateShape,
    delta_rule: bool,
) -> None:
    """Linear attention: S = decay * S + k u', and the output is S' q. `constants` holds A, dt_bias and D of each head,
    and decay = exp(-A dt) with dt = softplus(step + dt_bias).

    Mamba-2 (Dao and Gu 2024) writes u = dt v, and adds D v to the output. The gated delta rule (Yang et al. 2024) has
    q and k of length 1, and writes u = sigmoid(strength) (v - decay * S' k).
    """
    strips, size, columns = shape.values // shape.strip, shape.key_size, range(0, shape.strip, LANES)
    sequence, first = sequences + task // strips * SEQUENCE_WORDS, task % strips * shape.strip
    head = first // shape.value_size
    key_offset = head // (shape.value_heads // shape.key_heads) * size
    with _iterate_sequence_rows(sequence, order, positions, snapshots, states, first * size, size * shape.strip) as (
        row,
        state,
    ):
        query, key = queries[row] + key_offset, keys[row] + key_offset
        step = softplus(steps[row][head] + constants[1][head])
        decay = exp(step * constants[0][head] * -1.0)
        new = [values[row].load(first + column) for column in columns]
        if delta_rule:
            query_factor, key_factor = (reciprocal(sqrt(sum_of_squares(part, size) + 1e-6)) for part in (query, key))
            recalled = [[Variable(0.0, vector(F32)) for _ in range(2)] for _ in columns]  # two chains of additions
            with loop(0, size, 2) as i:
                for column, chains in zip(columns, recalled, strict=True):
                    for j, chain in enumerate(chains):
                        chain.value = fma(state.load((i + j) * shape.strip + column), key[i + j], chain.value)
            strength = sigmoid(strengths[row][head]) * key_factor
            errors = [v - (a.value + b.value) * (decay * key_factor) for v, (a, b) in zip(new, recalled, strict=True)]
            written, sums = [error * strength for error in errors], [Variable(0.0, vector(F32)) for _ in columns]
        else:
            written, sums = [v * step for v in new], [Variable(v * constants[2][head]) for v in new]
        with loop(0, size) as i:
            for column, update, accumulator in zip(columns, written, sums, strict=True):
                address = state + (i * shape.strip + column)
                address[0] = entry = fma(update, key[i], address.load() * decay)
                accumulator.value = fma(entry, query[i], accumulator.value)
        for column, accumulator in zip(columns, sums, strict=True):
            outputs[row][first + column] = (
                accumulator.value * (query_factor * size**-0.5) if delta_rule else accumulator.value
            )


@kernel(lambda a: {"gates": (a.rows, a.width), "weight": a.width} | get_result_sizes(a, a.width))
def gated_norm(
    row: Value,
    gates: FloatRows,
    weight: Floats,
    epsilon: Real,
    size: Value,
    floats: FloatRows,
    packed: ByteRows,
    width: Value,
    *,
    gate_first: bool,
    scheme: Scheme,
) -> None:
    """RMS normalization in place of each `size` columns, which are multiplied by silu(gate) before or after it."""
    with loop(0, width // size) as part:
        values, part_gates, part_weight = (start + part * size for start in (floats[row], gates[row], weight))
        if gate_first:
            with loop(0, size, LANES) as column:
                values[column] = values.load(column) * silu(part_gates.load(column))
        factor = compute_inverse_rms(values, size, epsilon)
        with loop(0, size, LANES) as column:
            value = values.load(column) * factor * part_weight.load(column)
            values[column] = value if gate_first else value * silu(part_gates.load(column))
    pack_row(floats[row], packed[row], width, scheme)
