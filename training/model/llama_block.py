"""A Llama-style decoder block with LoRA, with hand-written gradients, for float32 on a CPU.

There, nearly half of a step goes to work other than the base weights' products. So projections that read the same input
are one product, residuals are added inside products, and the last block computes only the tokens that the loss reads.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from training.model.lora import SCALE, LoraLinear
from training.model.sharding import is_sharded

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def fuse_blocks(model: Any) -> None:
    """Replace the forward pass of each block over a token tree, if `model` is one that this module computes."""
    if model.config.model_type not in MODEL_TYPES or model.config.hidden_act != "silu":
        return
    layers = model.base_model.layers
    projection = layers[0].mlp.down_proj
    if not isinstance(projection, LoraLinear) or is_sharded(projection.weight):
        return
    if projection.weight.dtype != torch.float32 or projection.weight.device.type != "cpu":
        return
    for layer in layers:
        layer.forward = partial(FusedBlock(layer, is_last=layer is layers[-1]).forward, layer.forward)


class Projections:
    """Adapted linear layers that read the same input. Their frozen weights become views of one matrix."""

    def __init__(self, *layers: LoraLinear) -> None:
        self.layers = layers
        bases: list[Any] = [layer.base for layer in layers]
        self.widths = [len(base.weight) for base in bases]
        self.columns = [slice(*bounds) for bounds in pairwise([0, *accumulate(self.widths)])]
        self.weight = torch.cat([base.weight.data for base in bases]) if len(bases) > 1 else bases[0].weight.data
        self.bias = None if bases[0].bias is None else torch.cat([base.bias.data for base in bases])
        for base, columns in zip(bases, self.columns, strict=True):
            base.weight.data = self.weight[columns]
        self.parameters = [*(layer.down for layer in layers), *(layer.up for layer in layers)]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs side by side plus `residual`, and the low-rank activations that `backward` needs."""
        y = linear(x, self.weight) if residual is None else torch.addmm(residual, x, self.weight.T)
        if self.bias is not None:
            y += self.bias
        if not self.layers[0].active:  # the reference model
            return y, x[:0]
        low = linear(x, self._concatenate_down()).mul_(SCALE)
        for layer, columns, part in zip(self.layers, self.columns, low.chunk(len(self.layers), 1), strict=True):
            y[:, columns].addmm_(part, layer.up.T)
        return y, low

    def backward(self, grad: Tensor, x: Tensor, low: Tensor, needs_input_grad: bool = True) -> tuple[Any, list[Tensor]]:
        """Return the gradient of `x`, and those of `self.parameters`."""
        grad_parts, count = grad.split(self.widths, 1), len(self.layers)
        grad_low = torch.cat([part @ layer.up for part, layer in zip(grad_parts, self.layers, strict=True)], 1)
        grad_low *= SCALE
        grad_ups = [(low_part.T @ part).T for part, low_part in zip(grad_parts, low.chunk(count, 1), strict=True)]
        grad_x = (grad @ self.weight).addmm_(grad_low, self._concatenate_down()) if needs_input_grad else None
        return grad_x, [*(grad_low.T @ x).chunk(count), *grad_ups]

    def _concatenate_down(self) -> Tensor:
        return torch.cat([layer.down for layer in self.layers]) if len(self.layers) > 1 else self.layers[0].down


