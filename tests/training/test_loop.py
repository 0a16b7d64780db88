import math
from dataclasses import replace

import pytest
import torch

from inference.errors import Refused
from tests.support.tuning import (
    assert_same,
    load_weights,
    make_instructions,
    make_preferences,
    make_prompt,
    make_spec,
    make_task,
    make_texts,
    run_to_completion,
    train,
)
from training.config.estimate import MemoryPlan
from training.config.task import Checkpoint, Note
from training.methods import language
from training.model.network import Network
from training.records import Record, Response, compute_split_point, is_held_out
from training.run import launch, session


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(language, "SAMPLE_TOKENS", 2)


@pytest.mark.parametrize("method", ["sft", "dpo", "cpo", "kto", "reward"])
def test_micro_batches_equal_one_large_batch_with_a_short_last_window(method, tiny_model, tmp_path):
    records = [*make_preferences(10), Record(make_prompt("Rank"), [Response("word " * n, n) for n in range(1, 5)])]
    options = {"epochs": 2, "batch_size": 4, "held_out": 0, "learning_rate": 1e-3}
    large, small = (
        train(method, tiny_model, records, tmp_path, plan=MemoryPlan(micro_tokens=n), **options) for n in (9999, 1)
    )
    assert len(large.result["losses"]) == 6
    assert large.result["held_out"] is None
    assert_same(large, small)


@pytest.mark.parametrize(
    ("method", "tuning"), [("sft", "lora"), ("dpo", "lora"), ("dpo", "full"), ("ppo", "lora"), ("pretrain", "full")]
)
def test_a_resumed_run_equals_an_unbroken_one(method, tuning, tiny_model, tmp_path):
    options = {"epochs": 2, "batch_size": 4, "held_out": 0.2, "tuning": tuning, "learning_rate": 1e-3}
    model, records = tiny_model, make_preferences(12)
    if method == "ppo":
        judge = train("reward", tiny_model, records, tmp_path, epochs=1)
        options |= {"guide": make_spec(tiny_model, judge.directory, "reward"), "max_new_tokens": 4, "samples": 2}
    if method == "pretrain":
        model, records, options = None, make_texts(12), options | {"from_scratch": "tiny"}
    events = list(session.train(make_task(method, model, tmp_path, checkpoint_seconds=0, **options), records))
    [middle] = [event.path for event in events if isinstance(event, Checkpoint) and event.step == 2]
    unbroken, resumed = run_to_completion(events), train(method, model, records, tmp_path, resume=middle, **options)
    for name in "losses", "held_out", "samples":
        assert resumed.result[name] == unbroken.result[name]
    assert torch.equal(load_weights(resumed), load_weights(unbroken))


def test_a_damaged_checkpoint_is_refused(tiny_model, tmp_path):
    (tmp_path / "cut").write_bytes(b"\x10" + bytes(9))
    with pytest.raises(Refused, match="checkpoint is damaged"):
        train("sft", tiny_model, make_instructions(4), tmp_path, resume=tmp_path / "cut")


def limit_memory(monkeypatch, tokens):
    """The allocator really refuses, and only after an earlier micro-batch may have left its gradient."""
    hidden = Network.compute_hidden_states

    def compute_within_limit(self, pack):
        if torch.is_grad_enabled() and len(pack.ids) > tokens * (1 + self.checkpointing):
            torch.empty(2**60, dtype=torch.uint8)
        return hidden(self, pack)

    monkeypatch.setattr(Network, "compute_hidden_states", compute_within_limit)


def test_running_out_of_memory_retries_smaller_with_the_same_result(tiny_model, tmp_path, monkeypatch):
    records = [*make_instructions(7), Record(make_prompt("Long"), [Response("x" * 70)])]
    options = {"epochs": 2, "held_out": 0, "learning_rate": 1e-3}
    expected = train("sft", tiny_model, records, tmp_path, **options)
    limit_memory(monkeypatch, 60)
    events = list(session.train(make_task("sft", tiny_model, tmp_path, **options), records))
    notes = " ".join(event.text for event in events if isinstance(event, Note))
    assert "micro-batches of" in notes and "gradient checkpointing" in notes
    assert_same(expected, run_to_completion(events))


def test_a_record_that_never_fits_is_named(tiny_model, tmp_path, monkeypatch):
    limit_memory(monkeypatch, 5)
    with pytest.raises(Refused, match=r"One record of \d+ tokens does not fit"):
        train("sft", tiny_model, make_instructions(4), tmp_path)


def test_a_nan_ends_the_run_with_its_cause(tiny_model, tmp_path):
    task = make_task("sft", tiny_model, tmp_path, held_out=0, batch_size=2)
    object.__setattr__(task.settings, "learning_rate", 1e30)
    with pytest.raises(Refused, match=r"not a number at step \d.*lower learning rate"):
        list(session.train(task, make_instructions(8)))
    assert not (task.directory / "model").exists()


def test_records_with_no_room_for_an_answer_are_skipped_and_counted(tiny_model, tmp_path):
    long = [Record(make_prompt("word " * 20 + str(n)), [Response("x")]) for n in range(3)]
    result = train("sft", tiny_model, make_instructions(4) + long, tmp_path, max_length=50, held_out=0, epochs=1).result
    assert (result["examples"], result["skipped"]) == (4, {"leave no room for an answer within 50 tokens": 3})
    with pytest.raises(Refused, match=r"nothing to train on.*Skipped 3"):
        train("sft", tiny_model, long, tmp_path, max_length=50)


def test_two_ranks_equal_one(tiny_model, tmp_path):
    """Nine records in batches of four: the second rank has nothing to do in each epoch's last step."""
    records = [r for r in make_preferences(40) if not is_held_out(r)][:9] + [
        r for r in make_preferences(40) if is_held_out(r)
    ]
    task = make_task("dpo", tiny_model, tmp_path, batch_size=4, learning_rate=1e-3, devices=2)
    two = run_to_completion(launch.train_distributed(task, records))
    single_rank = run_to_completion(session.train(replace(task, directory=tmp_path), records))
    assert two.result["losses"][0] == pytest.approx(math.log(2))
    assert two.result["held_out"]["after"] == pytest.approx(single_rank.result["held_out"]["after"], rel=1e-3)
    assert_same(single_rank, two)


def test_a_prompt_that_an_ancestor_trained_on_is_not_held_out(tiny_model, tmp_path):
    records = make_instructions(30)
    task = make_task("sft", tiny_model, tmp_path, held_out=0.5)
    seen = frozenset(compute_split_point(record) for record in records if not is_held_out(record, 0.2))
    assert list(map(replace(task, seen=seen).is_held_out, records)) == [is_held_out(r, 0.2) for r in records]
