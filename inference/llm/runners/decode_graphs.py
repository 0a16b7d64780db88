"""Decoding steps as CUDA graphs. Without them, a GPU spends most of a step waiting for Python to launch its kernels."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inference.llm.runners.base import BLOCK, Segment, count_blocks
from inference.llm.runners.paged_attention import AttentionGroup, PagedCache, PagedStep

ROW_COUNTS = (16, 64)  # A step is padded to one of these, and its keys to a multiple of BLOCK_STEP blocks.
BLOCK_STEP = 16
log = logging.getLogger(__name__)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    table: Tensor
    logits: Tensor


class DecodeGraphs:
    """Captures a graph for each padded shape. Only one thread may use CUDA meanwhile.

    A graph reads the weights where they were at its capture, so it is valid while they are updated in place.
    """

    def __init__(self, model: Any, cache: PagedCache) -> None:
        self._model, self._cache = model, cache
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._is_enabled = True

    def run(self, segments: list[Segment]) -> Tensor | None:
        """Return the step's logits, or None if it is not one token of each sequence or the model cannot be captured."""
        is_decoding = all(len(s.tokens) == s.outputs == 1 and s.adapter is None for s in segments)
        if not (self._is_enabled and is_decoding and len(segments) <= ROW_COUNTS[-1]):
            return None
        table = build_decode_table(segments)
        if table.shape not in self._graphs:
            try:
                self._graphs[table.shape] = self._capture(table.to(self._model.device))
            except RuntimeError as error:  # torch's type for a host synchronization, and for a lack of memory
                log.warning("Rollouts run without CUDA graphs: %s", str(error).partition("\n")[0])
                self._is_enabled = False
                return None
        captured = self._graphs[table.shape]
        captured.table.copy_(table)
        captured.graph.replay()
        return captured.logits[: len(segments)]

    def _capture(self, table: Tensor) -> _Graph:
        if not self._graphs:
            with _forbid_synchronization():  # A failed capture, unlike this trial, can leave CUDA unusable.
                run_decode_table(self._model, self._cache, table)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory_pool, capture_error_mode="thread_local"):
            logits = run_decode_table(self._model, self._cache, table)
        return _Graph(graph, table, logits)


def build_decode_table(segments: list[Segment]) -> Tensor:
    """Return a row for each segment: its token, its position and its blocks. Padding rows repeat the first."""
    row_count = next(count for count in ROW_COUNTS if count >= len(segments))
    block_count = count_blocks(max(segment.end for segment in segments))
    table = np.zeros((row_count, 2 + block_count + -block_count % BLOCK_STEP), np.int64)
    for row, segment in zip(table, segments, strict=False):
        blocks = segment.blocks[: count_blocks(segment.end)]
        row[: 2 + len(blocks)] = segment.tokens[0], segment.start, *blocks
    table[len(segments) :] = table[0]
    return torch.from_numpy(table)


def run_decode_table(model: Any, cache: PagedCache, table: Tensor) -> Tensor:
    """Return the logits of each row of `table`. The operations depend only on its shape."""
    tokens, positions, blocks = table[:, 0], table[:, 1:2], table[:, 2:]
    slots = (blocks[:, :, None] * BLOCK + torch.arange(BLOCK, device=table.device)).flatten(1)
    is_written = torch.arange(slots.shape[1], device=table.device) <= positions
    slots = torch.where(is_written, slots, slots[:, :1])
    rows = torch.arange(len(table), device=table.device)
    group = AttentionGroup(rows[:, None], positions, slots)
    return PagedStep(cache, tokens, positions[:, 0], slots.gather(1, positions)[:, 0], rows, [group]).run(model)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
