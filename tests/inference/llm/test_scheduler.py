"""The scheduler, over a model whose next token is a function of all that it finds in its cache."""

import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.errors import Busy
from inference.llm.adapters import Adapter
from inference.llm.runners.base import BLOCK, Runner
from inference.llm.scheduler import Scheduler
from inference.llm.sequences import GenerationSequence
from inference.llm.worker import ModelThread
from inference.protocol import Sampling
from inference.sampling import Sampler, make_rng

ADAPTERS = [None, Adapter("a", {}), Adapter("b", {})]


def compute_hashed_logits(history):
    return np.random.default_rng(hash(tuple(history)) % 2**32).normal(size=4).astype(np.float32) * 2


def compute_copying_logits(history):
    return np.eye(50, dtype=np.float32)[history[-20]] * 50


class CachingModel(Runner):
    """With state slots it also keeps each history as a recurrent state, which must agree with its KV cache."""

    max_rows, row_cost = 32, 0.1

    def __init__(self, blocks=64, logits=compute_hashed_logits, state_slots=0, short_context=999):
        self.blocks, self.logits, self.steps = blocks, logits, []
        self.state_slots, self.short_context = state_slots, short_context
        self.cache, self.states = np.full((blocks, BLOCK), -1), [None] * state_slots

    @property
    def rows(self):
        return sum(len(segment.tokens) for step in self.steps for segment in step)

    def forward(self, segments):
        assert sum(len(segment.tokens) for segment in segments) <= self.max_rows
        self.steps.append(segments)
        for segment in segments:
            long = max(segment.length, segment.end) > self.short_context
            for i, token in enumerate(segment.tokens, segment.start):
                self.cache[segment.blocks[i // BLOCK], i % BLOCK] = encode_cache_entry(token, segment.adapter, long)
            if self.state_slots:
                assert not segment.start or self.states[segment.slot] == self.read_history(segment, segment.start)
                for length, slot in [*segment.snapshots.items(), (segment.end, segment.slot)]:
                    self.states[slot] = self.read_history(segment, length)
        ends = [(s, end + 1) for s in segments for end in range(s.end - s.outputs, s.end)]
        return np.array([self.logits(self.read_history(segment, end)) for segment, end in ends])

    def read_history(self, segment, length):
        return self.cache[segment.blocks].ravel()[:length].tolist()

    def copy_block(self, source, target):
        self.cache[target] = self.cache[source]

    def copy_state(self, source, target):
        self.states[target] = self.states[source]


def encode_cache_entry(token, adapter, long):
    return token + 100 * ADAPTERS.index(adapter) + 1000 * long


def make_sequence(prompt, tokens, seed=0, adapter=None, priority="chat", owner="", kind=GenerationSequence):
    sampling = Sampling(temperature=1, max_tokens=tokens).apply_defaults()
    sequence = kind(prompt, sampling, make_rng(seed), (), 999, adapter, priority)
    sequence.owner = owner
    return sequence


def finish(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    for _ in range(5000):
        if not scheduler.busy:
            return
        scheduler.step()
    pytest.fail("The scheduler is stuck")


jobs = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 50),
        "own": st.lists(st.integers(0, 3), min_size=1, max_size=20),
        "tokens": st.integers(1, 26),
        "seed": st.integers(0, 1),
        "adapter": st.sampled_from(ADAPTERS),
        "priority": st.sampled_from(["chat", "background"]),
        "owner": st.sampled_from(["ann", "ann", "bob"]),
        "delay": st.sampled_from([0, 0, 1, 3, 30]),
        "cancels": st.sampled_from([False, False, False, True]),
    }
)


