"""Any transformers model, one sequence after another, each with the model's own kind of cache."""

import inspect
from typing import Any

import torch

from inference.architecture import is_recurrent
from inference.llm.runners.base import Segment
from inference.llm.runners.hooks import apply_segment_adapters
from inference.llm.runners.module_runner import ModuleRunner

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class SerialRunner(ModuleRunner):
    max_rows, row_cost, shares_prefixes = 256, 1.0, False

    def __init__(self, model: Any, blocks: int) -> None:
        super().__init__(model, blocks)
        accepted = inspect.signature(model.forward).parameters
        # Not all recurrent layers can go on from a state by several tokens at once.
        self.recurrent = is_recurrent(model)
        self.cache_name = next((name for name in CACHE_NAMES if name in accepted), None)

    def compute_logits(self, segments: list[Segment]) -> torch.Tensor:
        return torch.cat([self._advance(segment) for segment in segments])

    def _advance(self, segment: Segment) -> torch.Tensor:
        chunks = [[token] for token in segment.tokens] if self.recurrent and segment.start else [segment.tokens]
        with apply_segment_adapters(self.model, [segment]):
            logits = torch.cat([self._run_chunk(chunk, segment.state) for chunk in chunks])
        return logits[len(logits) - segment.outputs :]

    def _run_chunk(self, tokens: list[int], state: dict[str, Any]) -> torch.Tensor:
        seen = state["tokens"] = state.get("tokens", []) + tokens
        cache_arguments = (
            {self.cache_name: state["cache"]} if self.cache_name and state.get("cache") is not None else {}
        )
        ids = torch.tensor([tokens if cache_arguments else seen], device=self.model.device)
        output = self.model(input_ids=ids, use_cache=True, **cache_arguments)
        state["cache"] = next((output[name] for name in CACHE_NAMES if name in output), None)
        return output.logits[0, -len(tokens) :]
