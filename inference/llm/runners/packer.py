"""The packed weights of a skeleton's modules: from the store, or else from the checkpoint."""

from collections.abc import Callable
from itertools import chain

import numpy as np
import torch

from inference.llm.families.checkpoint import CheckpointReader
from inference.llm.families.description import Module, Norm, Parameter
from inference.llm.kernels.formats import BFLOAT16, FLOAT32, INT8, MXFP4, Scheme
from inference.llm.kernels.targets import Target
from inference.llm.quantize import Matrix, pad_to_panel
from inference.llm.weights import WeightStore

Importance = Callable[[], np.ndarray | None]


class Packer:
    def __init__(
        self, skeleton: Module, checkpoint: CheckpointReader, store: WeightStore, scheme: Scheme, target: Target
    ) -> None:
        self.scheme, self.target = scheme, target
        self._skeleton, self._checkpoint, self._store = skeleton, checkpoint, store
        named = chain(skeleton.named_modules(), skeleton.named_parameters(), skeleton.named_buffers())
        self.names = {part: name for name, part in named}

    @property
    def outer_scheme(self) -> Scheme:
        """Embeddings and the output layer are the most sensitive, so they keep at least 8 bits."""
        return INT8 if self.scheme.quantized else self.scheme

    def load_floats(self, parameter: Parameter) -> np.ndarray:
        name = self.names[parameter]
        return self._store.load_array(name, lambda: self._checkpoint.read_tensor(name).float().numpy())

    def load_norm_weight(self, norm: Norm, width: int) -> np.ndarray:
        """The factor of each channel. A weight that is narrower than `width` is that of each head."""
        return np.resize((self.load_floats(norm.weight) + norm.offset) * norm.scale, width).astype(np.float32)

    def pack_linear(self, layers: tuple[Module, ...], scheme: Scheme, importance: Importance = lambda: None) -> Matrix:
        """Layers that have one input, as one matrix in which each starts a panel."""
        names = [self.names[layer] for layer in layers]

        def fill(matrix: Matrix) -> None:
            row, weighting = 0, importance()
            for name, layer in zip(names, layers, strict=True):
                if getattr(layer, "bias", None) is not None:
                    matrix.bias[row : row + len(layer.bias)] = self._checkpoint.read_tensor(f"{name}.bias").float()
                for chunk in self._checkpoint.iter_chunks(f"{name}.weight"):
                    matrix.write(row, chunk, self.target, weighting)
                    row += pad_to_panel(len(chunk))

        shape = sum(pad_to_panel(len(layer.weight)) for layer in layers), layers[0].weight.shape[1]
        scheme = self._choose_lossless_scheme(
            scheme, names[0], lambda: next(self._checkpoint.iter_chunks(f"{names[0]}.weight"))
        )
        return self._store.load_matrix(names[0], scheme, shape, fill)

    def pack_experts(self, stacks: Module, part: str, importance: Importance = lambda: None) -> Matrix:
        """Experts that come in MXFP4 stay in it, since quantizing them again could only lose."""
        name, transposed = f"{self.names[stacks]}.{part}", stacks.is_transposed

        def fill(matrix: Matrix) -> None:
            weighting = importance()
            for number in range(len(getattr(stacks, part))):
                matrix.get_expert(number).write(
                    0, self._checkpoint.read_expert(name, number, transposed), self.target, weighting
                )
            if stacks.has_bias:
                matrix.bias[:] = self._checkpoint.read_tensor(f"{name}_bias").float().flatten()

        scheme = self._choose_lossless_scheme(
            self.scheme, name, lambda: self._checkpoint.read_expert(name, 0, transposed)
        )
        if scheme.quantized and self._cache_flag(f"{name} is mxfp4", lambda: f"{name}_blocks" in self._checkpoint):
            scheme = MXFP4
        weight = getattr(stacks, part)
        return self._store.load_matrix(name, scheme, (weight.mT if transposed else weight).shape, fill)

    def pack_embedding_and_head(self) -> tuple[Matrix, Matrix]:
        """One matrix where the two are tied. As in transformers, they are not if the checkpoint has two that differ."""
        layers = self._skeleton.get_input_embeddings(), self._skeleton.get_output_embeddings()
        names, checkpoint = [f"{self.names[layer]}.weight" for layer in layers], self._checkpoint

        def has_equal_weights() -> bool:
            both = all(name in checkpoint for name in names)
            return not both or all(map(torch.equal, *map(checkpoint.iter_chunks, names)))

        if layers[0].weight is layers[1].weight and self._cache_flag("tied", has_equal_weights):
            holder = layers[self._cache_flag("only the head is stored", lambda: names[0] not in checkpoint)]
            return (matrix := self.pack_linear((holder,), self.outer_scheme)), matrix
        return self.pack_linear(layers[:1], self.outer_scheme), self.pack_linear(layers[1:], self.outer_scheme)

    def _choose_lossless_scheme(self, scheme: Scheme, name: str, sample: Callable[[], torch.Tensor]) -> Scheme:
        """Unquantized weights that come in bfloat16 are stored as that, which loses nothing."""
        narrow = scheme == FLOAT32 and self._cache_flag(f"{name} is bfloat16", lambda: sample().dtype == torch.bfloat16)
        return BFLOAT16 if narrow else scheme

    def _cache_flag(self, name: str, find: Callable[[], bool]) -> bool:
        """Stored with the weights, so that the checkpoint need not be opened again."""
        return bool(self._store.load_array(name, lambda: np.array([find()]))[0])
