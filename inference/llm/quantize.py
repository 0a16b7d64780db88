"""Packing a weight matrix into one of the kernels' formats, and reading it back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from inference.errors import Refused
from inference.llm.kernels.formats import BFLOAT16, FLOAT32, GROUP, PANEL, Scheme
from inference.llm.kernels.memory import allocate_lazy_zeros
from inference.llm.kernels.packing import pack_panel
from inference.llm.kernels.program import Program, Stage, StepCount
from inference.llm.kernels.targets import Target

PARTS = ("codes", "scales", "units", "bias")
_CHUNK = 2**20  # weights packed at once: few enough to stay in the CPU's cache


def pad_to_panel(outputs: int) -> int:
    return outputs + -outputs % PANEL


@dataclass
class Matrix:
    """A linear layer, or several experts one after another, padded with zeros to whole panels and groups."""

    scheme: Scheme
    height: int  # the outputs of one expert, with their padding
    inputs: int  # without padding
    codes: np.ndarray  # uint8 [panel, word, channel, 4]
    scales: np.ndarray  # int8 [panel, group, channel]
    units: np.ndarray  # float32 [row]: what a scale of 1 is worth
    bias: np.ndarray  # float32 [row]

    @classmethod
    def create_zeros(
        cls,
        scheme: Scheme,
        outputs: int,
        inputs: int,
        experts: int = 1,
        allocate: Callable[..., Any] = allocate_lazy_zeros,
    ) -> "Matrix":
        panels, groups = experts * pad_to_panel(outputs) // PANEL, -(-inputs // GROUP)
        codes = allocate((panels, groups * scheme.bits, PANEL, 4), np.uint8)
        scales = allocate((panels, groups * scheme.quantized, PANEL), np.int8)
        units, bias = (allocate((panels * PANEL,), np.float32) for _ in range(2))
        return cls(scheme, pad_to_panel(outputs), inputs, codes, scales, units, bias)

    @property
    def groups(self) -> int:
        return -(-self.inputs // GROUP)

    def get_expert(self, number: int) -> "Matrix":
        count = len(self.units) // self.height
        parts = {name: getattr(self, name) for name in PARTS}
        return replace(
            self, **{name: a.reshape(count, len(a) // count, *a.shape[1:])[number] for name, a in parts.items()}
        )

    @torch.no_grad()
    def write(self, row: int, weight: torch.Tensor, target: Target, importance: np.ndarray | None = None) -> None:
        """Packs `weight` [out, in] into the rows from `row` on, which starts a panel.

        `importance` is the mean square of each input. int4 rounds the weights of large inputs with most care.
        """
        width = self.groups * GROUP
        importance = np.ones(width, np.float32) if importance is None else np.pad(importance, (0, width - self.inputs))
        for chunk in weight.split(pad_to_panel(max(1, _CHUNK // width))):
            if len(chunk) % PANEL or width > self.inputs:
                chunk = pad(chunk, (0, width - self.inputs, 0, -len(chunk) % PANEL))
            rows = slice(row, row := row + len(chunk))
            panels = slice(rows.start // PANEL, rows.stop // PANEL)
            if not self.scheme.quantized:
                words = chunk.to(getattr(torch, self.scheme.name)).contiguous().view(torch.int32)
                self.codes[panels], self.units[rows] = _to_panels(words)[..., None].view(np.uint8), 1
                continue
            packed = self.codes[panels], self.scales[panels].view(np.uint8), self.units[rows]
            call = pack_panel(_to_panels(chunk.float()), importance, self.groups, *packed, scheme=self.scheme)
            Program([Stage(call, StepCount(1, 1), len(chunk) // PANEL)], target, chunk.nbytes).run()
            if not np.isfinite(self.units[rows]).all():
                raise Refused("The model's weights are damaged: some are not numbers.")

    def dequantize_rows(self, ids: np.ndarray) -> np.ndarray:
        """Rows of the weight, as float32."""
        panels, channels = np.divmod(ids, PANEL)
        codes, scheme = self.codes.view(np.uint32)[panels, :, channels].view(np.uint8), self.scheme
        if scheme == FLOAT32:
            weights = codes.view(np.float32)
        elif scheme == BFLOAT16:
            weights = (codes.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            codes = codes if scheme.bits == 8 else np.stack([codes & 15, codes >> 4], axis=2)
            levels = np.array(scheme.levels, np.float32)[codes] if scheme.levels else codes - np.float32(scheme.zero)
            scales = self.scales[panels, :, channels] * self.units[ids, None]
            weights = levels.reshape(len(ids), self.groups, GROUP) * scales[..., None]
        return weights.reshape(len(ids), self.groups * GROUP)[:, : self.inputs]


def _to_panels(rows: torch.Tensor) -> np.ndarray:
    return rows.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous().numpy()
