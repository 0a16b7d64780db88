"""Attention over a tree of tokens, in which a node sees its ancestors. Fully masked blocks are skipped."""

import logging
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from training.data.packing import Example, Pack, TokenSequence
from training.model.flex import FlexTree

ATTENTION_IMPLEMENTATION = "token_tree"
# Small blocks waste the least arithmetic, but a GPU loses more on starting each one.
MIN_BLOCK_SIZE = {"cpu": 64, "cuda": 1024}
FLOAT32_MAX_KEYS = {"cpu": 400, "cuda": 0}  # With fewer keys, a CPU's bfloat16 kernel is the slower one.
log = logging.getLogger(__name__)


class BlockTree:
    """A pack's nodes cut into blocks of queries. A block sees only itself and the ancestors of its first node."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        self.calls = 0
        self.blocks: list[tuple[Tensor, Tensor]] = []  # (queries, keys)
        start, min_block_size = 0, MIN_BLOCK_SIZE[pack.device.type]
        while start < len(pack.ids):
            ancestors = np.flatnonzero(pack.ends[:start] > start)
            # Blocks grow with their depth, so that the copies of their keys stay linear in the length.
            queries = np.arange(start, min(start + max(min_block_size, len(ancestors) // 2), len(pack.ids)))
            self.blocks.append((pack.to_tensor(queries), pack.to_tensor(np.concatenate([ancestors, queries]))))
            start += len(queries)
        self.keys = torch.cat([keys for _, keys in self.blocks])
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """(1, heads, nodes, width) in, (1, nodes, heads, width) out. `sinks` is one more logit for each head."""
        heads, group = key.shape[1], query.shape[1] // key.shape[1]

        def split_blocks(states: Tensor) -> list[Tensor]:
            gathered = states[0].transpose(0, 1).index_select(0, self.keys)  # (keys, heads, width)
            return [block.transpose(0, 1)[None] for block in gathered.split([len(keys) for _, keys in self.blocks])]

        def attend_block(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            """The query heads that share a key head are laid end to end, which makes fewer and larger products."""
            stacked, compute_dtype = q.reshape(1, heads, -1, q.shape[-1]), mask.dtype
            if sinks is not None:  # One more key, of zeros, whose score comes from the mask.
                column = sinks.to(compute_dtype).repeat_interleave(q.shape[2]).view(1, heads, -1, 1)
                mask = torch.cat([mask.expand(1, heads, -1, -1), column], dim=-1)
                k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
            output = scaled_dot_product_attention(
                stacked.to(compute_dtype), k.to(compute_dtype), v.to(compute_dtype), mask, scale=scale
            )
            return output.to(v.dtype).reshape(*q.shape[:-1], -1).transpose(1, 2)

        queries = query.split([len(queries) for queries, _ in self.blocks], dim=2)
        masks = self._get_layer_masks(window, group, value.dtype)
        return torch.cat(list(map(attend_block, queries, split_blocks(key), split_blocks(value), masks)), dim=1)

    def _get_layer_masks(self, window: int | None, group: int, dtype: torch.dtype) -> list[Tensor]:
        """What is added to each block's scores, in the type that the block is to be computed in. Layers share them."""
        if (cache_key := (window, group, dtype)) not in self._masks:
            float32_max_keys = FLOAT32_MAX_KEYS[self.pack.device.type]
            self._masks[cache_key] = [
                self._build_mask(q[:, None], k, window)
                .to(torch.float32 if len(k) < float32_max_keys else dtype)
                .repeat(group, 1)
                for q, k in self.blocks
            ]
        return self._masks[cache_key]

    def _build_mask(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
        ends, positions = self.pack.to_tensor(self.pack.ends), self.pack.to_tensor(self.pack.positions)
        visible = (keys <= queries) & (queries < ends[keys])
        if window:
            visible &= positions[queries] - window < positions[keys]
        return torch.where(visible, 0.0, -torch.inf)


Tree = BlockTree | FlexTree


def list_tree_classes(device: torch.device) -> list[type[Tree]]:
    """The ways to attend over a tree on this device, fastest first."""
    return [FlexTree, BlockTree] if device.type == "cuda" else [BlockTree]


@cache
@torch.enable_grad()
def is_flex_attention_correct(
    device: torch.device, dtype: torch.dtype, scale: float | None, *shapes: tuple[int, int]
) -> bool:
    """Whether flex attention compiles, and gives the outputs and gradients of `BlockTree`.

    `shapes` holds (heads, width) of the queries, keys and values. The kernels compiled here are those that train.
    """
    pack = Pack([Example([TokenSequence.from_scored_ids([0] * 500 + [branch] * 400) for branch in (1, 2)])], device)
    generator = torch.Generator(device).manual_seed(0)
    inputs = [
        torch.randn(1, heads, len(pack.ids), width, generator=generator, device=device) for heads, width in shapes
    ]

    def compute_output_and_gradients(tree: Tree, precision: torch.dtype) -> list[Tensor]:
        query, key, value = (part.to(dtype).to(precision).detach().requires_grad_() for part in inputs)
        output = tree.attend(query, key, value, scale, None, None)
        return [output.detach(), *torch.autograd.grad(output.square().sum(), (query, key, value))]

    try:
        pairs = zip(
            compute_output_and_gradients(FlexTree(pack), dtype),
            compute_output_and_gradients(BlockTree(pack), torch.float32),
            strict=True,
        )
        errors = [float((flex - expected).norm() / expected.norm()) for flex, expected in pairs]
        problem = "" if all(error < 0.1 for error in errors) else f"its relative errors are {errors}"
    except Exception as error:  # It needs Triton and a C compiler, each with errors of its own.
        problem = repr(error)
    if problem:
        log.warning("Flex attention does not work for this model, so a slower kernel is used: %s", problem)
    return not problem


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, tree: Tree, **options: Any
) -> tuple[Tensor, None]:
    """A transformers attention function."""
    if any(options.get(name) is not None for name in ("softcap", "position_bias")):
        raise NotImplementedError("This attention changes its scores in a way that the fused kernel cannot.")
    tree.calls += 1
    settings = options.get("scaling"), options.get("sliding_window"), options.get("s_aux")
    with torch.autocast(query.device.type, enabled=False):
        shapes = [(part.shape[1], part.shape[3]) for part in (query, key, value)]
        if isinstance(tree, FlexTree) and not is_flex_attention_correct(
            query.device, value.dtype, settings[0], *shapes
        ):
            raise NotImplementedError("Flex attention cannot compute this layer.")
        return tree.attend(query, key, value, *settings), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, attend)
