"""LoRA and QLoRA for a mixture of experts, whose weights transformers stacks in one parameter for each projection.

Tokens are sorted by expert, so that each projection is one grouped product, and so is each LoRA factor. The changed
weights are never formed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from inference.errors import Unsupported
from inference.llm import adapters
from inference.transformers_internals import apply_expert_gate, apply_post_expert_norm, multiply_grouped

RANK_ALIGNMENT = 8  # Grouped products need rows that are a multiple of 16 bytes long.


def list_stacked_parameters(model: nn.Module) -> list[str]:
    """The names of the parameters that stack experts."""
    return [name for name, shape in adapters.get_adaptable_shapes(model).items() if len(shape) == 3]


def attach_lora(model: nn.Module, name: str, lora: nn.Module) -> None:
    """Make the stack called `name` add the change of a `LoraLayer`."""
    module, part = _find_experts_module(model, name)
    module.add_module(f"{part}_lora", lora)
    module.forward = partial(_forward_experts, module)


def quantize(model: nn.Module, device: torch.device) -> None:
    """Replace each stack by NF4 weights on `device`, which transformers does only for linear layers.

    The parameter keeps its shape, as a view of one byte, and `<name>_nf4` holds the weights.
    """
    from bitsandbytes.functional import quantize_4bit

    for name in list_stacked_parameters(model):
        module, part = _find_experts_module(model, name)
        weight = module.get_parameter(part)
        packed = quantize_4bit(weight.data.to(device).flatten(0, 1), compress_statistics=True, quant_type="nf4")
        setattr(module, f"{part}_nf4", packed)
        weight.data = torch.zeros((), dtype=torch.uint8, device=device).expand(weight.shape)


def _find_experts_module(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, part = name.rpartition(".")
    module = model.get_submodule(path)
    if not hasattr(module, "has_gate"):
        raise Unsupported(f"LoRA cannot adapt experts of the class {type(module).__name__}. Tune all weights instead.")
    return module, part


def _forward_experts(experts: Any, hidden: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """(tokens, width) -> (tokens, width). `chosen` and `routing_weights` are (tokens, active experts)."""
    expert_of_row, order = chosen.flatten().sort(stable=True)
    token_of_row = order // chosen.shape[-1]
    ends = torch.bincount(expert_of_row, minlength=experts.num_experts).cumsum(0, dtype=torch.int32)

    def apply_projection(x: Tensor, part: str) -> Tensor:
        y = _multiply_base_weights(experts, part, x, ends)
        if experts.has_bias:
            y = y + getattr(experts, f"{part}_bias")[expert_of_row]
        return getattr(experts, f"{part}_lora").add_update(y, x.to(y.dtype), partial(_multiply_low_rank, ends))

    x = hidden.index_select(0, token_of_row)
    x = (
        apply_expert_gate(experts, apply_projection(x, "gate_up_proj"))
        if experts.has_gate
        else experts.act_fn(apply_projection(x, "up_proj"))
    )
    y = apply_projection(x, "down_proj")
    if experts.has_post_expert_norm:
        y = apply_post_expert_norm(experts, y, expert_of_row)
    y = y * routing_weights.flatten()[order, None].to(y.dtype)
    return torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, token_of_row, y.float()).to(hidden.dtype)


def _multiply_base_weights(experts: Any, part: str, x: Tensor, ends: Tensor) -> Tensor:
    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        return multiply_grouped(x, weight if experts.is_transposed else weight.mT, ends)

    weight = getattr(experts, part)
    if not (packed := getattr(experts, f"{part}_nf4", None)):
        return multiply(x, weight)
    from bitsandbytes.functional import dequantize_4bit

    # The weights are unpacked again for the gradient, instead of being kept.
    return checkpoint(lambda x: multiply(x, dequantize_4bit(*packed).view(weight.shape)), x, use_reentrant=False)


def _multiply_low_rank(ends: Tensor, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    down, up = down.to(x.dtype), up.to(x.dtype)
    if padding := -down.shape[1] % RANK_ALIGNMENT:
        down, up = pad(down, (0, 0, 0, padding)), pad(up, (0, padding))
    return multiply_grouped(multiply_grouped(x, down.mT, ends), up.mT, ends)
