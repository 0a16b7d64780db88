"""Quantizing weights, a panel to a task. Each lane of a vector is one of the panel's output channels."""

from itertools import pairwise
from typing import Any

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.formats import GROUP, INT4, INT8, MXFP4, NF4, PANEL, WEIGHT_LENGTH, Scheme
from inference.llm.kernels.language import (
    F32,
    I8,
    I32,
    Bytes,
    Floats,
    Pointer,
    Value,
    Variable,
    absolute,
    as_value,
    clamp,
    fma,
    loop,
    maximum,
    minimum,
    reciprocal,
    round_to_nearest,
    select,
    sqrt,
    vector,
)

_INT4_REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.7, 9.2)  # the levels at which a group's largest weight is tried


def _get_sizes(a: Any) -> dict[str, Any]:
    groups = a.tasks * a.groups
    packed = {"codes": groups * a.scheme.group_bytes, "scales": groups * PANEL, "units": a.tasks * PANEL}
    return packed | {"weights": groups * GROUP * PANEL, "importance": a.groups * GROUP}


@kernel(_get_sizes)
def pack_panel(
    panel: Value,
    weights: Floats,
    importance: Floats,
    groups: Value,
    codes: Bytes,
    scales: Bytes,
    units: Floats,
    *,
    scheme: Scheme,
) -> None:
    """`weights` is [panel, input, channel]. A unit is NaN if a weight of its channel is not finite."""
    weights += panel * groups * (GROUP * PANEL)
    widest, nan_accumulator = Variable(1e-18, vector(F32)), Variable(0.0, vector(F32))
    with loop(0, groups) as group:
        widest.value = maximum(absolute(_compute_step_size(scheme, weights, group, groups)), widest.value)
        with loop(group * GROUP, (group + 1) * GROUP) as i:
            nan_accumulator.value += weights.load(i * PANEL) * 0.0
    unit = widest.value * (1 / 64 if scheme == MXFP4 else 1 / 127)  # MXFP4's scales stay powers of two.
    units[panel * PANEL] = unit + nan_accumulator.value
    with loop(0, groups) as group:
        group_weights, group_index = weights + group * (GROUP * PANEL), panel * groups + group
        exact = _compute_step_size(scheme, weights, group, groups) / unit
        if scheme == INT4:
            scale = _search_int4_scale(group_weights, importance + group * GROUP, exact, unit)
        else:
            scale = round_to_nearest(exact)
            scale = clamp(select(scale < exact, scale + 1.0, scale) if scheme == INT8 else scale, 1.0, 127.0)
        scales[group_index * PANEL] = scale.convert("fptosi", I8)
        _encode(scheme, group_weights, reciprocal(scale * unit), (codes + group_index * scheme.group_bytes).to(I32))


def _compute_step_size(scheme: Scheme, weights: Pointer, group: Value, groups: Value) -> Value:
    """What one level would be worth in this group, if its scale did not have to be a multiple of the unit."""
    first, end = group, group + 1
    if scheme == NF4:  # One scale for 64 weights as in bitsandbytes, so a QLoRA adapter meets the base that it knows.
        first, end = group & -2, minimum((group & -2) + 2, groups)
    low, high = Variable(0.0, vector(F32)), Variable(0.0, vector(F32))
    squares = [Variable(0.0, vector(F32)) for _ in range(2)]  # of the two lanes that `formats` describes
    with loop(first * GROUP, end * GROUP, 4) as i:
        for j in range(4):
            weight = weights.load((i + j) * PANEL)
            low.value, high.value = minimum(weight, low.value), maximum(weight, high.value)
            squares[j // 2].value = fma(weight, weight, squares[j // 2].value)
    size = maximum(high.value, low.value * -1.0)
    if scheme == INT8:
        return maximum(size * (1 / 127), sqrt(maximum(squares[0].value, squares[1].value)) * (1 / WEIGHT_LENGTH))
    if scheme == INT4:  # Levels run from -8 to 7, so a scale's sign turns the longer side to the largest weight.
        return select(high.value.equals(size), high.value, low.value) * (-1 / _INT4_REACHES[0])
    if scheme == MXFP4:  # The power of two that puts the largest weight between 8 and 16.
        return (size.cast_bits(vector(I32)) & 0x7F800000).cast_bits(vector(F32)) * (1 / 8)
    return size * (1 / 127)


def _search_int4_scale(weights: Pointer, importance: Pointer, exact: Value, unit: Value) -> Value:
    """The one of several tries with the least squared error, each input weighted by its importance."""
    candidates = [round_to_nearest(exact * (_INT4_REACHES[0] / reach)) for reach in _INT4_REACHES]
    candidates = [select(scale.equals(0.0), as_value(1.0, scale.type), scale) for scale in candidates]
    factors, errors = (
        [reciprocal(scale * unit) for scale in candidates],
        [Variable(0.0, vector(F32)) for _ in candidates],
    )
    with loop(0, GROUP) as i:
        for factor, error in zip(factors, errors, strict=True):
            level = weights.load(i * PANEL) * factor
            missed = clamp(round_to_nearest(level), -8.0, 7.0) - level
            error.value = fma(missed * missed, importance[i], error.value)
    (best, min_loss), *others = ((s, error.value * s * s) for s, error in zip(candidates, errors, strict=True))
    for scale, loss in others:
        best, min_loss = select(loss < min_loss, scale, best), minimum(loss, min_loss)
    return best


def _encode(scheme: Scheme, weights: Pointer, factor: Value, words: Pointer) -> None:
    """A word holds four inputs of a channel; with four bits, the next four are in the bytes' upper halves."""
    inputs = 32 // scheme.bits
    with loop(0, GROUP // inputs) as word:
        packed = as_value(0, vector(I32))
        for i in range(inputs):
            level = weights.load((word * inputs + i) * PANEL) * factor
            if scheme.levels:
                code = as_value(0, vector(I32))
                for below, above in pairwise(scheme.levels):
                    code += (level > (below + above) / 2).convert("zext", I32)
            else:
                code = clamp(round_to_nearest(level) + float(scheme.zero), 0.0, 2.0**scheme.bits - 1).convert(
                    "fptosi", I32
                )
            packed |= code << (i % 4 * 8 + i // 4 * 4)
        words[word * PANEL] = packed
