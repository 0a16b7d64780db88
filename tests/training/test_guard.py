"""Preference and on-policy runs do not leave a model that loops, even where their data reward it."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.degeneration import count_degenerate
from inference.llm.rollout import Sample
from inference.messages import make_assistant_message
from tests.support.tiny import save_tiny_model
from tests.support.tuning import (
    compute_gradient,
    load_weights,
    make_instructions,
    make_loop,
    make_preferences,
    make_prompt,
    make_task,
    run_to_completion,
    train,
)
from training.config.task import Checkpoint, OptimizerStep
from training.methods.language import LanguageMethod
from training.methods.on_policy import penalize_loops
from training.methods.rollouts import Rollout
from training.records import Record, Response
from training.run import guard, session

LOOPING_PAIRS = [
    Record(record.context, [Response("the " + "ha" * 30, complete=False), replace(record.responses[0], rank=1)])
    for record in make_instructions(32)
]
OPTIONS = {"tuning": "full", "learning_rate": 3e-3, "batch_size": 4, "epochs": 3, "held_out": 0, "sft_weight": 1}


@pytest.fixture(autouse=True)
def few_probes(monkeypatch):
    monkeypatch.setattr(guard, "PROBE_COUNT", 8)
    monkeypatch.setattr(guard, "PROBE_TOKENS", 48)
    monkeypatch.setattr(guard, "GENERAL_PROMPTS", ())  # The tiny model knows only prompts like its training ones.


@pytest.fixture(scope="module")
def fluent_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fluent")
    options = {"tuning": "full", "learning_rate": 5e-3, "epochs": 10, "held_out": 0}
    return train("sft", save_tiny_model(directory / "base"), make_instructions(48), directory, **options).directory


def count_degenerate_answers(finished):
    return count_degenerate(pair["after"] for pair in finished.result["comparison"]["answers"])


def test_a_run_that_would_loop_backs_off_and_resumes_exactly(fluent_model, tmp_path):
    assert count_degenerate_answers(train("dpo", fluent_model, LOOPING_PAIRS, tmp_path, **OPTIONS)) > 8

    task = make_task("dpo", fluent_model, tmp_path, unguarded=False, checkpoint_seconds=0, **OPTIONS)
    events = list(session.train(task, LOOPING_PAIRS))
    guarded = run_to_completion(events)
    assert count_degenerate_answers(guarded) == 0
    assert "answers were degenerate, against 0 before training" in " ".join(guarded.result["interventions"])
    rates = [event.measures["learning_rate"] for event in events if isinstance(event, OptimizerStep)]
    assert any(later < 0.5 * rate for rate, later in pairwise(rates[:-2]))

    [checkpoint] = [event.path for event in events if isinstance(event, Checkpoint) and event.step == 6]
    resumed = run_to_completion(session.train(replace(task, directory=tmp_path, resume=checkpoint), LOOPING_PAIRS))
    assert resumed.result["interventions"] == guarded.result["interventions"]
    assert torch.equal(load_weights(resumed), load_weights(guarded))


def test_loops_on_general_prompts_count_too(fluent_model, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "PROBE_COUNT", 0)
    monkeypatch.setattr(guard, "GENERAL_PROMPTS", [record.prompt for record in make_instructions(6)])
    guarded = train("dpo", fluent_model, LOOPING_PAIRS, tmp_path, unguarded=False, **OPTIONS)
    assert "of 6 answers were degenerate" in guarded.result["interventions"][0]


def test_short_answers_get_more_general_prompts(fluent_model, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "PROBE_COUNT", 0)
    monkeypatch.setattr(guard, "MIN_GENERAL_PROMPTS", 4)
    monkeypatch.setattr(guard, "GENERAL_PROMPTS", [record.prompt for record in make_instructions(7)])
    guarded = train("dpo", fluent_model, LOOPING_PAIRS, tmp_path, unguarded=False, **OPTIONS | {"epochs": 2})
    assert "of 7 answers were degenerate" in guarded.result["interventions"][0]


def test_a_healthy_run_is_not_changed(fluent_model, tmp_path):
    options = {"learning_rate": 1e-3, "batch_size": 4, "epochs": 1, "held_out": 0}
    unguarded, guarded = (
        train("dpo", fluent_model, make_preferences(32), tmp_path, unguarded=value, **options)
        for value in (True, False)
    )
    assert not guarded.result["interventions"]
    assert torch.equal(load_weights(guarded), load_weights(unguarded))


def test_answers_that_stay_disfluent_stop_the_run_with_the_starting_weights(fluent_model, tmp_path, monkeypatch):
    monkeypatch.setattr(LanguageMethod, "fluency_tolerance", -9)
    options = {"learning_rate": 1e-5, "batch_size": 1, "epochs": 1, "held_out": 0, "tuning": "full"}
    finished = train("cpo", fluent_model, make_preferences(30), tmp_path, unguarded=False, **options)
    assert finished.result["stopped_early"] and len(finished.result["losses"]) == 18
    assert "less fluent" in finished.result["interventions"][0]
    assert finished.result["interventions"][-1].endswith("Restored the weights of step 0, and stopped.")
    assert torch.equal(load_weights(finished), load_weights(replace(finished, directory=fluent_model)))


def test_dpo_stops_pushing_a_rejected_answer_that_is_already_unlikely(tiny_model, tmp_path):
    record = Record(make_prompt("Hi"), [Response("Yes"), Response("No", 1)])
    loop, examples = make_loop("dpo", tiny_model, [record], tmp_path, beta=0.01)
    compute_gradient(loop, examples)
    loop.method.state["0"][1] += 100  # The reference now finds the rejected answer far likelier.
    metrics, gradient = compute_gradient(loop, examples)
    _, sft_gradient = compute_gradient(*make_loop("sft", tiny_model, [record], tmp_path))
    assert metrics["reward_rejected"] == pytest.approx(-1, abs=0.05)
    assert torch.cosine_similarity(gradient, sft_gradient, dim=0) > 0.9999


@pytest.mark.parametrize(
    ("current", "baseline", "expected"),
    [("1000", "0000", True), ("1001", "0001", False), ("1101", "0001", True), ("1110", "0001", False)],
)
def test_one_changed_answer_is_within_noise_unless_the_baseline_has_none(current, baseline, expected):
    assert guard.has_more_degenerate(*([bit == "1" for bit in bits] for bits in (current, baseline))) == expected


def test_without_a_margin_one_more_degenerate_answer_fails():
    assert guard.has_more_degenerate([True, True], [False, True], standard_errors=0)
    assert not guard.has_more_degenerate([True, False], [False, True], standard_errors=0)


@given(st.integers(1, 20_000))
def test_checks_end_with_the_run_and_are_never_far_apart(total_steps):
    steps = guard.list_check_steps(total_steps)
    gaps = [step - previous for previous, step in zip([0, *steps], steps, strict=False)]
    assert steps[-1] == total_steps
    assert min(guard.MIN_CHECK_INTERVAL, total_steps) <= min(gaps)
    assert max(gaps) < guard.MAX_CHECK_INTERVAL + 2 * guard.MIN_CHECK_INTERVAL


def test_a_rollout_that_loops_to_the_token_limit_gets_its_groups_lowest_reward():
    loop = "It is a fine day. " * 8
    texts = [(loop, False), (loop, True), ("It is a fine day, and", False), ("Yes.", True)]
    rollouts = [Rollout(Sample([], is_complete), make_assistant_message(text)) for text, is_complete in texts]
    assert penalize_loops(rollouts, [0.9, 0.8, 0.5, 0.1]) == [0.1, 0.8, 0.5, 0.1]
