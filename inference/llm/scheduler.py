"""Continuous batching: which tokens of which sequences go into the next step. It touches no tensor.

Chat goes ahead of background work. Within a priority, owners get equal shares of each step and, when memory is short,
of the KV cache.
"""

import itertools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inference.llm.blocks import Allocation, BlockPool, Prefix
from inference.llm.chat_format import count_common_prefix
from inference.llm.runners.base import BLOCK, Outputs, Runner, Segment, count_blocks
from inference.llm.sequences import Sequence

MAX_RUNNING = 64  # sequences of one owner and priority
MIN_SHARED_TOKENS_TO_WAIT = 4  # A sequence waits for another that is about to compute this many of its next tokens.
ATTENDED_TOKENS_PER_ROW = 2048  # Attending to so many tokens counts as one more row of a step,
MAX_ROW_WEIGHT = 4  # up to this many in all, so that a step stays short however long its contexts are.
TEMPLATE_TAIL = 8  # A chat template may write up to so many of a prompt's last tokens differently in the next turn.


class SchedulingGroup(NamedTuple):
    """The sequences that count as one when steps and memory are shared out."""

    background: bool
    owner: str

    @classmethod
    def from_sequence(cls, sequence: Sequence) -> "SchedulingGroup":
        return cls(sequence.background, sequence.owner)


@dataclass(slots=True)
class _RunningState:
    allocation: Allocation
    checkpoints: set[int]  # lengths at which to take a snapshot of the recurrent state
    state: dict[str, Any] = field(default_factory=dict)  # the runner's own
    decoding: bool = False  # its prompt is done
    last_step: int = 0


Plan = dict[Sequence, list[int]]


