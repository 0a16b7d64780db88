"""The interface of a model under training."""

from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn


class Trainable(Protocol):
    """A model under training. `training.model.trainable.TrainableModel` is the one for causal language models."""

    device: torch.device
    shares_prefixes: bool  # a micro-batch costs the tokens of its token tree, not the sum of its sequences
    checkpointing: bool

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters to train, in float32, by name."""

    def enable_checkpointing(self) -> None:
        """Turn on gradient checkpointing, and set `checkpointing`."""

    def save(self, directory: Path) -> None: ...

    def get_model_info(self) -> dict[str, Any]:
        """Fields of `ModelInfo`, for the catalog."""
