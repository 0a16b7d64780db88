"""The trainable side of LoRA (Hu et al., 2021). `inference.llm.adapters` reads and writes the files.

Tuning a tuned model freezes its adapter and trains a new one beside it. The two are saved as one of the summed rank.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from inference.llm import adapters
from inference.llm.adapters import Factors
from training.model import experts
from training.model.fused import LowRank

SCALE = 2.0  # alpha / rank


class LoraLayer(nn.Module):
    """A low-rank change to one frozen weight of the given shape. It is zero at first."""

    frozen_down: Tensor | None
    frozen_up: Tensor | None

    def __init__(self, shape: tuple[int, ...], rank: int, generator: torch.Generator) -> None:
        super().__init__()
        *stack, outputs, inputs = shape
        self.active = True
        self.down = nn.Parameter((torch.rand(*stack, rank, inputs, generator=generator) * 2 - 1) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(*stack, outputs, rank))
        self.parent_factors: Factors | None = None  # the adapter that the run started from
        self.register_buffer("frozen_down", None, persistent=False)  # the same, where it is not merged into the base
        self.register_buffer("frozen_up", None, persistent=False)

    def get_factors(self) -> Factors:
        """The whole change to the base model's weight."""
        return adapters.stack(self.parent_factors, (self.down.detach().cpu(), self.up.detach().cpu() * SCALE))

    def add_update(self, y: Tensor, x: Tensor, product: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """`y` plus `product(x, down, up)` for each pair of factors that applies now."""
        if self.frozen_down is not None and self.frozen_up is not None:
            y = y + product(x, self.frozen_down, self.frozen_up)
        return y.add(product(x, self.down, self.up), alpha=SCALE) if self.active else y


class LoraLinear(LoraLayer):
    def __init__(self, base: nn.Module, shape: tuple[int, ...], rank: int, generator: torch.Generator) -> None:
        super().__init__(shape, rank, generator)
        self.base = base

    @property
    def weight(self) -> Tensor:
        """Some models ask a layer's weight for its type."""
        return self.base.get_parameter("weight")

    def forward(self, x: Tensor) -> Tensor:
        if self.active and self.frozen_down is None and type(self.base) is nn.Linear:
            return LowRank.apply(x, self.base.weight, self.base.bias, self.down, self.up, SCALE)
        return self.add_update(self.base(x), x, lambda x, down, up: linear(linear(x, down), up))


def attach_adapters(model: nn.Module, rank: int, seed: int, parent_factors: dict[str, Factors]) -> dict[str, LoraLayer]:
    """Adapt every linear layer and every stack of experts in the model's blocks."""
    generator = torch.Generator().manual_seed(seed)
    adapted: dict[str, LoraLayer] = {}
    for name, shape in adapters.get_adaptable_shapes(model).items():
        if not (name in parent_factors or any(map(str.isdigit, name.split(".")))):
            continue
        stacked = len(shape) == 3
        layer = (
            LoraLayer(shape, rank, generator)
            if stacked
            else LoraLinear(model.get_submodule(name), shape, rank, generator)
        )
        if name in parent_factors:
            layer.parent_factors = parent_factors[name]
            if _is_float32(model, name, stacked):
                adapters.merge_layer(model, name, parent_factors[name])
            else:  # Fewer bits would round it away.
                layer.frozen_down, layer.frozen_up = parent_factors[name]
        if stacked:
            experts.attach_lora(model, name, layer)
        else:
            model.set_submodule(name, layer)
        adapted[name] = layer
    return adapted


def _is_float32(model: nn.Module, name: str, stacked: bool) -> bool:
    return model.get_parameter(name if stacked else f"{name}.weight").dtype == torch.float32
