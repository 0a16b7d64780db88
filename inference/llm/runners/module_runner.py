"""What the runners that call a transformers model's own modules share."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from inference.llm.runners.base import Outputs, Runner, Segment
from inference.llm.runners.device_sampling import sample_tokens


class ModuleRunner(Runner):
    def __init__(self, model: Any, blocks: int) -> None:
        self.model, self.blocks = model, blocks
        self.device: torch.device = model.device
        self.samples_on_device = self.device != torch.device("cpu")

    @abstractmethod
    def compute_logits(self, segments: list[Segment]) -> torch.Tensor:
        """Return the logits [outputs of all segments, vocabulary] on the model's device, valid until the next call."""

    @torch.no_grad()
    def forward(self, segments: list[Segment]) -> np.ndarray:
        return self.compute_logits(segments).float().cpu().numpy()

    @torch.no_grad()
    def compute_outputs(self, segments: list[Segment]) -> Outputs:
        draws = [draw for segment in segments for draw in segment.draws]
        if not draws:
            return self.forward(segments)
        logits = self.compute_logits(segments)
        if len(draws) == len(logits):
            return sample_tokens(logits, draws)
        is_sampled = np.repeat([bool(segment.draws) for segment in segments], [segment.outputs for segment in segments])
        tokens = iter(sample_tokens(logits[np.flatnonzero(is_sampled).tolist()], draws))
        host_rows = iter(logits[np.flatnonzero(~is_sampled).tolist()].float().cpu().numpy())
        return [next(tokens) if sampled else next(host_rows) for sampled in is_sampled]