@settings(max_examples=100)
@given(
    st.lists(jobs, min_size=1, max_size=10),
    st.sampled_from([6, 8, 13, 64]),
    st.sampled_from([0, 0, 1, 3, 20]),
    st.sampled_from([999, 40]),
)
def test_batching_sharing_drafting_and_eviction_change_no_output(jobs, blocks, slots, short_context):
    scheduler, sequences = Scheduler(CachingModel(blocks, compute_hashed_logits, slots, short_context)), []
    for job in jobs:
        prompt = ([1, 2, 3, 0, 2] * 10)[: job["shared"]] + job["own"]
        sequences.append(
            make_sequence(prompt, job["tokens"], job["seed"], job["adapter"], job["priority"], job["owner"])
        )
        scheduler.add(sequences[-1])
        for _ in range(job["delay"]):
            scheduler.step()
        sequences[-1].done |= job["cancels"]
    finish(scheduler)
    assert (scheduler.pool.free, scheduler.pool.free_slots) == (blocks, slots)
    for job, sequence in zip(jobs, sequences, strict=True):
        expected, random = sequence.tokens[: sequence.prompt_length], make_rng(job["seed"])
        sampler = Sampler(Sampling(temperature=1).apply_defaults(), random)
        for _ in range(len(sequence.tokens) - len(expected) if job["cancels"] else job["tokens"]):
            history = [encode_cache_entry(token, job["adapter"], len(expected) > short_context) for token in expected]
            expected.append(sampler.choose(compute_hashed_logits(history)))
        assert sequence.tokens == expected


@pytest.mark.parametrize("slots", [0, 12])
def test_samples_and_later_turns_pay_for_their_context_once(slots):
    scheduler = Scheduler(model := CachingModel(state_slots=slots))
    samples = [make_sequence(list(range(75)), 1, seed) for seed in range(4)]
    finish(scheduler, *samples)
    assert model.rows == 75 + 3
    finish(scheduler, make_sequence([*samples[0].tokens, 7, 8], 1))
    assert model.rows == 78 + 3
    finish(scheduler, make_sequence(list(range(75)), 1, adapter=ADAPTERS[1]))
    assert model.rows == 81 + 75


def test_a_long_prompt_freezes_neither_a_reply_nor_a_short_prompt():
    scheduler = Scheduler(CachingModel())
    reply, long, short = make_sequence([9], 100), make_sequence(list(range(400)), 1), make_sequence([8, 7], 1)
    for sequence in reply, long, short:
        scheduler.add(sequence)
    for _ in range(5):
        scheduler.step()
    assert len(reply.tokens) >= 6 and short.done and 0 < long.computed < 400


def test_steps_have_fewer_rows_where_each_attends_to_many_tokens(monkeypatch):
    monkeypatch.setattr("inference.llm.scheduler.ATTENDED_TOKENS_PER_ROW", 100)
    finish(Scheduler(model := CachingModel()), *(make_sequence([7] * 400, 9, seed) for seed in range(20)))
    late = [sum(len(s.tokens) if s.start < 399 else 1 for s in step) for step in model.steps if step[0].start >= 300]
    assert len(model.steps[0][0].tokens) == 32 and max(late) == 8


def test_chat_takes_its_memory_from_background_work():
    scheduler = Scheduler(CachingModel(blocks=6))
    scheduler.add(background := make_sequence(list(range(70)), 20, priority="background"))
    scheduler.step()
    scheduler.add(chat := make_sequence([5] * 30, 1))
    scheduler.step()
    assert chat.done and not background.done
    finish(scheduler)
    assert len(background.tokens) == 90


def test_a_cancelled_sequence_frees_its_place_before_the_next_step():
    scheduler = Scheduler(CachingModel(blocks=2))
    scheduler.add(first := make_sequence([1] * 20, 10))
    scheduler.add(second := make_sequence([2] * 20, 1))
    scheduler.step()
    first.done = True
    scheduler.step()
    assert second.done and len(first.tokens) == 21