class FusedBlock:
    def __init__(self, layer: Any, is_last: bool) -> None:
        self.layer, self.is_last = layer, is_last
        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = Projections(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = Projections(attention.o_proj)
        self.gate_up = Projections(mlp.gate_proj, mlp.up_proj)
        self.down = Projections(mlp.down_proj)
        # Mistral has one window for all layers, Qwen one for each, and Llama ignores any that its config names.
        window_source = attention.config if attention.config.model_type == "mistral" else attention
        self.window = getattr(window_source, "sliding_window", None)

    def forward(self, original_forward: Any, hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """(1, nodes, width) in and out. Without a tree, as in sampling, it calls transformers' own code."""
        tree = options.get("tree")
        if tree is None:
            return original_forward(hidden, *arguments, **options)
        x = hidden.squeeze(0)
        attended = self._attend(x, tree, *options["position_embeddings"])
        parameters = [*self.output.parameters, *self.gate_up.parameters, *self.down.parameters]
        if not self.is_last:
            return _OutputAndMlp.apply(self, x, attended, *parameters).unsqueeze(0)
        nodes = tree.pack.to_tensor(tree.pack.nodes)
        y = _OutputAndMlp.apply(self, x.index_select(0, nodes), attended.index_select(0, nodes), *parameters)
        return torch.zeros_like(x).index_copy(0, nodes, y).unsqueeze(0)

    def _attend(self, x: Tensor, tree: Any, cos: Tensor, sin: Tensor) -> Tensor:
        attention = self.layer.self_attn
        projected = _NormAndProject.apply(self, x, *self.qkv.parameters).split(self.qkv.widths, 1)
        query, key, value = (part.view(1, len(x), -1, attention.head_dim) for part in projected)
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        query, key = (_Rotate.apply(part, cos.unsqueeze(2), sin.unsqueeze(2)) for part in (query, key))
        tree.calls += 1
        heads_first = [part.transpose(1, 2) for part in (query, key, value)]
        return tree.attend(*heads_first, attention.scaling, self.window, None).reshape(len(x), -1)


class _NormAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: FusedBlock, x: Tensor, *parameters: nn.Parameter) -> Tensor:
        norm = block.layer.input_layernorm
        unit, factor = _normalize(x, norm.variance_epsilon)
        y, low = block.qkv.forward(unit * norm.weight)
        ctx.block = block
        ctx.save_for_backward(unit, factor, low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, factor, low = ctx.saved_tensors
        weight = ctx.block.layer.input_layernorm.weight
        grad_x, grads = ctx.block.qkv.backward(grad, unit * weight, low, ctx.needs_input_grad[1])
        if grad_x is not None:
            grad_x = _backpropagate_norm(grad_x, unit, weight).mul_(factor)
        return None, grad_x, *grads


class _OutputAndMlp(torch.autograd.Function):
    """The attention's output projection and the gated MLP, each with its residual."""

    @staticmethod
    def forward(ctx: Any, block: FusedBlock, x: Tensor, attended: Tensor, *parameters: nn.Parameter) -> Tensor:
        norm = block.layer.post_attention_layernorm
        middle, output_low = block.output.forward(attended, residual=x)
        unit, factor = _normalize(middle, norm.variance_epsilon)
        gate_up, gate_up_low = block.gate_up.forward(unit * norm.weight)
        gate, up = gate_up.chunk(2, 1)
        y, down_low = block.down.forward(silu(gate).mul_(up), residual=middle)
        ctx.block = block
        ctx.save_for_backward(attended, unit, factor, gate_up, output_low, gate_up_low, down_low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        attended, unit, factor, gate_up, output_low, gate_up_low, down_low = ctx.saved_tensors
        block, weight = ctx.block, ctx.block.layer.post_attention_layernorm.weight
        gate, up = gate_up.chunk(2, 1)
        activated = silu(gate)
        grad_product, down_grads = block.down.backward(grad, activated * up, down_low)
        grad_gate_up = torch.empty_like(gate_up)
        grad_gate, grad_up = grad_gate_up.chunk(2, 1)
        torch.mul(grad_product, activated, out=grad_up)
        torch.ops.aten.silu_backward(grad_product.mul_(up), gate, grad_input=grad_gate)
        grad_normalized, gate_up_grads = block.gate_up.backward(grad_gate_up, unit * weight, gate_up_low)
        grad_middle = torch.addcmul(grad, _backpropagate_norm(grad_normalized, unit, weight), factor)
        grad_attended, output_grads = block.output.backward(grad_middle, attended, output_low)
        return None, grad_middle, grad_attended, *output_grads, *gate_up_grads, *down_grads


class _Rotate(torch.autograd.Function):
    """Rotary position embedding. Its gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, direction=-1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = x.shape[-1] // 2
    y = x * cos
    y[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    y[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return y


def _normalize(x: Tensor, epsilon: float) -> Sequence[Tensor]:
    """Return the rows of `x` at unit root mean square, and the factor that scaled each."""
    factor = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(x.shape[1]).add_(epsilon).rsqrt_()
    return x * factor, factor


def _backpropagate_norm(grad: Tensor, unit: Tensor, weight: Tensor) -> Tensor:
    """Turn the gradient of `unit * weight`, in place, into that of the norm's input divided by the norm's factor."""
    grad *= weight
    return grad.addcmul_(unit, (grad * unit).mean(1, keepdim=True), value=-1)
