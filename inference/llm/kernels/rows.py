"""The work between linear layers, a row to a task. Most kernels also quantize their result for the layer after them."""

from typing import Any, Literal

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.dots import create_dots
from inference.llm.kernels.formats import ACTIVATION_LENGTH, GROUP, INT8, PACKED_GROUP, STEPS, Scheme
from inference.llm.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    ROUNDER,
    ByteRows,
    FloatRows,
    Floats,
    Pointer,
    Real,
    Value,
    Variable,
    absolute,
    clamp,
    exp,
    fma,
    loop,
    maximum,
    minimum,
    reciprocal,
    reduce_max,
    reduce_sum,
    select,
    sigmoid,
    silu,
    sqrt,
    vector,
)

Activation = Literal["silu", "gelu_pytorch_tanh", "clamped_swiglu"]


def get_result_sizes(a: Any, width: int) -> dict[str, Any]:
    """Of the `floats` and `packed` that a kernel fills."""
    return {"floats": (a.rows, width), "packed": (a.rows, INT8.count_input_bytes(width))}


def pack_row(floats: Pointer, packed: Pointer, width: Value, scheme: Scheme) -> None:
    """Quantizes a row of activations, if the scheme multiplies integers."""
    if not scheme.quantized:
        return
    with loop(0, width // GROUP) as group:
        values, address = floats.load(group * GROUP, GROUP), packed + group * PACKED_GROUP
        sizes = absolute(values)
        # Two activations times two weight bytes of up to 255 must not saturate 16 bits.
        scale = reduce_max(_sum_pairs(sizes) if scheme.zero == 128 else sizes) * (1 / 127)
        if scheme == INT8:
            scale = maximum(scale, sqrt(reduce_max(_sum_lanes(values * values))) * (1 / ACTIVATION_LENGTH))
        rounded = fma(values, reciprocal(maximum(scale, 1e-18)), ROUNDER)
        address[0] = rounded.cast_bits(vector(I32, GROUP)).convert("trunc", I8)
        address.to(F32)[STEPS] = scale
        correction = (_sum_lanes(rounded - ROUNDER) * float(-scheme.zero)).convert("fptosi", I32)
        narrow = create_dots(scheme).narrow
        address.to(I32)[STEPS + 1] = correction.convert("trunc", I16) if narrow else correction[0] + correction[1]


def _sum_pairs(values: Value) -> Value:
    count = values.type.count
    return values.shuffle(range(0, count, 2)) + values.shuffle(range(1, count, 2))


def _sum_lanes(values: Value) -> Value:
    """The sums of a group's two lanes."""
    while (half := values.type.count // 2) >= 4:
        values = values.shuffle(range(half)) + values.shuffle(range(half, 2 * half))
    return _sum_pairs(values)


def sum_of_squares(row: Pointer, width: Value | int) -> Value:
    squares = Variable(0.0, vector(F32))
    with loop(0, width, LANES) as column:
        squares.value = fma(row.load(column), row.load(column), squares.value)
    return reduce_sum(squares.value)


def compute_inverse_rms(row: Pointer, width: Value, epsilon: Value) -> Value:
    return reciprocal(sqrt(sum_of_squares(row, width) / width.convert("sitofp", F32) + epsilon))


@kernel(lambda a: get_result_sizes(a, a.width))
def quantize(row: Value, floats: FloatRows, packed: ByteRows, width: Value, *, scheme: Scheme) -> None:
    pack_row(floats[row], packed[row], width, scheme)


@kernel(lambda a: {"source": (a.rows, a.width), "weight": a.width} | get_result_sizes(a, a.width))
def rms_norm(
    row: Value,
    source: FloatRows,
    weight: Floats,
    epsilon: Real,
    floats: FloatRows,
    packed: ByteRows,
    width: Value,
    *,
    scheme: Scheme,
) -> None:
    factor = compute_inverse_rms(source[row], width, epsilon)
    with loop(0, width, LANES) as column:
        floats[row][column] = source[row].load(column) * factor * weight.load(column)
    pack_row(floats[row], packed[row], width, scheme)


def _get_add_sizes(a: Any) -> dict[str, Any]:
    rows = {"branch": (a.tasks, a.width), "target": (a.tasks, a.width)}
    return rows | {"weight": a.width, "gate": (a.tasks, 1) if a.gated else 0}


@kernel(_get_add_sizes)
def add_branch(
    row: Value,
    branch: FloatRows,
    weight: Floats,
    epsilon: Real,
    gate: FloatRows,
    target: FloatRows,
    accumulate: Value,
    rescale: Real,
    width: Value,
    *,
    normalized: bool,
    gated: bool,
) -> None:
    """target = (target + branch * weight) * rescale, where the branch may be normalized and times sigmoid(gate)."""
    factors = [compute_inverse_rms(branch[row], width, epsilon)] if normalized else []
    factors += [sigmoid(gate[row][0])] if gated else []
    with loop(0, width, LANES) as column:
        value = branch[row].load(column) * weight.load(column)
        for factor in factors:
            value *= factor
        target[row][column] = select(accumulate > 0, value + target[row].load(column), value) * rescale


def _get_activate_sizes(a: Any) -> dict[str, Any]:
    interleaved = a.function == "clamped_swiglu"
    inputs = {"gates": (a.rows, a.width * (1 + interleaved)), "ups": 0 if interleaved else (a.rows, a.width)}
    return inputs | get_result_sizes(a, a.width)


@kernel(_get_activate_sizes)
def activate(
    row: Value,
    gates: FloatRows,
    ups: FloatRows,
    alpha: Real,
    limit: Real,
    floats: FloatRows,
    packed: ByteRows,
    width: Value,
    *,
    function: Activation,
    scheme: Scheme,
) -> None:
    """function(gate) * up. gpt-oss's clamped SwiGLU, which alone takes `alpha` and `limit`, has the two interleaved."""
    with loop(0, width, LANES) as column:
        if function == "clamped_swiglu":
            both = gates[row].load(column * 2, 2 * LANES)
            gate, up = minimum(both.shuffle(range(0, 2 * LANES, 2)), limit), both.shuffle(range(1, 2 * LANES, 2))
            value = gate * sigmoid(gate * alpha) * (clamp(up, limit * -1.0, limit) + 1.0)
        else:
            gate = gates[row].load(column)
            value = (silu(gate) if function == "silu" else _apply_gelu(gate)) * ups[row].load(column)
        floats[row][column] = value
    pack_row(floats[row], packed[row], width, scheme)


def _apply_gelu(value: Value) -> Value:
    """The tanh approximation, by (1 + tanh z) / 2 = sigmoid(2 z)."""
    return value / (exp(fma(value * value, 0.044715, 1.0) * value * -1.5957691216057308) + 1.0)


@kernel(lambda a: {"logits": (a.rows, a.width)})
def soft_cap(row: Value, logits: FloatRows, cap: Real, width: Value) -> None:
    """cap * tanh(logit / cap)"""
    with loop(0, width, LANES) as column:
        logits[row][column] = fma(sigmoid(logits[row].load(column) * (reciprocal(cap) * 2.0)), 2.0, -1.0) * cap
