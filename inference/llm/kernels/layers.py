"""Linear layers as stages of a program."""

import numpy as np

from inference.llm.kernels.formats import GROUP, INT8, PANEL, Scheme
from inference.llm.kernels.lora import TASK_ROWS
from inference.llm.kernels.matmul import RUN_WORDS, linear
from inference.llm.kernels.memory import allocate_row_buffer
from inference.llm.kernels.program import Program, Stage, StepCount
from inference.llm.kernels.rows import quantize
from inference.llm.kernels.targets import Target
from inference.llm.quantize import Matrix


class Activations:
    """The input of a linear layer, as floats and quantized."""

    def __init__(self, rows: int, width: int) -> None:
        self.width = width
        self.floats = allocate_row_buffer(rows, width)
        self.packed = allocate_row_buffer(rows, INT8.count_input_bytes(width), np.uint8)
        self.packed_for: Scheme | None = None  # after the stages that have been built so far

    def as_kernel_outputs(self, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
        """The arguments of a kernel that fills both."""
        self.packed_for = scheme
        return self.floats, self.packed


class Rows:
    """The rows that a linear layer makes: a step's tokens, or their (token, expert) pairs in runs by expert."""

    def __init__(self, max_count: int, experts: int = 1) -> None:
        self.count = StepCount(max_count)
        self.runs, self.run_count = np.zeros((experts, RUN_WORDS), np.int64), StepCount(experts)
        self.in_order, self.tokens, self.experts = (
            np.arange(max_count),
            np.arange(max_count),
            np.zeros(max_count, np.int64),
        )
        self.adapter_tasks = StepCount(-(-max_count // TASK_ROWS))

    def set(self, count: int, adapted: bool = False) -> None:
        """One run. For experts, a stage of the program then sorts it into several."""
        self.count.set(count)
        self.runs[0] = 0, 0, count
        self.run_count.set(count > 0)
        self.adapter_tasks.set(adapted * -(-count // TASK_ROWS))


def multiply(
    matrix: Matrix, inputs: Activations, outputs: np.ndarray, rows: Rows, sources: np.ndarray, add: bool = False
) -> Stage:
    weights = matrix.codes, matrix.scales.view(np.uint8), matrix.units, matrix.bias
    input_rows = inputs.packed if matrix.scheme.quantized else inputs.floats.view(np.uint8)
    panels = matrix.height // PANEL
    call = linear(*weights, matrix.groups, panels, rows.runs, sources, input_rows, outputs, add, scheme=matrix.scheme)
    return Stage(call, rows.run_count, panels)


def apply(matrix: Matrix, inputs: np.ndarray, target: Target) -> np.ndarray:
    """One layer on its own: [row, in] to [row, out], the padding of `out` included."""
    outputs = np.empty((len(inputs), matrix.height), np.float32)
    if not len(inputs):
        return outputs
    rows, padded = Rows(len(inputs)), Activations(len(inputs), matrix.groups * GROUP)
    rows.set(len(inputs))
    padded.floats[:, : matrix.inputs] = inputs
    packing = Stage(quantize(padded.floats, padded.packed, padded.width, scheme=matrix.scheme), rows.count)
    Program([packing, multiply(matrix, padded, outputs, rows, rows.in_order)], target, matrix.codes.nbytes).run()
    return outputs
