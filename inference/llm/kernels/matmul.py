"""Linear layers. A task multiplies a run of rows by one panel of weights, so that each weight is read from memory once.

A matrix may stack several experts. Rows are then sorted by expert, and each expert that has any is one run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.dots import Dots, create_dots
from inference.llm.kernels.formats import BFLOAT16, GROUP, PACKED_GROUP, PANEL, STEPS, Scheme
from inference.llm.kernels.language import (
    F32,
    I32,
    I64,
    ByteRows,
    Bytes,
    FloatRows,
    Floats,
    Integers,
    Pointer,
    Value,
    Variable,
    as_value,
    concatenate,
    emit_if,
    fma,
    loop,
    minimum,
    select,
    vector,
)
from inference.llm.kernels.targets import compiling_for

RUN_WORDS = 3  # the expert, its first row, and how many rows it has
_LINE = 64
_AHEAD = 2048  # bytes


def _get_linear_sizes(a: Any) -> dict[str, Any]:
    return {
        "codes": a.tasks * a.groups * a.scheme.group_bytes,
        "scales": a.tasks * a.groups * PANEL * a.scheme.quantized,
        "units": a.tasks * PANEL,
        "bias": a.tasks * PANEL,
        "runs": a.rows * RUN_WORDS,
        "sources": len(a.outputs),
        "inputs": (1, a.scheme.count_input_bytes(a.groups * GROUP)),
        "outputs": (len(a.sources), a.panels * PANEL),
    }


@kernel(_get_linear_sizes)
def linear(
    task: Value,
    codes: Bytes,
    scales: Bytes,
    units: Floats,
    bias: Floats,
    groups: Value,
    panels: Value,
    runs: Integers,
    sources: Integers,
    inputs: ByteRows,
    outputs: FloatRows,
    accumulate: Value,
    *,
    scheme: Scheme,
) -> None:
    """Output row `i` is made from input row `sources[i]`, which is quantized if the weights are, and else floats."""
    run, column = runs + task // panels * RUN_WORDS, task % panels * PANEL
    panel, first, end = run[0] * panels + task % panels, Variable(run[1], I64), run[1] + run[2]
    codes, scales = codes + panel * groups * scheme.group_bytes, scales + panel * groups * PANEL
    multiply: Callable[..., list[Value]]
    if scheme.quantized:
        dots = create_dots(scheme)
        max_rows, multiply = dots.rows, partial(_multiply_integer_tile, dots, scales)
    else:
        max_rows, multiply = min(8, compiling_for.get().accumulators - 1), _multiply_float_tile
    tiles = (run[2] + (max_rows - 1)) // max_rows
    # Fetching from memory is spread over all the tiles: while they work on this panel, the next one arrives.
    pace = as_value(_LINE) // minimum(tiles, _LINE)
    ahead = Variable(select(tiles > 1, groups * scheme.group_bytes, _AHEAD))

    def prefetch(size: int) -> None:
        with loop(0, pace * (size // _LINE), _LINE) as offset:
            (codes + ahead.value + offset).prefetch()
        ahead.value += pace * (size // _LINE)

    with loop(0, tiles) as tile:
        height = (end - first.value) // (tiles - tile)
        for count in range(1, max_rows + 1):
            with emit_if(height.equals(count)):
                rows = [first.value + i for i in range(count)]
                sums = multiply(scheme, codes, groups, [inputs[sources[row]] for row in rows], prefetch)
                for row, value in zip(rows, sums, strict=True):
                    address = outputs[row] + column
                    value = fma(value, units.load(panel * PANEL), bias.load(panel * PANEL))
                    with emit_if(accumulate > 0):
                        address[0] = value + address.load()
                    with emit_if(accumulate.equals(0)):
                        address[0] = value
        first.value += height


def _multiply_integer_tile(
    dots: Dots,
    scales: Pointer,
    scheme: Scheme,
    codes: Pointer,
    groups: Value,
    rows: list[Pointer],
    prefetch: Callable[[int], None],
) -> list[Value]:
    columns = range(0, PANEL, dots.lanes)
    totals = [[Variable(0.0, vector(F32, dots.lanes)) for _ in columns] for _ in rows]
    with loop(0, groups) as group:
        prefetch(scheme.group_bytes)
        (scales + group * PANEL + _AHEAD // 4).prefetch()
        weights = codes + group * scheme.group_bytes
        inputs = [(row + group * PACKED_GROUP).to(I32) for row in rows]
        sums = [[dots.start(words[STEPS + 1]) for _ in columns] for words in inputs]
        for step in range(STEPS):
            loaded = [dots.decode_weights(_load_codes(dots, weights + column * 4, step)) for column in columns]
            for words, row in zip(inputs, sums, strict=True):
                four_inputs = words[step]  # Loaded once: LLVM merges no loads across `in_register`.
                row[:] = [dots.add(accumulator, w, four_inputs) for accumulator, w in zip(row, loaded, strict=True)]
        scalers = [dots.make_scaler(scales.load(group * PANEL + column, dots.lanes)) for column in columns]
        for words, row, row_totals in zip(inputs, sums, totals, strict=True):
            for scale, finished, accumulator in zip(scalers, row, row_totals, strict=True):
                accumulator.value = fma(scale(finished), words.to(F32)[STEPS], accumulator.value)
    return [concatenate([accumulator.value for accumulator in row]) for row in totals]


def _load_codes(dots: Dots, group: Pointer, step: int) -> Value:
    """With four bits, a byte holds the weights of two steps."""
    if dots.scheme.bits == 8:
        return group.load(step * PANEL * 4, dots.lanes * 4)
    both = group.load(step // 2 * PANEL * 4, dots.lanes * 4)
    return both >> 4 if step % 2 else both & 15


def _multiply_float_tile(
    scheme: Scheme, codes: Pointer, groups: Value, rows: list[Pointer], prefetch: Callable[[int], None]
) -> list[Value]:
    totals = [Variable(0.0, vector(F32)) for _ in rows]
    with loop(0, groups * GROUP, 2) as column:
        prefetch(2 * PANEL * scheme.bits // 8)
        for odd in 0, 1:
            if scheme == BFLOAT16:  # A word holds the upper halves of two floats.
                both = codes.to(I32).load(column * (PANEL // 2))
                weights = (both & -(2**16) if odd else both << 16).cast_bits(vector(F32))
            else:
                weights = codes.to(F32).load((column + odd) * PANEL)
            for row, accumulator in zip(rows, totals, strict=True):
                accumulator.value = fma(weights, row.to(F32)[column + odd], accumulator.value)
    return [accumulator.value for accumulator in totals]
