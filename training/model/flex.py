"""Attention over a token tree with torch's flex attention, for GPUs. No mask of tokens by tokens is ever built."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from training.data.packing import Pack

BLOCK_SIZE = 128


class FlexTree:
    """The interface of `attention.BlockTree`. Nodes are padded to whole blocks, so that few shapes are compiled."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        self.calls = 0
        self._masks: dict[int | None, BlockMask] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = build_block_mask(self.pack, window)
        size = query.shape[2]
        padding = 0, 0, 0, 0, 0, compute_padded_length(size) - size
        padded = [pad(part.to(value.dtype).transpose(1, 2), padding).transpose(1, 2) for part in (query, key, value)]
        output, extra = _compile_kernel(query.device.type)(
            *padded, block_mask=self._masks[window], scale=scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        if sinks is not None:  # A sink takes its share of the softmax, and has no value.
            output = output * torch.sigmoid(extra.lse - sinks[:, None]).unsqueeze(-1).to(output.dtype)
        return output[:, :, :size].transpose(1, 2)


def compute_padded_length(nodes: int) -> int:
    """Whole blocks. No padding at all, or a single block, would each be compiled as a case of its own."""
    return max(2, nodes // BLOCK_SIZE + 1) * BLOCK_SIZE


def build_block_mask(pack: Pack, window: int | None) -> BlockMask:
    """Which blocks of keys each block of queries sees whole or in part, from the ends of the nodes' subtrees."""
    padding = np.arange(len(pack.ids), compute_padded_length(len(pack.ids)))  # Each sees only itself.
    ends, positions = np.concatenate([pack.ends, padding + 1]), np.concatenate([pack.positions, padding * 0])
    block_ends, depths = ends.reshape(-1, BLOCK_SIZE), positions.reshape(-1, BLOCK_SIZE)
    starts = np.arange(0, len(ends), BLOCK_SIZE)
    first_query = starts[:, None]
    partly_visible = (starts <= first_query) & (first_query < block_ends.max(1))
    fully_visible = (starts < first_query) & (first_query + BLOCK_SIZE <= block_ends.min(1))
    if window:
        partly_visible &= depths.min(1)[:, None] - depths.max(1) < window
        fully_visible &= depths.max(1)[:, None] - depths.min(1) < window
    end_of, position_of, max_distance = (pack.to_tensor(part).int() for part in (ends, positions, window or len(ends)))

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end_of[key]) & (position_of[query] - position_of[key] < max_distance)

    def list_key_blocks(blocks: np.ndarray) -> list[Tensor]:
        """For each block of queries, the number of its blocks of keys, and their indexes."""
        parts = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
        return [pack.to_tensor(part).int()[None, None] for part in parts]

    (counts, indexes), (full_counts, full_indexes) = (
        list_key_blocks(partly_visible & ~fully_visible),
        list_key_blocks(fully_visible),
    )
    return BlockMask.from_kv_blocks(counts, indexes, full_counts, full_indexes, BLOCK_SIZE, is_visible)


@cache
def _compile_kernel(device: str) -> Any:
    """On a CPU it runs uncompiled and without gradients, which serves only to test it."""
    if device != "cuda":
        return flex_attention
    # Past the limit it would run uncompiled, which holds the scores of all tokens by all tokens.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.specialize_float = True  # The kernel's scale must be a constant.
    return torch.compile(flex_attention, dynamic=True)
