"""Convolutional, state-space and linear-attention layers in a token tree.

Such a mixer reads its tokens in order and cannot branch, so it gets the tree's sequences as padded rows. Its linear
projections, which are most of its work, still compute each node once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inference.architecture import get_linear_shape
from training.data.packing import Pack

MIN_ROW_FILL = 0.4  # of a padded row; a shorter sequence starts another batch of rows


@dataclass(frozen=True)
class PaddedRows:
    """Some of a pack's sequences, of like length, padded at the end."""

    nodes: Tensor  # the distinct nodes that they pass through
    node_indices: Tensor  # (rows, length): indexes into `nodes`
    first_positions: Tensor  # for each of `nodes`, one place in the flattened rows where it stands

    def expand(self, states: Tensor) -> Tensor:
        """(nodes, width) -> (rows, length, width)"""
        return states.index_select(0, self.node_indices.flatten()).unflatten(0, self.node_indices.shape)

    def collect(self, states: Tensor) -> Tensor:
        """(rows, length, width) -> (nodes, width)"""
        return states.flatten(0, 1).index_select(0, self.first_positions)


def build_padded_rows(pack: Pack) -> tuple[list[PaddedRows], Tensor]:
    """The batches of rows, and for each node of the pack its place among all their `nodes`, end to end."""
    leaves = [
        path for path in {int(path[-1]): path for path in pack.paths}.values() if pack.ends[path[-1]] == path[-1] + 1
    ]
    groups: list[list[np.ndarray]] = []
    for path in sorted(leaves, key=len, reverse=True):
        if not groups or len(path) < MIN_ROW_FILL * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(path)
    batches, all_nodes = [], []
    for group in groups:
        # Padding repeats a row's last node, after the place where that node really stands.
        padded = np.stack([np.pad(path, (0, len(group[0]) - len(path)), "edge") for path in group])
        nodes, first_positions, node_indices = np.unique(padded, return_index=True, return_inverse=True)
        batches.append(
            PaddedRows(
                pack.to_tensor(nodes), pack.to_tensor(node_indices).view(padded.shape), pack.to_tensor(first_positions)
            )
        )
        all_nodes.append(nodes)
    return batches, pack.to_tensor(np.unique(np.concatenate(all_nodes), return_index=True)[1])


class Mixers:
    """Takes over a model's recurrent layers. While `tree` is None, they are what they were."""

    def __init__(self, model: nn.Module) -> None:
        self.tree: Any = None
        self._rows: PaddedRows | None = None
        self._layout: tuple[Pack, list[PaddedRows], Tensor] | None = None
        for mixer in model.modules():
            if any(isinstance(child, nn.Conv1d) for child in mixer.children()):
                mixer.forward = partial(self._forward_mixer, mixer.forward)
                for child in mixer.children():
                    if get_linear_shape(getattr(child, "base", child)):
                        child.forward = partial(self._forward_projection, child.forward)

    def _forward_mixer(self, forward: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        if self.tree is None:
            return forward(*arguments, **options)
        self.tree.calls += 1
        if not self._layout or self._layout[0] is not self.tree.pack:
            self._layout = self.tree.pack, *build_padded_rows(self.tree.pack)
        _, batches, order = self._layout
        states, outputs = (arguments[0] if arguments else options["hidden_states"])[0], []
        try:
            for rows in batches:
                self._rows = rows
                outputs.append(rows.collect(forward(rows.expand(states.index_select(0, rows.nodes)))))
        finally:
            self._rows = None
        return torch.cat(outputs).index_select(0, order)[None]

    def _forward_projection(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        rows = self._rows
        return rows.expand(forward(rows.collect(x))) if rows and x.shape[:-1] == rows.node_indices.shape else forward(x)
