"""The prefix cache: which block of the KV cache holds which tokens, and which slot holds which recurrent state.

Blocks form a tree of prefixes for each scope, and outlive their sequences. A recurrent layer cannot go back to an
earlier token, so a model that has any can reuse a prefix only where a snapshot of its state was kept.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from inference.llm.chat_format import count_common_prefix
from inference.llm.runners.base import BLOCK, Runner, count_blocks


@dataclass(eq=False, slots=True, weakref_slot=True)
class CacheBlock:
    index: int
    tokens: list[int] = field(default_factory=list)  # those computed so far
    reference_count: int = 0
    parent: "CacheBlock | None" = None
    children: set["CacheBlock"] = field(default_factory=set)
    snapshots: dict[int, int] = field(default_factory=dict)  # a prefix's length that ends here -> its state's slot


@dataclass(slots=True)
class Prefix:
    """The cached start of a sequence."""

    last: CacheBlock | None = None  # the block in which it ends
    length: int = 0
    matched: int = 0  # more than `length` where the tokens are cached further than a snapshot is


@dataclass(slots=True)
class Allocation:
    """What one running sequence holds. Only sequences of the same scope share anything."""

    scope: Hashable
    blocks: list[CacheBlock]
    slot: int = 0  # of its recurrent state


class BlockPool:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._roots: WeakValueDictionary[Hashable, CacheBlock] = WeakValueDictionary()  # kept alive by their children
        # Least recently used first. A block is freed before its parent, so what is evicted is always a leaf.
        self._free: OrderedDict[CacheBlock, None] = OrderedDict.fromkeys(map(CacheBlock, range(runner.blocks)))
        self._empty_slots = list(reversed(range(runner.state_slots)))
        self._snapshots: OrderedDict[int, tuple[CacheBlock, int]] = OrderedDict()  # by slot, least recently used first

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def free_slots(self) -> int:
        return len(self._empty_slots) + len(self._snapshots)

    def match(self, tokens: list[int], scope: Hashable) -> Prefix:
        """The longest start of `tokens` from which a sequence of this scope can go on."""
        best, level = Prefix(), [root] if (root := self._roots.get(scope)) else []
        for start in range(0, len(tokens), BLOCK):
            block_tokens = tokens[start : start + BLOCK]
            candidates = [
                block for parent in level for block in parent.children if block.tokens[:1] == block_tokens[:1]
            ]
            for block in candidates:
                end = start + (
                    len(block_tokens)
                    if block.tokens == block_tokens
                    else count_common_prefix(block.tokens, block_tokens)
                )
                usable = max((n for n in block.snapshots if n <= end), default=0) if self._runner.state_slots else end
                best.matched = max(best.matched, end)
                if usable > best.length:
                    best.last, best.length = block, usable
            if not (level := [block for block in candidates if block.tokens == block_tokens]):
                break
        return best

    def open(self, prefix: Prefix, length: int, scope: Hashable) -> Allocation | None:
        """Allocate blocks for a sequence of `length` tokens that starts with `prefix`, or return None if too few are
        free.
        """
        shared, block = [], prefix.last
        while block and block.parent:
            shared.append(block)
            block = block.parent
        shared = shared[::-1][: prefix.length // BLOCK]
        needed = count_blocks(length) - sum(block.reference_count > 0 for block in shared)
        if needed > self.free or (self._runner.state_slots and not self.free_slots):
            return None
        for block in shared:
            block.reference_count += 1
            self._free.pop(block, None)
        allocation = Allocation(scope, shared)
        if self._runner.state_slots:
            if prefix.last:
                self._snapshots.move_to_end(snapshot := prefix.last.snapshots[prefix.length])
            allocation.slot = self.acquire_slot()
            if prefix.last:
                self._runner.copy_state(snapshot, allocation.slot)
        self.extend(allocation, length)
        if prefix.last and prefix.length % BLOCK:
            self._runner.copy_block(prefix.last.index, allocation.blocks[prefix.length // BLOCK].index)
        return allocation

    def extend(self, allocation: Allocation, length: int) -> bool:
        blocks = allocation.blocks
        missing = count_blocks(length) - len(blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            block, _ = self._free.popitem(last=False)
            if block.parent:
                block.parent.children.remove(block)
            for slot in block.snapshots.values():
                del self._snapshots[slot]
                self._empty_slots.append(slot)
            block.tokens, block.reference_count, block.snapshots = [], 1, {}
            block.parent = blocks[-1] if blocks else self._roots.setdefault(allocation.scope, CacheBlock(-1))
            block.parent.children.add(block)
            blocks.append(block)
        return True

    def record(self, allocation: Allocation, tokens: list[int], start: int, end: int) -> None:
        """Note that positions from `start` to `end` are computed, so that others may use them."""
        for i in range(start // BLOCK, count_blocks(end)):
            allocation.blocks[i].tokens = tokens[i * BLOCK : min(end, (i + 1) * BLOCK)]

    def acquire_slot(self) -> int:
        """An empty slot, or else that of the least recently used snapshot. Give it back with `store_snapshot`."""
        if self._empty_slots:
            return self._empty_slots.pop()
        slot, (block, length) = self._snapshots.popitem(last=False)
        del block.snapshots[length]
        return slot

    def store_snapshot(self, allocation: Allocation, length: int, slot: int) -> None:
        """`slot` holds the state after the sequence's first `length` tokens. With a length of 0 it holds nothing."""
        if length and length not in (block := allocation.blocks[(length - 1) // BLOCK]).snapshots:
            block.snapshots[length], self._snapshots[slot] = slot, (block, length)
        else:
            self._empty_slots.append(slot)

    def release(self, allocation: Allocation, computed: int) -> None:
        """The sequence's recurrent state, which is that after `computed` tokens, becomes a snapshot."""
        if self._runner.state_slots:
            self.store_snapshot(allocation, computed, allocation.slot)
        for block in reversed(allocation.blocks):
            block.reference_count -= 1
            if not block.reference_count:
                self._free[block] = None
                if not block.tokens:
                    self._free.move_to_end(block, last=False)
