"""A transformers model on the paged KV cache, and the check of whether a model can run that way."""

import logging
from typing import Any

import numpy as np
import torch

from inference.architecture import is_recurrent
from inference.llm.runners.base import BLOCK, Segment, count_blocks
from inference.llm.runners.decode_graphs import DecodeGraphs
from inference.llm.runners.hooks import apply_segment_adapters
from inference.llm.runners.module_runner import ModuleRunner
from inference.llm.runners.paged_attention import PagedCache, PagedStep
from inference.llm.runners.serial import SerialRunner
from inference.transformers_internals import supports_attention_backend

log = logging.getLogger(__name__)
# What the forward pass of an architecture raises when it does not take this attention function or these arguments.
_INCOMPATIBILITY_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError)


class PagedRunner(ModuleRunner):
    """Calls the model's own modules, so it also serves one that is being trained."""

    def __init__(self, model: Any, blocks: int) -> None:
        super().__init__(model, blocks)
        self.max_rows, self.row_cost = (2048, 0.02) if self.device.type == "cuda" else (256, 0.25)
        self.cache = PagedCache(blocks)
        self._graphs: DecodeGraphs | None = None

    def enable_cuda_graphs(self) -> None:
        self._graphs = DecodeGraphs(self.model, self.cache)
        self.row_cost = 1.0  # A step with draft tokens could not use a graph.

    def compute_logits(self, segments: list[Segment]) -> torch.Tensor:
        logits = self._graphs.run(segments) if self._graphs else None
        if logits is not None:
            return logits
        with apply_segment_adapters(self.model, segments):
            return PagedStep.from_segments(self.cache, segments, self.device).run(self.model)

    def copy_block(self, source: int, target: int) -> None:
        for layer in self.cache.layers:
            for store in layer:
                store[target * BLOCK : (target + 1) * BLOCK] = store[source * BLOCK : (source + 1) * BLOCK]


def select_runner_class(model: Any) -> type[PagedRunner | SerialRunner]:
    return PagedRunner if _can_be_paged(model) else SerialRunner


@torch.no_grad()
def _can_be_paged(model: Any) -> bool:
    """Return whether the model gives its own logits on `PagedRunner`. Recurrent layers and unusual attention do not."""
    config = model.config.get_text_config()
    # These differ only in long texts, so the comparison below would miss them.
    has_chunks = getattr(config, "attention_chunk_size", None)
    has_longrope = "longrope" in str(getattr(config, "rope_parameters", ""))
    if has_chunks or has_longrope or is_recurrent(model) or not supports_attention_backend(model):
        return False
    tokens = list(range(5, 13))
    runner = PagedRunner(model, count_blocks(len(tokens)) * 2)
    try:
        runner.forward([Segment(tokens[:5], 0, [0], 0)])
        actual = runner.forward([Segment(tokens[::-1], 0, [1], 0), Segment(tokens[5:], 5, [0], 3)])
        expected = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0, 5:].float().cpu().numpy()
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    except _INCOMPATIBILITY_ERRORS as cause:
        log.warning("%s cannot use the paged KV cache, so its sequences run one by one: %r", config.model_type, cause)
        return False
    # Rounding to fewer bits magnifies the differences that the order of additions makes.
    is_exact = all(weight.dtype == torch.float32 and weight.numel() for weight in model.parameters())
    is_exact &= not torch.is_autocast_enabled(model.device.type)
    if error <= (1e-3 if is_exact else 0.05):
        return True
    log.warning("%s differs by %.2g on the paged KV cache, so its sequences run one by one.", config.model_type, error)
    return False
