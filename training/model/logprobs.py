"""Log-probabilities of given tokens, without ever holding all the logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Logits in hand at once: on a CPU about what its cache holds, on a GPU enough to keep it busy.
CHUNK_LOGITS = {"cpu": 2**19, "cuda": 2**26}
MIN_ROWS = 64  # With fewer, reading the output layer costs more than multiplying by it.


def compute_label_logprobs(hidden: Tensor, weight: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """`log_softmax(hidden @ weight.T)[rows, labels]`, in float32."""
    return _LabelLogprobs.apply(hidden, weight, rows, labels)


class _LabelLogprobs(torch.autograd.Function):
    """A running softmax over slices of the vocabulary, as in FlashAttention (Dao et al., 2022).

    The gradient of a log-probability is the label's embedding less the expected embedding. The forward pass sums the
    latter while it has the probabilities, so a frozen output layer costs two products and not the usual three.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        peak = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        mass = torch.zeros_like(peak)
        label_logits = peak.new_zeros(len(rows))
        expected = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        for start, part, logits in _iter_vocabulary_chunks(hidden, weight):
            label_logits = torch.where(
                labels >= start, logits[rows, (labels - start).clamp(0, len(part) - 1)], label_logits
            )
            previous_peak, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            rescale, weights_exp = (previous_peak - peak).exp(), _apply_exp_(logits.sub_(peak))
            mass = mass * rescale + weights_exp.sum(1, keepdim=True)
            if expected is not None:
                expected.mul_(rescale).add_(weights_exp.to(part.dtype) @ part)
        normalizer = peak + mass.log()
        if expected is not None:
            ctx.save_for_backward(hidden, weight, rows, labels, normalizer, expected.div_(mass))
        return label_logits - normalizer[rows, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, rows, labels, normalizer, expected = ctx.saved_tensors
        grad = grad[:, None]
        per_row = torch.zeros_like(normalizer).index_add_(0, rows, grad)
        grad_hidden = (expected * -per_row).index_add_(0, rows, weight[labels] * grad)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight, scaled = torch.empty_like(weight), (hidden * -per_row).to(hidden.dtype)
            for start, part, logits in _iter_vocabulary_chunks(hidden, weight):
                grad_weight[start : start + len(part)] = _apply_exp_(logits.sub_(normalizer)).to(part.dtype).T @ scaled
            grad_weight.index_add_(0, labels, (hidden[rows] * grad).to(weight.dtype))
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


def _apply_exp_(values: Tensor) -> Tensor:
    """Results below 1e-26 change no sum, and as subnormal numbers they would slow a CPU down many times."""
    return (values if values.is_cuda else values.clamp_(min=-60)).exp_()


def _iter_vocabulary_chunks(hidden: Tensor, weight: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    width = max(512, CHUNK_LOGITS[hidden.device.type] // len(hidden) // 64 * 64)
    for start in range(0, len(weight), width):
        part = weight[start : start + width].to(hidden.dtype)
        yield start, part, (hidden @ part.T).float()


def map_row_chunks(function: Callable[..., Tensor], vocabulary: int, *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, for a loss that needs whole rows of logits: a few at a time, and again for the gradient."""
    step = max(MIN_ROWS, CHUNK_LOGITS[inputs[0].device.type] // vocabulary)
    parts = zip(*(tensor.split(step) for tensor in inputs), strict=True)
    return torch.cat([checkpoint(function, *part, use_reentrant=False) for part in parts])
