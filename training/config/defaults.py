"""Default settings that follow from the data and the model's size. Imports no torch.

A method's description holds its settings for `LARGE_DATASET_SIZE` records or more. Few records give few optimizer
steps, so the batch shrinks and the learning rate grows. From `SMALL_DATASET_SIZE` they return slowly at first: a rate
that fell as fast as the steps grew would teach no more from more records.
"""

import math
from collections.abc import Mapping
from typing import Any

SMALL_DATASET_SIZE, LARGE_DATASET_SIZE = 40, 1000  # records
REFERENCE_WIDTH = 576  # the hidden size of the model for which the descriptions give learning rates
LABEL_LEARNING_RATE_FACTOR = 10 / 3  # for SFT: a label has few tokens to learn from, and no fluency to lose
LABEL_EPOCH_FACTOR, LABEL_EPOCH_MAX_RECORDS = 2, 2000


def scale_defaults(
    base: dict[str, Any], factors: Mapping[str, float], record_count: int, all_weights: bool
) -> dict[str, Any]:
    """Return `base` adjusted to `record_count`. `factors` apply in full at `SMALL_DATASET_SIZE` records."""
    clamped_count = min(max(record_count, SMALL_DATASET_SIZE), LARGE_DATASET_SIZE)
    log_position = math.log(clamped_count / SMALL_DATASET_SIZE, LARGE_DATASET_SIZE / SMALL_DATASET_SIZE)
    scarcity = 1 - log_position**2
    settings = dict(base)
    for name, factor in factors.items():
        # A high rate does more harm to all weights than to an adapter, so there it grows by the factor's square root.
        value = base[name] * factor ** (scarcity / 2 if all_weights and name == "learning_rate" else scarcity)
        settings[name] = max(1, round(value)) if name == "batch_size" else _round(value)
    return settings


def scale_to_width(learning_rate: float, width: int) -> float:
    """Return `learning_rate` for a model of hidden size `width`, whose layers sum more updated weights per output."""
    return _round(learning_rate * math.sqrt(REFERENCE_WIDTH / max(width, REFERENCE_WIDTH)))


def select_label_epochs(epochs: float, record_count: int) -> float:
    """Return the epochs for answers from a closed set. Held-out accuracy stops a run that overfits."""
    return epochs * LABEL_EPOCH_FACTOR if record_count <= LABEL_EPOCH_MAX_RECORDS else epochs


def _round(value: float) -> float:
    return float(f"{value:.2g}")
