"""Attention over the paged KV cache.

A layer's cache is [keys and values, head, block], and a block holds keys as [size, token] and values as [token, size].
Keys are cut into spans, and a task attends over one span for a tile of a sequence's rows. Each sum is taken in an
order that depends only on positions, so a row's result does not depend on what else is in the batch.
"""

from dataclasses import dataclass
from typing import Any

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.formats import Scheme
from inference.llm.kernels.language import (
    F16,
    F32,
    I32,
    LANES,
    ByteRows,
    Bytes,
    FloatRows,
    Floats,
    Integers,
    Pointer,
    Real,
    Value,
    Variable,
    allocate_local,
    as_value,
    emit_if,
    exp,
    fma,
    loop,
    maximum,
    minimum,
    reciprocal,
    reduce_max,
    reduce_sum,
    select,
    sigmoid,
    vector,
)
from inference.llm.kernels.rows import compute_inverse_rms, get_result_sizes, pack_row
from inference.llm.kernels.targets import compiling_for
from inference.llm.runners.base import BLOCK

SPAN = 512
TILE = 12  # rows
MASKED_SCORE = -1e30  # a score that gets no weight
_MAX_QUERIES, _MAX_BLOCKS = 12, 4  # scored at once
_SCORES = SPAN + _MAX_BLOCKS * BLOCK  # room for one query's


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    gated: bool  # each query is followed by a gate for its head's output
    float16: bool  # the cache's type

    @property
    def stride(self) -> int:
        """From one query to the next."""
        return self.size * (1 + self.gated)

    @property
    def partial(self) -> int:
        """A span's result for one head: weighted values, the largest score, the sum of weights, and padding."""
        return self.size + LANES

    @property
    def element(self) -> Any:
        return F16 if self.float16 else F32

    def cache_bytes(self, blocks: int) -> int:
        return 2 * self.keys * blocks * BLOCK * self.size * (2 if self.float16 else 4)

    def get_block_pointers(self, cache: Pointer, blocks: Value, head: Value, index: Value) -> tuple[Pointer, Pointer]:
        keys = cache.to(self.element) + (head * blocks + index) * (BLOCK * self.size)
        return keys, keys + blocks * (self.keys * BLOCK * self.size)


def _get_cache_sizes(a: Any) -> dict[str, Any]:
    rows = len(a.queries)
    sizes = {"positions": rows, "tables": rows, "all_tables": 1, "cache": a.heads.cache_bytes(a.blocks)}
    return sizes | {"queries": (len(a.positions), a.heads.queries * a.heads.stride)}


def _get_rotate_sizes(a: Any) -> dict[str, Any]:
    new = (a.rows, a.heads.keys * a.heads.size) if a.stores else 0
    norms = (2, a.heads.size) if a.normalized else 0
    return _get_cache_sizes(a) | {"keys": new, "values": new, "angles": (a.rows, a.rotary + 1), "norms": norms}


