"""One step's tokens, as the arrays that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inference.llm.kernels.attention import SPAN, TILE
from inference.llm.kernels.layers import Rows
from inference.llm.kernels.memory import allocate_lazy_zeros
from inference.llm.kernels.program import StepCount
from inference.llm.kernels.recurrent import SEQUENCE_WORDS
from inference.llm.runners.base import Segment, count_blocks


@dataclass(frozen=True)
class Capacity:
    blocks: int  # of the KV cache
    context: int  # tokens of one sequence
    state_slots: int
    float16_cache: bool


class TokenRows(Rows):
    """The first so many of a step's rows."""

    def __init__(self, max_rows: int, spans: int) -> None:
        super().__init__(max_rows)
        self.tiles, self.tile_spans = StepCount(max_rows), StepCount(max_rows * spans)


class Batch:
    """The rows whose logits are requested come first. Once the last KV cache is written, only they are computed."""

    def __init__(self, max_rows: int, capacity: Capacity) -> None:
        self.max_rows, self.capacity = max_rows, capacity
        self.spans = StepCount(-(-capacity.context // SPAN))
        self.all, self.outputs = TokenRows(max_rows, self.spans.max_count), TokenRows(max_rows, self.spans.max_count)
        self.segments = StepCount(max_rows)
        # For each row: `lengths` is that of its sequence, `tables` where its blocks start in `all_tables`, `adapters`
        # the address of its adapter's table or 0.
        self._per_row = allocate_lazy_zeros((6, max_rows), np.int64)
        self.tokens, self.positions, self.lengths, self.tables, self.adapters, self.snapshots = self._per_row
        self.all_tables = allocate_lazy_zeros((max_rows * count_blocks(capacity.context),), np.int64)
        self.tiles, self.order = (
            allocate_lazy_zeros((2 * max_rows,), np.int64),
            allocate_lazy_zeros((max_rows,), np.int64),
        )
        self.sequences = allocate_lazy_zeros((SEQUENCE_WORDS * max_rows,), np.int64)
        self.feeds: list[Callable[[], object]] = []  # They fill the other inputs of a program from these.

    @property
    def rows(self) -> int:
        return self.all.count.array[0]

    def fill(self, segments: list[Segment], adapters: list[int]) -> None:
        blocks: list[int] = []
        tables = []
        for segment in segments:
            tables.append(len(blocks))
            blocks += self._get_blocks(segment)
        rows: list[tuple[int, ...]] = []
        tiles: list[int] = []
        row_orders: list[list[int]] = [[] for _ in segments]
        self.spans.set(-(-max(segment.end for segment in segments) // SPAN))
        for row_set in self.outputs, self.all:
            for segment, table, adapter, order in zip(segments, tables, adapters, row_orders, strict=True):
                cut, first, length = segment.end - segment.outputs, len(rows), max(segment.length, segment.end)
                rows += [
                    (segment.tokens[i - segment.start], i, length, table, adapter, segment.snapshots.get(i + 1, -1))
                    for i in (range(cut, segment.end) if row_set is self.outputs else range(segment.start, cut))
                ]
                order[:0] = range(first, len(rows))
                for start in range(first, len(rows), TILE):
                    tiles += start, min(start + TILE, len(rows))
            row_set.set(len(rows), any(adapters))
            row_set.tiles.set(len(tiles) // 2)
            row_set.tile_spans.set(len(tiles) // 2 * self.spans.array[0])
        self._per_row.T[: len(rows)], self.tiles[: len(tiles)], self.all_tables[: len(blocks)] = rows, tiles, blocks
        if self.capacity.state_slots:
            self._fill_sequences(segments, row_orders)
        for feed in self.feeds:
            feed()

    def _get_blocks(self, segment: Segment) -> list[int]:
        blocks = segment.blocks[: count_blocks(segment.end)]
        if len(blocks) < count_blocks(segment.end) or max(blocks) >= self.capacity.blocks:
            raise ValueError("A segment lies outside the KV cache.")
        return blocks

    def _fill_sequences(self, segments: list[Segment], row_orders: list[list[int]]) -> None:
        self.segments.set(len(segments))
        end = 0
        for i, (segment, order) in enumerate(zip(segments, row_orders, strict=True)):
            if max([segment.slot, *segment.snapshots.values()]) >= self.capacity.state_slots:
                raise ValueError("A segment's recurrent state has no slot.")
            start, end = end, end + len(order)
            self.order[start:end] = order
            self.sequences[i * SEQUENCE_WORDS : (i + 1) * SEQUENCE_WORDS] = segment.slot, start, end
