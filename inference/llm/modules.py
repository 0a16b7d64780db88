"""Quantizing any transformers model for a CPU, as a swap of its linear layers, its experts and its embedding."""

from functools import partial
from typing import Any

import numpy as np
import torch

from inference.llm.kernels.formats import INT8, Scheme
from inference.llm.kernels.layers import apply
from inference.llm.kernels.targets import Target
from inference.llm.quantize import Matrix
from inference.llm.runners.hooks import EXPERT_PARTS, SequentialExperts, get_expert_weights, has_plain_experts
from inference.llm.weights import WeightStore


def select_quantized_weights(model: Any, scheme: Scheme) -> dict[str, tuple[torch.Tensor, Scheme]]:
    """What is quantized, as [out, in] or [expert, out, in], by the name of its module or of its stack of experts.

    An embedding that is the output layer's weight is left to that.
    """
    head, chosen = model.get_output_embeddings(), {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind in ("Linear", "FalconLinear", "Conv1D"):  # and nothing more, as a subclass may be
            chosen[name] = module.weight.T if kind == "Conv1D" else module.weight, INT8 if module is head else scheme
        elif _is_embedding(module) and module.weight is not head.weight and len(module.weight) >= len(head.weight):
            chosen[name] = module.weight, INT8
        elif has_plain_experts(module):
            chosen |= {f"{name}.{part}": (get_expert_weights(module, part), scheme) for part in EXPERT_PARTS}
    return chosen


def quantize_modules(model: Any, scheme: Scheme, store: WeightStore, target: Target) -> Any:
    def fill(weight: torch.Tensor, matrix: Matrix) -> None:
        for number, expert in enumerate(weight if weight.ndim == 3 else [weight]):
            matrix.get_expert(number).write(0, expert, target)

    packed = {
        name: store.load_matrix(name, weight_scheme, weight.shape, partial(fill, weight))
        for name, (weight, weight_scheme) in select_quantized_weights(model, scheme).items()
    }
    for matrix in {matrix.scheme: matrix for matrix in packed.values()}.values():
        # Compiles the kernels now, while a failure can still change how the model is loaded.
        apply(matrix, np.zeros((1, matrix.inputs), np.float32), target)
    head = model.get_output_embeddings()
    modules = dict(model.named_modules())
    head_matrix = next(packed.get(name) for name, module in modules.items() if module is head)
    for name, module in modules.items():
        if has_plain_experts(module):
            model.set_submodule(
                name, PackedExperts(module, [packed[f"{name}.{part}"] for part in EXPERT_PARTS], target)
            )
        elif _is_embedding(module) and (table := head_matrix if module.weight is head.weight else packed.get(name)):
            model.set_submodule(name, PackedEmbedding(table, module))
        elif name in packed:
            model.set_submodule(name, PackedLinear(packed[name], module, target))
    return model.float()


def _is_embedding(module: Any) -> bool:
    return type(module) is torch.nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")


class _Packed(torch.nn.Module):
    def __init__(self, matrix: Matrix, outputs: int) -> None:
        super().__init__()
        self.matrix, self.outputs = matrix, outputs
        self.anchor = torch.nn.Parameter(torch.empty(0))  # transformers asks a parameter for the device and type.

    @property
    def weight(self) -> torch.Tensor:
        """Made anew each time, for the few models that read it."""
        return torch.from_numpy(self.matrix.dequantize_rows(np.arange(self.outputs)))


class PackedLinear(_Packed):
    def __init__(self, matrix: Matrix, original: Any, target: Target) -> None:
        super().__init__(matrix, getattr(original, "nf", len(original.weight)))
        self.bias, self.target = original.bias, target

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = apply(self.matrix, inputs.reshape(-1, inputs.shape[-1]).numpy(), self.target)[:, : self.outputs]
        result = torch.from_numpy(outputs).contiguous().unflatten(0, inputs.shape[:-1])
        return result if self.bias is None else result.add_(self.bias)


class PackedEmbedding(_Packed):
    def __init__(self, matrix: Matrix, original: Any) -> None:
        super().__init__(matrix, len(original.weight))
        self.scale = float(getattr(original, "embed_scale", 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.matrix.dequantize_rows(ids.flatten().numpy()) * self.scale).unflatten(0, ids.shape)


class PackedExperts(SequentialExperts):
    def __init__(self, original: Any, matrices: list[Matrix], target: Target) -> None:
        super().__init__(original)
        self._matrices, self._target = dict(zip(EXPERT_PARTS, matrices, strict=True)), target
        self._outputs = {part: get_expert_weights(original, part).shape[1] for part in EXPERT_PARTS}
        for part in EXPERT_PARTS:
            delattr(original, part)

    def multiply(self, part: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        outputs = apply(self._matrices[part].get_expert(expert), inputs.numpy(), self._target)
        return torch.from_numpy(outputs[:, : self._outputs[part]])
