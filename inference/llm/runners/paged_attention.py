"""Attention over the paged KV cache in a transformers model. All other layers see the sequences end to end."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from inference.llm.runners.base import BLOCK, Segment, get_layer_window, get_output_rows
from inference.transformers_internals import use_attention_implementation

ATTENTION = "whetstone_paged"
# Not cuDNN, which plans anew for each shape, and the keys grow at every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PagedCache:
    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values [slot, head, size], allocated at first use


class AttentionGroup:
    """Segments with the same number of tokens, which attend in one call."""

    def __init__(self, rows: Tensor, positions: Tensor, slots: Tensor) -> None:
        """`rows` and `positions` are [segment, token]. `slots` is [segment, key], padded with slots that are finite."""
        self.rows, self.slots = rows, slots
        self.distance = positions[:, None, :, None] - torch.arange(slots.shape[1], device=slots.device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def read(self, store: Tensor) -> Tensor:
        return store.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape).transpose(1, 2)

    def get_mask(self, window: int | None, heads_per_key: int, dtype: torch.dtype) -> Tensor:
        """Return what is added to the scores. Layers share it."""
        if (window, heads_per_key) not in self._masks:
            visible = (self.distance >= 0) & (self.distance < window) if window else self.distance >= 0
            mask = torch.where(visible, 0.0, -torch.inf).to(dtype)
            self._masks[window, heads_per_key] = mask.tile(heads_per_key, 1)
        return self._masks[window, heads_per_key]


@dataclass
class PagedStep:
    """One forward pass. All tensors are on the model's device."""

    cache: PagedCache
    tokens: Tensor  # [row]
    positions: Tensor  # [row]
    written_slots: Tensor  # [row]
    output_rows: Tensor
    groups: list[AttentionGroup]
    layer: int = 0

    @classmethod
    def from_segments(cls, cache: PagedCache, segments: list[Segment], device: torch.device) -> "PagedStep":
        members: dict[tuple[int, int], list[tuple[int, Segment, Tensor]]] = {}
        written_slots, row = [], 0
        for segment in segments:
            slots = (torch.tensor(segment.blocks)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[: segment.end]
            written_slots.append(slots[segment.start :])
            # Lengths within a group differ by at most a factor of two, and so does the work on padding.
            group_key = len(segment.tokens), max(segment.end, 128).bit_length()
            members.setdefault(group_key, []).append((row, segment, slots))
            row += len(segment.tokens)
        return cls(
            cache,
            torch.tensor([token for segment in segments for token in segment.tokens], device=device),
            torch.tensor([i for segment in segments for i in range(segment.start, segment.end)], device=device),
            torch.cat(written_slots).to(device),
            torch.tensor(get_output_rows(segments), dtype=torch.long, device=device),
            [_build_group(group, device) for group in members.values()],
        )

    def run(self, model: Any) -> Tensor:
        """Return the logits of `output_rows`."""
        reset_token = _current_step.set((self, model.config.get_text_config()))
        try:
            with use_attention_implementation(model.config, ATTENTION), sdpa_kernel(_BACKENDS):
                inputs = {"input_ids": self.tokens[None], "position_ids": self.positions[None]}
                return model(**inputs, logits_to_keep=self.output_rows, use_cache=False).logits[0]
        finally:
            _current_step.reset(reset_token)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Store the next layer's `key` and `value`, and attend. All tensors are [row, head, size]."""
        if self.layer == len(self.cache.layers):
            keys, values = (query.new_empty(self.cache.blocks * BLOCK, *part.shape[1:]) for part in (key, value))
            self.cache.layers.append((keys, values))
        keys, values = self.cache.layers[self.layer]
        self.layer += 1
        keys.index_copy_(0, self.written_slots, key.to(query.dtype))
        values.index_copy_(0, self.written_slots, value.to(query.dtype))
        result = query.new_empty(*query.shape[:2], values.shape[2])
        for group in self.groups:
            # The heads that share a key head go in as further queries of it: with a mask, `enable_gqa` would take
            # a GPU's slow math kernel.
            shared = query[group.rows].unflatten(2, (keys.shape[1], -1)).permute(0, 2, 3, 1, 4)
            mask = group.get_mask(window, shared.shape[2], query.dtype)
            attended = scaled_dot_product_attention(
                shared.flatten(2, 3), group.read(keys), group.read(values), attn_mask=mask, scale=scale
            )
            attended = attended.unflatten(2, shared.shape[2:4]).permute(0, 3, 1, 2, 4).flatten(2, 3)
            # Autocast may have narrowed it.
            result.index_copy_(0, group.rows.flatten(), attended.flatten(0, 1).to(result.dtype))
        return result


def _build_group(members: list[tuple[int, Segment, Tensor]], device: torch.device) -> AttentionGroup:
    """Each member is a segment's first row, the segment, and the cache slots of its whole sequence."""
    first_rows, segments, slot_lists = zip(*members, strict=True)
    offsets = torch.arange(len(segments[0].tokens))
    rows = torch.tensor(first_rows)[:, None] + offsets
    positions = torch.tensor([segment.start for segment in segments])[:, None] + offsets
    padding_slot = int(slot_lists[0][0])
    slots = pad_sequence(list(slot_lists), batch_first=True, padding_value=padding_slot)
    slots = pad(slots, (0, -slots.shape[1] % BLOCK), value=padding_slot)  # GPU kernels need an aligned mask.
    return AttentionGroup(rows.to(device), positions.to(device), slots.to(device))


_current_step: ContextVar[tuple[PagedStep, Any]] = ContextVar("step")  # with the model's text config


def _attend_paged(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> tuple[Tensor, None]:
    step, config = _current_step.get()
    window = options.get("sliding_window", get_layer_window(config, step.layer))
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return step.attend(query, key, value, options.get("scaling"), window)[None], None


AttentionInterface.register(ATTENTION, _attend_paged)
