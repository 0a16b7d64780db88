"""Fits a classifier's head by kernel ridge regression on sentence embeddings, and calibrates its probabilities."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inference.encoder.classifier import ClassifierHead, compute_kernel

BANDWIDTH = 1.5  # the kernel's exponent at the mean distance between two examples
RIDGE = 0.1
UNCALIBRATED_SCALE = 10.0  # from regression outputs, which lie near 0 and 1, to logits
CALIBRATION_SCALES = np.geomspace(1, 200, 200).tolist()


def fit_head(embeddings: Tensor, label_indices: Tensor, labels: list[str], max_length: int) -> ClassifierHead:
    """Return the head that regresses one-hot `label_indices` on `embeddings`, at UNCALIBRATED_SCALE."""
    support = functional.normalize(embeddings)
    mean_distance = 1 - float(support.mean(0).square().sum())
    gamma = BANDWIDTH / max(mean_distance, 1e-3)
    kernel = compute_kernel(support, support, gamma)
    kernel.diagonal().add_(RIDGE)
    targets = functional.one_hot(label_indices, len(labels)) * UNCALIBRATED_SCALE
    coefficients = torch.cholesky_solve(targets, torch.linalg.cholesky(kernel))
    return ClassifierHead(labels, support, coefficients, gamma, max_length)


def calibrate_head(head: ClassifierHead, embeddings: Tensor, label_indices: Tensor) -> tuple[ClassifierHead, float]:
    """Return `head` with the temperature that best predicts held-out `label_indices`, and its loss on them."""
    outputs = head.compute_logits(embeddings) / UNCALIBRATED_SCALE
    scale = fit_scale(outputs, label_indices)
    calibrated = replace(head, coefficients=head.coefficients * (scale / UNCALIBRATED_SCALE))
    return calibrated, float(functional.cross_entropy(scale * outputs, label_indices))


def fit_scale(outputs: Tensor, label_indices: Tensor) -> float:
    """Return the factor of `outputs` whose softmax best predicts `label_indices` (Guo et al., 2017).

    The targets are smoothed as in Platt (1999), so that a few correct examples do not yield a probability of 1.
    """
    smoothing = 1 / (len(label_indices) + 2)

    def compute_loss(scale: float) -> float:
        return float(functional.cross_entropy(scale * outputs, label_indices, label_smoothing=smoothing))

    return min(CALIBRATION_SCALES, key=compute_loss)
