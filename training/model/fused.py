"""Hand-written gradients for the parts of a frozen block, which take fewer operations and keep less in memory.

An adapter needs its layer's input for its gradient. Where that input is one cheap product away from tensors that are
kept anyway, it carries a recipe, and is made again instead of being kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

RECOMPUTE_ATTRIBUTE = "made_from"  # the attribute of a tensor that holds (function, *its inputs)


class LowRank(torch.autograd.Function):
    """`linear(x, weight, bias) + scale * x @ down.T @ up.T`, in the type of `weight`, which is frozen."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up, flat = down.to(weight.dtype), up.to(weight.dtype), x.flatten(0, -2).to(weight.dtype)
        low = linear(flat, down).mul_(scale)
        ctx.scale = scale
        ctx.remake, *saved_inputs = getattr(x, RECOMPUTE_ATTRIBUTE, (torch.Tensor.contiguous, flat))
        ctx.save_for_backward(weight, down, up, low, *saved_inputs)
        y = flat.new_empty(*x.shape[:-1], len(weight))  # Not a view, so that a model may change it in place.
        torch.mm(flat, weight.T, out=y.view(len(flat), -1)).addmm_(low, up.T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, low, *saved_inputs = ctx.saved_tensors
        flat = grad.flatten(0, -2)
        grad_low = (flat @ up).mul_(ctx.scale)
        grad_x = (
            (flat @ weight).addmm_(grad_low, down).unflatten(0, grad.shape[:-1]) if ctx.needs_input_grad[0] else None
        )
        x = ctx.remake(*saved_inputs).flatten(0, -2).to(weight.dtype)
        return grad_x, None, None, grad_low.T @ x, (low.T @ flat).T, None


class _Normalize(torch.autograd.Function):
    """Divides each row by its root mean square."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        factor = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        unit = (wide * factor).to(x.dtype)
        ctx.save_for_backward(unit, factor)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        unit, factor = ctx.saved_tensors
        along = (grad * unit).mean(-1, keepdim=True)
        return torch.addcmul(grad, unit, along, value=-1).mul_(factor), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(gate, value)
        return _apply_gate(gate, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * value, gate), _apply_gate(gate, grad)


def _apply_gate(gate: Tensor, value: Tensor) -> Tensor:
    return silu(gate).mul_(value)


def _mark_recomputable(output: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    setattr(output, RECOMPUTE_ATTRIBUTE, (function, *(tensor.detach() for tensor in inputs)))
    return output


def _normalize_on_gpu(epsilon: float, x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast("cuda", enabled=False):  # It would widen the result to float32.
        return rms_norm(x, weight.shape, weight, epsilon)


def _forward_rms_norm(module: Any, x: Tensor) -> Tensor:
    if x.is_cuda and x.dtype == module.weight.dtype:  # There torch has one kernel for it.
        norm = partial(_normalize_on_gpu, module.variance_epsilon)
        return _mark_recomputable(norm(x, module.weight), norm, x, module.weight)
    unit = _Normalize.apply(x, module.variance_epsilon)
    return _mark_recomputable(unit * module.weight, torch.mul, unit, module.weight)


def _forward_mlp(module: Any, x: Tensor) -> Tensor:
    gate, value = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(_mark_recomputable(_Gate.apply(gate, value), _apply_gate, gate, value))


@torch.no_grad()
def fuse_layers(model: nn.Module) -> None:
    """Take over the Llama-style norms and feed-forward layers, of each class that is seen to compute the same."""
    is_equivalent: dict[type, bool] = {}
    for module in model.modules():
        kind: Any = type(module)
        parts: Any = module
        if kind.__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon") and hasattr(module, "weight"):
            forward, width = _forward_rms_norm, len(parts.weight)
        elif set(dict(module.named_children())) == {"gate_proj", "up_proj", "down_proj", "act_fn"}:
            forward, width = _forward_mlp, parts.gate_proj.in_features
        else:
            continue
        if kind not in is_equivalent:
            weight = next(model.parameters())
            probe = torch.linspace(-9, 9, width, dtype=weight.dtype, device=weight.device)[None]
            tolerance = max(1e-4, 2 * torch.finfo(weight.dtype).eps)
            is_equivalent[kind] = torch.allclose(forward(module, probe), module(probe), rtol=tolerance, atol=1e-7)
        if is_equivalent[kind]:
            module.forward = partial(forward, module)