def test_drafts_are_used_while_they_pay_and_dropped_when_they_do_not():
    finish(
        Scheduler(model := CachingModel(logits=compute_copying_logits)), copier := make_sequence(list(range(20)), 100)
    )
    assert copier.tokens == list(range(20)) * 6 and len(model.steps) < 25
    noise = CachingModel(logits=lambda history: np.zeros(30, np.float32))
    finish(Scheduler(noise), make_sequence(list(range(20)), 300))
    assert noise.rows < 320 * 1.2


def test_one_sequence_failing_leaves_the_others_alone():
    model = CachingModel(logits=lambda history: compute_hashed_logits(history) * (np.nan if history[0] == 9 else 1))
    broken, sound, errors = make_sequence([9], 5), make_sequence([1], 5), []
    broken.on_error = errors.append
    finish(Scheduler(model), broken, sound)
    assert "not a number" in str(errors[0]) and len(sound.tokens) == 6


def test_a_recurrent_model_reuses_a_turn_whose_end_is_rewritten_and_a_shared_system_prompt():
    scheduler, system = Scheduler(model := CachingModel(state_slots=12)), list(range(48))
    finish(scheduler, make_sequence(system + [1] * 32, 1))
    finish(scheduler, make_sequence(system + [1] * 28 + [2] * 10, 1))
    assert model.rows == 80 + 15
    finish(scheduler, make_sequence(system + [3] * 20, 1))  # It finds where conversations branch.
    finish(scheduler, make_sequence(system + [4] * 20, 1))
    assert model.rows == 95 + 68 + 20


def test_owners_share_no_cached_tokens():
    scheduler = Scheduler(model := CachingModel())
    finish(scheduler, *(make_sequence(list(range(75)), 1, owner=owner) for owner in ("ann", "bob")))
    finish(scheduler, make_sequence(list(range(75)), 1, owner="eve"))
    assert model.rows == 3 * 75


@pytest.mark.parametrize("slots", [0, 16])
@pytest.mark.parametrize(("prompt", "count"), [([1], 256), (list(range(900)), 4)], ids=["many samples", "long prompts"])
@pytest.mark.parametrize("head_start", [1, 40])
def test_nothing_that_one_owner_asks_holds_up_another(prompt, count, slots, head_start):
    scheduler = Scheduler(CachingModel(state_slots=slots))
    for i in range(count):
        scheduler.add(make_sequence([i // 64, *prompt], 90, i, owner="ann"))
    for _ in range(head_start):
        scheduler.step()
    scheduler.add(other := make_sequence([7] * 200, 20, owner="bob"))
    for _ in range(200 // 8):  # at least half of each step, though steps are short while replies are read
        scheduler.step()
    written = len(other.tokens) - 200
    assert written > 0
    for _ in range(20 - written):
        scheduler.step()
    assert other.done


def test_one_owner_cannot_fill_the_queue_of_another_and_finished_sequences_take_no_place():
    go_on = threading.Event()
    stalled = CachingModel(logits=lambda history: go_on.wait() and compute_hashed_logits(history))
    with closing(ModelThread(stalled)) as thread, ExitStack() as requests:
        requests.callback(go_on.set)
        requests.enter_context(thread.run_sequences(many := [make_sequence([1], 5, owner="ann") for _ in range(256)]))
        with pytest.raises(Busy, match="256 requests of yours"):
            requests.enter_context(thread.run_sequences([make_sequence([1], 5, owner="ann")]))
        requests.enter_context(thread.run_sequences([make_sequence([1], 5, owner="bob")]))
        many[0].done = True
        requests.enter_context(thread.run_sequences([make_sequence([1], 5, owner="ann")]))


def test_forced_tokens_are_computed_together_and_get_no_logits():
    class Forcing(GenerationSequence):
        def consume_output(self, logits):
            assert np.array_equal(logits, compute_hashed_logits(self.tokens))
            super().consume_output(logits)
            self.tokens += [] if self.done else [1, 2, 3]

    finish(Scheduler(model := CachingModel()), sequence := make_sequence([9], 41, kind=Forcing))
    assert len(sequence.tokens) == 42 and len(model.steps) <= 11