class Scheduler:
    """Not thread-safe: one thread adds and steps."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.pool = BlockPool(runner)
        self.waiting: dict[SchedulingGroup, deque[Sequence]] = {}
        self.running: dict[Sequence, _RunningState] = {}  # oldest first
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}  # whom a sequence waits for, and up to what length
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.setdefault(SchedulingGroup.from_sequence(sequence), deque()).append(sequence)

    def step(self) -> None:
        self._steps += 1
        self._drop_finished()
        self._admit()
        self._extend_allocations()
        if plan := self._plan():
            self._run(plan)
        self._drop_finished()

    def _group_running_sequences(self) -> dict[SchedulingGroup, list[Sequence]]:
        groups: dict[SchedulingGroup, list[Sequence]] = {}
        for sequence in self.running:
            groups.setdefault(SchedulingGroup.from_sequence(sequence), []).append(sequence)
        return groups

    def _get_cache_scope(self, sequence: Sequence) -> Hashable:
        """Owners share no cached tokens, since the time to a first token would show what another has asked."""
        return sequence.owner, sequence.adapter_identity, len(sequence.tokens) > self.runner.short_context

    def _drop_finished(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(self.running.pop(sequence).allocation, sequence.computed)

    def _preempt(self, sequence: Sequence) -> None:
        """It starts again later, from what the prefix cache still holds of it."""
        self._release(sequence)
        self.waiting.setdefault(SchedulingGroup.from_sequence(sequence), deque()).appendleft(sequence)

    # Admission and memory

    def _admit(self) -> None:
        """Once somebody has found no memory, what comes free is kept for them, and for those who hold none."""
        groups, exhausted_priorities = self._group_running_sequences(), set()  # the priorities that found no memory
        for group in sorted(self.waiting, key=lambda group: (group.background, len(groups.get(group, ())))):
            is_blocked = (group.background and False in exhausted_priorities) or (
                group.background in exhausted_priorities and group in groups
            )
            if not is_blocked and not self._admit_from(self.waiting[group], group):
                exhausted_priorities.add(group.background)
            if not self.waiting[group]:
                del self.waiting[group]

    def _admit_from(self, queue: deque[Sequence], group: SchedulingGroup) -> bool:
        """Start what can start. False when memory ran out."""
        peers = self._group_running_sequences().get(group, [])
        for sequence in list(itertools.islice(queue, MAX_RUNNING)):
            if not sequence.done:
                pending_tokens = sum(other.remaining for other in peers) if group.background else 0
                # Background work that starts only when it is due holds less memory, and shares more.
                if len(peers) >= MAX_RUNNING or pending_tokens >= self.runner.max_rows:
                    break
                if self._is_waiting_for_prefix(sequence):
                    continue
                tokens = sequence.tokens[: sequence.next_logit_position] if self.runner.shares_prefixes else []
                prefix = self.pool.match(tokens, self._get_cache_scope(sequence))
                if self._wait_for_shared_prefix(sequence, tokens, prefix.length + MIN_SHARED_TOKENS_TO_WAIT, peers):
                    continue
                if not self._start(sequence, prefix, peers):
                    return False
                peers.append(sequence)
            self._leaders.pop(sequence, None)
            queue.remove(sequence)
        return True

    def _is_waiting_for_prefix(self, sequence: Sequence) -> bool:
        leader, length = self._leaders.get(sequence, (sequence, 0))
        return leader in self.running and leader.computed < length

    def _wait_for_shared_prefix(
        self, sequence: Sequence, tokens: list[int], min_length: int, peers: list[Sequence]
    ) -> bool:
        """Make `sequence` wait for a running peer that is about to compute at least `tokens[:min_length]`."""
        start, scope = tokens[:min_length], self._get_cache_scope(sequence)
        for other in peers if len(start) == min_length else ():
            running_state = self.running[other]
            has_same_prefix = (
                not running_state.decoding
                and running_state.allocation.scope == scope
                and other.tokens[:min_length] == start
            )
            if has_same_prefix and other.computed < (length := count_common_prefix(other.tokens, tokens)):
                self._leaders[sequence] = other, length
                running_state.checkpoints.add(length)
                return True
        return False

    def _start(self, sequence: Sequence, prefix: Prefix, peers: list[Sequence]) -> bool:
        while (allocation := self.pool.open(prefix, len(sequence.tokens), self._get_cache_scope(sequence))) is None:
            if not self.running:
                return False
            *_, victim = largest = self._find_largest_group()
            requested_share = self._compute_memory_share(peers, count_blocks(len(sequence.tokens)))
            # The factor keeps two parties of about one size from preempting each other in turn.
            if (victim.background, self._compute_memory_share(largest)) <= (sequence.background, 2 * requested_share):
                return False
            self._preempt(victim)
        sequence.computed = prefix.length
        # Others are likely to branch off where this one does, and its next turn near the end of its prompt.
        branches = prefix.matched, sequence.next_logit_position - TEMPLATE_TAIL
        self.running[sequence] = _RunningState(allocation, {n for n in branches if n >= prefix.length + BLOCK})
        return True

    def _extend_allocations(self) -> None:
        for sequence, running_state in list(self.running.items()):
            if sequence in self.running and running_state.allocation.scope != self._get_cache_scope(sequence):
                self._preempt(sequence)
            while sequence in self.running and not self.pool.extend(running_state.allocation, len(sequence.tokens)):
                self._preempt(self._find_largest_group()[-1])

    def _find_largest_group(self) -> list[Sequence]:
        """Return the running group that is preempted first."""
        return max(
            self._group_running_sequences().values(),
            key=lambda group: (group[0].background, self._compute_memory_share(group)),
        )

    def _compute_memory_share(self, sequences: list[Sequence], new_blocks: int = 0) -> float:
        """Of the blocks or of the state slots, whichever is more. `new_blocks` adds a sequence of that size."""
        blocks = len({block for sequence in sequences for block in self.running[sequence].allocation.blocks})
        slots = (len(sequences) + bool(new_blocks)) / self.runner.state_slots if self.runner.state_slots else 0
        return max((blocks + new_blocks) / self.runner.blocks, slots)

    # The rows of a step

    def _plan(self) -> Plan:
        groups, max_rows = self._group_running_sequences(), self.runner.max_rows
        chat = [sequences for group, sequences in groups.items() if not group.background]
        background = [sequences for group, sequences in groups.items() if group.background]
        # While people are reading replies steps stay short, and one owner's many samples take turns.
        chat = [self._sort_for_step(sequences, max_rows // 8 if len(chat) > 1 else max_rows) for sequences in chat]
        decoding = sum(_compute_row_weight(s) for sequences in chat for s in sequences if self.running[s].decoding)
        row_budget = min(decoding + max_rows // 2, max_rows) if decoding else max_rows
        plan = self._allocate_rows(chat, row_budget)
        row_budget = max(
            0, row_budget - sum(_compute_row_weight(sequence) * len(tokens) for sequence, tokens in plan.items())
        )
        row_budget = min(row_budget, round(1 / self.runner.row_cost)) if chat else row_budget
        plan |= self._allocate_rows([self._sort_for_step(sequences, max_rows) for sequences in background], row_budget)
        if self.runner.shares_prefixes and not self.runner.state_slots:  # A wrong draft must leave no trace.
            self._add_drafts(plan)
        return plan

    def _sort_for_step(self, sequences: list[Sequence], max_decoding: int) -> list[Sequence]:
        """Decoding goes first. Prompts take turns at going by length and by age, so none starves."""
        decoding = sorted((s for s in sequences if self.running[s].decoding), key=lambda s: self.running[s].last_step)
        prompts = [s for s in sequences if not self.running[s].decoding]
        return decoding[:max_decoding] + (sorted(prompts, key=lambda s: s.remaining) if self._steps % 2 else prompts)

    def _allocate_rows(self, groups: list[list[Sequence]], row_budget: int) -> Plan:
        """Divide `row_budget` among `groups` by max-min fairness: what one group leaves unused goes to the others."""
        groups = sorted(groups, key=lambda group: max(self.running[s].last_step for s in group))[:row_budget]
        groups.sort(key=lambda group: sum(sequence.remaining for sequence in group))
        plan = {}
        for served, group in enumerate(groups):
            share = row_budget // (len(groups) - served)
            for sequence in group:
                if share:
                    weight, start = _compute_row_weight(sequence), sequence.computed
                    plan[sequence] = tokens = sequence.tokens[start : start + max(1, share // weight)]
                    used = min(share, weight * len(tokens))
                    share, row_budget = share - used, row_budget - used
        return plan

    def _add_drafts(self, plan: Plan) -> None:
        """Speculative decoding. A draft token pays when it is likelier to be accepted than its row is costly."""
        rows, cost = sum(map(len, plan.values())), self.runner.row_cost
        threshold = cost * rows / (1 + cost * (rows - 1))
        for sequence, tokens in plan.items():
            if len(tokens) == sequence.remaining and (self.running[sequence].decoding or len(tokens) == 1):
                draft = sequence.predict_draft(threshold)[: self.runner.max_rows - rows]
                length = len(sequence.tokens) + len(draft)
                crosses = len(sequence.tokens) <= self.runner.short_context < length
                if draft and not crosses and self.pool.extend(self.running[sequence].allocation, length):
                    tokens += draft
                    rows += len(draft)

    # Running a step

    def _run(self, plan: Plan) -> None:
        segments = [self._build_segment(sequence, tokens) for sequence, tokens in plan.items()]
        try:
            outputs = self.runner.compute_outputs(segments)
        except Exception as error:
            for sequence, segment in zip(plan, segments, strict=True):
                self._fail(sequence, segment, error)
            return
        for sequence, segment in zip(plan, segments, strict=True):
            try:
                self._deliver(sequence, segment, outputs[: segment.outputs])
            except Exception as error:
                self._fail(sequence, segment, error)
            outputs = outputs[segment.outputs :]

    def _build_segment(self, sequence: Sequence, tokens: list[int]) -> Segment:
        running_state, start = self.running[sequence], sequence.computed
        running_state.last_step, end = self._steps, start + len(tokens)
        due = [length for length in running_state.checkpoints if start < length <= end]
        output_count = max(0, end - sequence.next_logit_position)
        return Segment(
            tokens,
            start,
            [block.index for block in running_state.allocation.blocks],
            output_count,
            sequence.adapter,
            running_state.state,
            running_state.allocation.slot,
            {length: self.pool.acquire_slot() for length in due[: self.pool.free_slots]},
            len(sequence.tokens),
            sequence.plan_draws(output_count) if self.runner.samples_on_device else (),
        )

    def _deliver(self, sequence: Sequence, segment: Segment, outputs: Outputs) -> None:
        running_state, end = self.running[sequence], segment.end
        for position, output in enumerate(outputs, end - len(outputs)):
            token_count = len(sequence.tokens)
            if position == token_count or sequence.tokens[position] != segment.tokens[position - segment.start]:
                end = position  # A rejected draft: the rows from here on follow a token that never came.
                break
            if position == sequence.next_logit_position and not sequence.done:
                sequence.consume_output(output)
                appended = len(sequence.tokens) - token_count  # more than one where a grammar forces tokens
                sequence.next_logit_position, running_state.decoding = position + max(1, appended), appended > 0
        self.pool.record(running_state.allocation, sequence.tokens, segment.start, end)
        for length, slot in segment.snapshots.items():
            self.pool.store_snapshot(running_state.allocation, length, slot)
        sequence.computed = end

    def _fail(self, sequence: Sequence, segment: Segment, error: Exception) -> None:
        for slot in segment.snapshots.values():
            self.pool.store_snapshot(self.running[sequence].allocation, 0, slot)
        sequence.done, sequence.computed = True, 0  # Its recurrent state may be anywhere in the segment.
        sequence.on_error(error)


def _compute_row_weight(sequence: Sequence) -> int:
    return min(1 + sequence.computed // ATTENDED_TOKENS_PER_ROW, MAX_ROW_WEIGHT)
