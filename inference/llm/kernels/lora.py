"""LoRA beside a linear layer, with an adapter of its own for each row."""

from typing import Any

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.language import (
    F32,
    I64,
    LANES,
    FloatRows,
    Integers,
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_if_else,
    fma,
    loop,
    minimum,
    reduce_sum,
    vector,
)
from inference.llm.kernels.targets import compiling_for

RANK_STEP = 4  # An adapter's rank is padded to a multiple of this.
TASK_ROWS = 4
# For each linear layer, an adapter's table holds the addresses of A [expert, rank, in] and of B transposed
# [expert, rank, out], the rank, and the layer's first output and number of outputs in its matrix.
ENTRY_WORDS = 5


def _get_sizes(a: Any) -> dict[str, Any]:
    rows = len(a.outputs)
    indexes = {"adapters": 1, "tokens": rows, "experts": rows, "sources": rows, "row_count": 1}
    return indexes | {"inputs": (1, a.width), "outputs": ((a.rows - 1) * TASK_ROWS + 1, LANES)}


@kernel(_get_sizes)
def low_rank(
    task: Value,
    adapters: Integers,
    tokens: Integers,
    experts: Integers,
    sources: Integers,
    row_count: Integers,
    first_layer: Value,
    layers: Value,
    inputs: FloatRows,
    width: Value,
    outputs: FloatRows,
) -> None:
    """Adds B A x to a few rows, for one of the `layers` that share their input.

    `adapters[tokens[row]]` is the address of that row's adapter's table, or 0.
    """
    # With few registers, shorter vectors leave room for two rows, which then share each load of a weight.
    has_many_registers = compiling_for.get().accumulators >= TASK_ROWS * RANK_STEP
    together, lanes = (TASK_ROWS, LANES) if has_many_registers else (2, LANES // 2)

    def add(rows: list[Value]) -> None:
        table = adapters[tokens[rows[0]]]
        with emit_if(table > 0):
            entry = Pointer.from_address(table, I64) + (first_layer + task % layers) * ENTRY_WORDS
            rank, count, expert = entry[2], entry[4], experts[rows[0]]
            down, up = Pointer.from_address(entry[0], F32), Pointer.from_address(entry[1], F32)
            row_pointers = [inputs[sources[row]] for row in rows], [outputs[row] + entry[3] for row in rows]
            with loop(expert * rank, (expert + 1) * rank, RANK_STEP) as first:
                _add_ranks(down + first * width, up + first * count, width, count, *row_pointers, lanes)

    start = task // layers * TASK_ROWS
    end = minimum(start + TASK_ROWS, row_count[0])
    rows = [minimum(start + i, end - 1) for i in range(TASK_ROWS)]
    same_adapter = (end - start).equals(TASK_ROWS)
    for row in rows[1:]:
        same_adapter &= adapters[tokens[row]].equals(adapters[tokens[start]]) & experts[row].equals(experts[start])
    with emit_if_else(same_adapter) as (then, otherwise):
        with then, loop(start, end, together) as row:
            add([row + i for i in range(together)])
        with otherwise, loop(start, end) as row:
            add([row])


def _add_ranks(
    down: Pointer, up: Pointer, width: Value, count: Value, inputs: list[Pointer], outputs: list[Pointer], lanes: int
) -> None:
    sums = [[Variable(0.0, vector(F32, lanes)) for _ in range(RANK_STEP)] for _ in inputs]
    with loop(0, width, lanes) as column:
        weights = [down.load(width * i + column, lanes) for i in range(RANK_STEP)]
        for row, row_sums in zip(inputs, sums, strict=True):
            for weight, accumulator in zip(weights, row_sums, strict=True):
                accumulator.value = fma(row.load(column, lanes), weight, accumulator.value)
    factors = [[reduce_sum(accumulator.value) for accumulator in row_sums] for row_sums in sums]
    with loop(0, count, lanes) as column:
        weights = [up.load(count * i + column, lanes) for i in range(RANK_STEP)]
        for row, row_factors in zip(outputs, factors, strict=True):
            value = row.load(column, lanes)
            for weight, factor in zip(weights, row_factors, strict=True):
                value = fma(weight, factor, value)
            row[column] = value
