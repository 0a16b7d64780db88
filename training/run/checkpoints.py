"""One safetensors file that holds all that a run needs to go on as if it had never stopped."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from inference.errors import Refused
from training.run.optimizer import Optimizer

FORMAT_VERSION = "1"


@dataclass
class History:
    """The state of a run. Data order and sampling derive from the seed and the step, so no generator is saved."""

    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    tokens: int = 0
    peak_memory_mb: float = 0.0
    before: dict[str, float] | None = None  # held-out measures
    before_per_example: dict[str, list[float]] | None = None
    answers_before: dict[str, str] = field(default_factory=dict)  # by sample prompt
    method: dict[str, Any] = field(default_factory=dict)
    monitor: dict[str, Any] = field(default_factory=dict)  # the state of the run's `Monitor`
    learning_rate_scale: float = 1.0
    stopped_early: bool = False
    interventions: list[str] = field(default_factory=list)  # why the monitor went back to earlier weights


def save_checkpoint(path: Path, tensors: dict[str, torch.Tensor], history: History) -> None:
    """Write tensors and history to path atomically."""
    temporary_path = path.with_suffix(".partial")
    text = bytearray(json.dumps(asdict(history)).encode())  # It can outgrow the header.
    save_file(
        {"history": torch.frombuffer(text, dtype=torch.uint8), **tensors}, temporary_path, {"format": FORMAT_VERSION}
    )
    temporary_path.replace(path)


def load_checkpoint(path: Path, optimizer: Optimizer) -> History:
    try:
        with safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("format") != FORMAT_VERSION:
                raise Refused("The checkpoint was written by another release. Clone the run to start it again.")
            for key in sorted(set(file.keys()) - {"history"}):
                optimizer.restore(key, file.get_tensor(key))
            stored = json.loads(file.get_tensor("history").numpy().tobytes())
            return History(**{part.name: stored[part.name] for part in fields(History) if part.name in stored})
    except SafetensorError as error:
        raise Refused(f"The checkpoint is damaged ({error}). Clone the run to start it again.") from None