@kernel(_get_rotate_sizes)
def rotate_and_store(
    row: Value,
    queries: FloatRows,
    positions: Integers,
    tables: Integers,
    all_tables: Integers,
    cache: Bytes,
    blocks: Value,
    keys: FloatRows,
    values: FloatRows,
    angles: FloatRows,
    norms: FloatRows,
    epsilon: Real,
    scale: Real,
    *,
    heads: Heads,
    rotary: int,
    normalized: bool,
    normalized_values: bool,
    stores: bool,
) -> None:
    """RoPE on the first `rotary` channels of each head. `angles` holds a row's cosines, its sines, and a factor for
    its queries. `norms` holds the weights with which queries and keys are normalized first."""
    size, half = heads.size, rotary // 2

    def prepare(source: Pointer, norm: Pointer, target: Pointer, factor: Any) -> None:
        factor = compute_inverse_rms(source, as_value(size), epsilon) * factor if normalized else factor
        with loop(0, size, LANES) as column:
            value = source.load(column) * factor
            target[column] = value * norm.load(column) if normalized else value
        step = next(lanes for lanes in (LANES, 8, 4, 2, 1) if half % lanes == 0)
        with loop(0, half, step) as column:
            first, second = target.load(column, step), target.load(column + half, step)
            cos, sin = angles[row].load(column, step), angles[row].load(column + half, step)
            target[column], target[column + half] = first * cos - second * sin, second * cos + first * sin

    with loop(0, heads.queries) as head:
        query = queries[row] + head * heads.stride
        prepare(query, norms[0], query, scale * angles[row][rotary])
    if not stores:
        return
    index, slot = all_tables[tables[row] + positions[row] // BLOCK], positions[row] % BLOCK
    key, narrowed = allocate_local(F32, size), allocate_local(heads.element, size)
    with loop(0, heads.keys) as head:
        cached_keys, cached_values = heads.get_block_pointers(cache, blocks, head, index)
        prepare(keys[row] + head * size, norms[1], key, 1.0)
        value = values[row] + head * size
        factor = compute_inverse_rms(value, as_value(size), epsilon) if normalized_values else 1.0
        with loop(0, size, LANES) as column:
            narrowed[column] = key.load(column).convert("fptrunc", heads.element)
            cached_values[slot * size + column] = (value.load(column) * factor).convert("fptrunc", heads.element)
        with loop(0, size) as i:
            cached_keys[i * BLOCK + slot] = narrowed[i]


def _get_partial_sizes(a: Any) -> dict[str, Any]:
    return {"span_count": 1, "partials": len(a.positions) * a.max_spans * a.heads.queries * a.heads.partial}


@kernel(lambda a: _get_cache_sizes(a) | _get_partial_sizes(a) | {"tiles": 2 * len(a.positions), "tile_count": 1})
def attend(
    task: Value,
    queries: FloatRows,
    positions: Integers,
    tables: Integers,
    all_tables: Integers,
    cache: Bytes,
    blocks: Value,
    tiles: Integers,
    tile_count: Integers,
    window: Value,
    span_count: Integers,
    max_spans: Value,
    partials: Floats,
    *,
    heads: Heads,
) -> None:
    """`tiles` holds each tile's first row and its end. The queries that share a key head are taken together, from as
    many rows as the registers hold, so that each key and value is loaded once for all of them."""
    spans, group, size = span_count[0], heads.queries // heads.keys, heads.size
    tile, span, head = tiles + task % tile_count[0] * 2, task // tile_count[0] % spans, task // tile_count[0] // spans
    max_queries = min(_MAX_QUERIES, compiling_for.get().accumulators)
    together, scores = allocate_local(F32, max_queries * size), allocate_local(F32, max_queries * _SCORES)

    def attend_together(row: Value, rows: int, member: Value, members: int) -> None:
        """Query `i` is that of head `member + i % members` in row `row + i // members`."""
        start = maximum(positions[row] + 1 - window, span * SPAN)
        end = minimum(positions[row] + rows, (span + 1) * SPAN)
        first, last, count = start // BLOCK, (end + (BLOCK - 1)) // BLOCK, rows * members
        by_position = scores + first * -BLOCK

        def get_block(number: Value) -> tuple[Pointer, Pointer]:
            return heads.get_block_pointers(cache, blocks, head, all_tables[tables[row] + minimum(number, last - 1)])

        def get_partial(i: Value) -> Pointer:
            query = member + i % members
            return partials + (((row + i // members) * spans + span) * heads.queries + query) * heads.partial

        with emit_if(start < end):
            with loop(0, count) as i, loop(0, size, LANES) as column:
                query = queries[row + i // members] + (member + i % members) * heads.stride
                together[i * size + column] = query.load(column)
            _score(heads, together, count, get_block, first, last, by_position)
            with loop(0, count) as i:
                after = positions[row] + i // members + 1
                _apply_softmax(by_position + i * _SCORES, first, last, after - window, after, get_partial(i) + size)
            _add_values(heads, by_position, get_block, start, end, [get_partial(as_value(i)) for i in range(count)])

    members = max(n for n in range(1, max_queries + 1) if group % n == 0)
    rows = max(n for n in range(1, max_queries // members + 1) if TILE % n == 0)
    remainder_start = tile[1] - (tile[1] - tile[0]) % rows if rows > 1 else tile[0]
    with loop(head * group, (head + 1) * group, members) as member:
        if rows > 1:
            with loop(tile[0], remainder_start, rows) as row:
                attend_together(row, rows, member, members)
        with loop(remainder_start, tile[1]) as row:
            attend_together(row, 1, member, members)


def _score(heads: Heads, queries: Pointer, count: int, get_block: Any, first: Value, last: Value, out: Pointer) -> None:
    """Meanwhile it fetches the values of these blocks, and the keys of the next ones."""
    at_once = min(_MAX_BLOCKS, compiling_for.get().accumulators // count)
    with loop(first, last, at_once) as block:
        keys, values = zip(*(get_block(block + j) for j in range(at_once)), strict=True)
        needed_next = *values, *(get_block(block + at_once + j)[0] for j in range(at_once))
        sums = [[Variable(0.0, vector(F32)) for _ in keys] for _ in range(count)]
        with loop(0, heads.size, 2) as column:
            for channel in column, column + 1:
                for address in needed_next if channel is column or not heads.float16 else ():
                    (address + channel * BLOCK).prefetch()
                loaded = [block_keys.load(channel * BLOCK).convert("fpext", F32) for block_keys in keys]
                for i, query_sums in enumerate(sums):
                    for key, accumulator in zip(loaded, query_sums, strict=True):
                        accumulator.value = fma(key, queries[channel + i * heads.size], accumulator.value)
        for i, query_sums in enumerate(sums):
            for j, accumulator in enumerate(query_sums):
                out[(block + j) * BLOCK + i * _SCORES] = accumulator.value


def _apply_softmax(scores: Pointer, first: Value, last: Value, start: Value, end: Value, statistics: Pointer) -> None:
    """Turns scores into weights, not yet divided by their sum, and exactly 0 outside positions `start` to `end`."""
    highest, weight = Variable(MASKED_SCORE, vector(F32)), Variable(0.0, vector(F32))
    with loop(first * BLOCK, last * BLOCK, BLOCK) as position:
        lane_positions = as_value(list(range(BLOCK)), vector(I32)) + position.convert("trunc", I32)
        seen = (lane_positions >= start.convert("trunc", I32)) & (lane_positions < end.convert("trunc", I32))
        scores[position] = score = select(seen, scores.load(position), MASKED_SCORE)
        highest.value = maximum(highest.value, score)
    statistics[0] = best = reduce_max(highest.value)
    with loop(first * BLOCK, last * BLOCK, BLOCK) as position:
        score = scores.load(position)
        weights = exp(maximum(score - best, -60.0))  # Subnormals are slow.
        scores[position] = weights = select(score.equals(MASKED_SCORE), as_value(0.0, vector(F32)), weights)
        weight.value += weights
    statistics[1] = reduce_sum(weight.value)


def _add_values(heads: Heads, weights: Pointer, get_block: Any, start: Value, end: Value, out: list[Pointer]) -> None:
    register_count = compiling_for.get().accumulators // len(out)
    vectors = max(n for n in range(1, register_count + 1) if heads.size % (n * LANES) == 0)
    with loop(0, heads.size, vectors * LANES) as column:
        sums = [[Variable(0.0, vector(F32)) for _ in range(vectors)] for _ in out]
        with loop(start // BLOCK, (end + (BLOCK - 1)) // BLOCK) as block:
            values = get_block(block)[1] + (column - block * (BLOCK * heads.size))
            with loop(maximum(start, block * BLOCK), minimum(end, (block + 1) * BLOCK)) as token:
                loaded = [values.load(token * heads.size + j * LANES).convert("fpext", F32) for j in range(vectors)]
                for i, query_sums in enumerate(sums):
                    for value, accumulator in zip(loaded, query_sums, strict=True):
                        accumulator.value = fma(value, weights[token + i * _SCORES], accumulator.value)
        for result, query_sums in zip(out, sums, strict=True):
            for j, accumulator in enumerate(query_sums):
                result[column + j * LANES] = accumulator.value


def _get_join_sizes(a: Any) -> dict[str, Any]:
    heads = a.heads
    sizes = {"queries": (a.rows, heads.queries * heads.stride), "positions": a.rows, "sinks": heads.queries}
    return sizes | _get_partial_sizes(a) | get_result_sizes(a, heads.queries * heads.size)


@kernel(_get_join_sizes)
def join_spans(
    row: Value,
    queries: FloatRows,
    positions: Integers,
    sinks: Floats,
    window: Value,
    span_count: Integers,
    max_spans: Value,
    partials: Floats,
    floats: FloatRows,
    packed: ByteRows,
    *,
    heads: Heads,
    scheme: Scheme,
) -> None:
    """`sinks` holds for each head the score of a key whose value is zero, or NEVER."""
    first, last = maximum(positions[row] + 1 - window, 0) // SPAN, positions[row] // SPAN + 1
    size = heads.size
    with loop(0, heads.queries) as head:

        def get_partial(span: Value) -> Pointer:
            return partials + ((row * span_count[0] + span) * heads.queries + head) * heads.partial

        highest = Variable(sinks[head])
        with loop(first, last) as span:
            highest.value = maximum(highest.value, get_partial(span)[size])
        weight = Variable(exp(sinks[head] - highest.value))
        with loop(first, last) as span:
            get_partial(span)[size] = factor = exp(maximum(get_partial(span)[size] - highest.value, -60.0))
            weight.value = fma(factor, get_partial(span)[size + 1], weight.value)
        share = reciprocal(weight.value)
        with loop(0, size, LANES) as column:
            value = Variable(0.0, vector(F32))
            with loop(first, last) as span:
                value.value = fma(get_partial(span).load(column), get_partial(span)[size], value.value)
            if heads.gated:
                value.value *= sigmoid(queries[row].load(head * heads.stride + size + column))
            floats[row][head * size + column] = value.value * share
    pack_row(floats[row], packed[row], as_value(heads.queries * size), scheme)
