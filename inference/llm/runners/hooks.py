"""Adapters on a transformers model, a different one for each run of rows."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from inference.errors import Unsupported
from inference.llm.runners.base import Segment
from inference.transformers_internals import apply_expert_gate

EXPERT_PARTS = ("gate_up_proj", "down_proj")
Runs = list[tuple[slice, torch.Tensor, torch.Tensor]]


def has_plain_experts(module: Any) -> bool:
    """Whether it is a stack of gated feed-forward layers in transformers' usual form."""
    return getattr(module, "has_gate", False) and not module.has_post_expert_norm and hasattr(module, "down_proj")


def get_expert_weights(module: Any, part: str) -> torch.Tensor:
    """[expert, out, in]"""
    return getattr(module, part).mT if module.is_transposed else getattr(module, part)


class SequentialExperts(torch.nn.Module):
    """Computes what `original` does one expert at a time, so that each product can be quantized or adapted."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.runs: dict[str, Runs] = {}  # the adapters of each part, for as long as a step lasts

    def multiply(self, part: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        return inputs @ get_expert_weights(self.original, part)[expert].T

    def forward(self, hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(hidden)
        for expert in choices.unique().tolist():
            rows, choice_indices = torch.where(choices == expert)
            activated = apply_expert_gate(self.original, self._apply_linear("gate_up_proj", expert, hidden[rows], rows))
            outputs = self._apply_linear("down_proj", expert, activated, rows) * weights[rows, choice_indices, None]
            result.index_add_(0, rows, outputs.to(result.dtype))
        return result

    def _apply_linear(self, part: str, expert: int, inputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        outputs = self.multiply(part, expert, inputs)
        for span, down, up in self.runs.get(part, ()):
            row_mask = (rows >= span.start) & (rows < span.stop)
            outputs[row_mask] += (inputs[row_mask].float() @ down[expert].T @ up[expert].T).to(outputs.dtype)
        return outputs + getattr(self.original, f"{part}_bias")[expert] if self.original.has_bias else outputs


@contextmanager
def apply_segment_adapters(model: Any, segments: list[Segment]) -> Iterator[None]:
    """Inside, each segment's rows get its adapter's changes. The output layer sees only the rows that need logits."""
    runs: dict[str, Runs] = {}
    head = model.get_output_embeddings()
    row = output = 0
    for segment in segments:
        rows, outputs = slice(row, row + len(segment.tokens)), slice(output, output + segment.outputs)
        row, output = rows.stop, outputs.stop
        for name, (down, up) in segment.adapter.layers.items() if segment.adapter else ():
            on_head = down.ndim == 2 and model.get_submodule(name) is head
            span = slice(0, sys.maxsize) if len(segments) == 1 else outputs if on_head else rows
            layer_runs = runs.setdefault(name, [])
            if layer_runs and layer_runs[-1][1] is down and layer_runs[-1][0].stop == span.start:
                span = slice(layer_runs.pop()[0].start, span.stop)
            layer_runs.append((span, down, up))
    with ExitStack() as undo:
        for name, module_runs in runs.items():
            if module_runs[0][1].ndim == 2:
                undo.enter_context(model.get_submodule(name).register_forward_hook(partial(_add, module_runs)))
                continue
            path, _, part = name.rpartition(".")
            if not isinstance(module := model.get_submodule(path), SequentialExperts):
                if not has_plain_experts(module):
                    raise Unsupported("Adapters on this model's experts cannot be served. Merge this one first.")
                undo.callback(model.set_submodule, path, module)
                model.set_submodule(path, module := SequentialExperts(module))
            module.runs[part] = module_runs
            undo.callback(module.runs.clear)
        yield


def _add(runs: Runs, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    for rows, down, up in runs:
        output[..., rows, :] += (inputs[0][..., rows, :].float() @ down.T @ up.T).to(output.dtype)
