"""Building a program's stages out of linear layers and norms, and the buffers between them."""

from typing import Any

import numpy as np

from inference.llm.families.description import Module, Norm
from inference.llm.kernels.formats import INT4, Scheme
from inference.llm.kernels.layers import Activations, Rows, multiply
from inference.llm.kernels.lora import low_rank
from inference.llm.kernels.memory import allocate_row_buffer
from inference.llm.kernels.program import Program, Stage
from inference.llm.kernels.rows import quantize, rms_norm
from inference.llm.quantize import Matrix, pad_to_panel
from inference.llm.runners.base import Segment, count_blocks
from inference.llm.runners.batch import Batch, TokenRows
from inference.llm.runners.packer import Packer

CALIBRATION_TOKENS = 128


class Stages:
    def __init__(self, packer: Packer, batch: Batch, vocabulary: int) -> None:
        self.packer, self.batch, self.scheme = packer, batch, packer.scheme
        self.stages: list[Stage] = []
        self.rows: TokenRows = batch.all  # those that the next stages compute
        self.weight_bytes = 0
        self.adapter_offsets: dict[
            str, tuple[int, int]
        ] = {}  # for adapters: a layer's number, its first output in its matrix
        self._buffers: dict[tuple, Any] = {}
        self._calibrated = self._fed = 0  # the stages and feeds that have run on the calibration text
        tokens = np.random.default_rng(0).integers(
            vocabulary // 8, size=min(CALIBRATION_TOKENS, batch.capacity.context)
        )
        blocks = list(range(count_blocks(len(tokens))))
        batch.fill([Segment(tokens.tolist(), 0, blocks, len(tokens))], [0])

    def add(self, call: Any, tasks_per_row: int = 1) -> None:
        """A call with a task for each row."""
        self.stages.append(Stage(call, self.rows.count, tasks_per_row))

    def get_shared(self, make: Any, role: Any, *arguments: Any) -> Any:
        """`make(*arguments)`, made once for all layers."""
        if (key := (make, role, *arguments)) not in self._buffers:
            self._buffers[key] = make(*arguments)
        return self._buffers[key]

    def get_buffer(self, role: Any, width: int) -> np.ndarray:
        return self.get_shared(allocate_row_buffer, role, self.batch.max_rows, width)

    def get_activations(self, role: Any, width: int) -> Activations:
        return self.get_shared(Activations, role, self.batch.max_rows, width)

    def normalize(self, norm: Norm, source: Activations, role: Any, scheme: Scheme | None = None) -> Activations:
        result, scheme = self.get_activations(role, source.width), scheme or self.scheme
        weight = self.packer.load_norm_weight(norm, source.width)
        self.add(
            rms_norm(
                source.floats, weight, norm.epsilon, *result.as_kernel_outputs(scheme), source.width, scheme=scheme
            )
        )
        return result

    def add_projection(
        self, layers: tuple[Module, ...], inputs: Activations, role: str = "projected", scheme: Scheme | None = None
    ) -> np.ndarray:
        """The outputs of these layers side by side, each padded to whole panels."""
        outputs = self.get_buffer(role, sum(pad_to_panel(len(layer.weight)) for layer in layers))
        self.add_linear(layers, inputs, outputs, False, scheme)
        return outputs

    def add_linear(
        self, layers: tuple[Module, ...], inputs: Activations, out: np.ndarray, add: bool, scheme: Scheme | None = None
    ) -> None:
        scheme = scheme or self.scheme
        matrix = self.packer.pack_linear(layers, scheme, lambda: self.measure_importance(inputs, scheme))
        self.multiply(matrix, {self.packer.names[layer]: len(layer.weight) for layer in layers}, inputs, out, add)

    def multiply(
        self,
        matrix: Matrix,
        layers: dict[str, int],
        inputs: Activations,
        outputs: np.ndarray,
        add: bool = False,
        pairs: Rows | None = None,
        gather: bool = False,
    ) -> None:
        """The matrix and the adapters of the `layers` in it, which are given with their numbers of outputs.

        With `pairs` the matrix stacks experts, and `inputs` has a row for each pair or, to `gather`, each token.
        """
        rows = pairs or self.rows
        sources, input_rows = (rows.tokens, self.rows) if gather else (rows.in_order, rows)
        if matrix.scheme.quantized and inputs.packed_for != matrix.scheme:
            call = quantize(*inputs.as_kernel_outputs(matrix.scheme), inputs.width, scheme=matrix.scheme)
            self.stages.append(Stage(call, input_rows.count))
        first, output = len(self.adapter_offsets), 0
        for name, count in layers.items():
            self.adapter_offsets[name], output = (len(self.adapter_offsets), output), output + pad_to_panel(count)
        which = self.batch.adapters, rows.tokens, rows.experts, sources, rows.count.array, first, len(layers)
        self.weight_bytes += matrix.codes.nbytes
        self.stages += [
            multiply(matrix, inputs, outputs, rows, sources, add),
            Stage(low_rank(*which, inputs.floats, inputs.width, outputs), rows.adapter_tasks, len(layers)),
        ]

    def measure_importance(self, inputs: Activations, scheme: Scheme) -> np.ndarray | None:
        """The mean square of each input, for int4, found by running the stages that exist so far.

        Which inputs are large hardly depends on the text, so random tokens do.
        """
        if scheme != INT4:
            return None
        for feed in self.batch.feeds[self._fed :]:
            feed()
        Program(self.stages[self._calibrated :], self.packer.target).run()
        self._calibrated, self._fed = len(self.stages), len(self.batch.feeds)
        return np.square(inputs.floats[1 : self.batch.rows]).mean(0)  # The first position is unlike all others.
