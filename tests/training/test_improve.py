import shutil
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from inference.errors import Refused
from inference.llm.chat_format import ChatFormat
from inference.llm.rollout import RolloutSampler
from inference.messages import make_assistant_message
from inference.protocol import Sampling
from tests.support.rankings import count_digits, make_rankings, save_trainable_model
from tests.support.tiny import make_tiny_tokenizer
from tests.support.tuning import assert_same, make_prompt, make_spec, make_task, run_to_completion
from training.config.task import Checkpoint
from training.data.packing import Example, Pack, TokenSequence
from training.improve import reward_head, scaling
from training.improve.config import DEFAULT_CONFIG
from training.improve.features import Features
from training.improve.prompts import split_prompts
from training.improve.session import run_improve
from training.improve.style_reward import AnswerEncoder, StyleReward
from training.improve.tilt import StyleTilt
from training.records import Record, compute_split_point
from training.run import session

QUICK = {"epochs": 4, "samples": 4, "learning_rate": 3e-3, "beta": 0.01}


def simulate_rankings(random, count, weights, noise=0.0):
    features = random.normal(size=(count, 4, len(weights))).astype(np.float32)
    scores = features @ weights + random.normal(size=(count, 4)) * noise
    return [
        reward_head.Ranking(ranking_features, [(a, b) for a, b in permutations(range(4), 2) if score[a] >= score[b]])
        for ranking_features, score in zip(features, scores, strict=True)
    ]


def test_the_reward_head_finds_two_features_of_hundreds_and_knows_its_accuracy():
    random, truth = np.random.default_rng(0), np.zeros(300)
    truth[[7, 120]] = 1, -1
    head = reward_head.fit(simulate_rankings(random, 40, truth, noise=0.5), np.ones(300, bool))
    assert head.has_signal and set(np.argsort(-abs(head.weights))[:2]) == {7, 120}
    fresh = simulate_rankings(random, 300, truth, noise=0.5)
    accuracy = np.mean([(r.features[a] - r.features[b]) @ head.weights > 0 for r in fresh for a, b in r.pairs])
    assert head.accuracy_interval[0] < accuracy < head.accuracy_interval[1]


def test_random_rankings_seldom_pass_for_a_signal():
    random = np.random.default_rng(0)
    heads = [
        reward_head.fit(simulate_rankings(random, 20, np.zeros(80), noise=1), np.ones(60, bool)) for _ in range(200)
    ]
    assert sum(head.has_signal for head in heads) <= 8


def test_a_tone_that_is_spread_over_many_axes_is_found():
    random, truth = np.random.default_rng(0), np.concatenate([np.zeros(200), np.ones(60)])
    head = reward_head.fit(simulate_rankings(random, 40, truth, noise=4), np.ones(200, bool))
    assert head.has_signal and np.corrcoef(head.weights, truth)[0, 1] > 0.6


def test_ties_rule_out_a_feature_that_only_comes_along_with_the_preferred_one():
    both, second = (np.array([row, [0, 0]], np.float32) for row in ([1, 1], [0, 1]))
    decided, tied = [reward_head.Ranking(both, [(0, 1)])] * 16, [reward_head.Ranking(second, [(0, 1), (1, 0)])] * 16
    cause, companion = reward_head.fit(decided + tied, np.zeros(2, bool)).weights
    assert abs(companion) < 0.3 * cause


@pytest.fixture(scope="module")
def style():
    tokenizer, records = make_tiny_tokenizer(), make_rankings(40)
    encoder = AnswerEncoder(ChatFormat(tokenizer), lambda cases: [-1.0] * len(cases))
    groups = [encoder.encode([(record, response.message) for response in record.responses]) for record in records]
    torch.manual_seed(0)
    answers = [answer for group in groups for answer in group]
    features = Features(answers, torch.randn(len(tokenizer), 64), tokenizer, list(range(40, 100)))
    return StyleReward(encoder, records, groups, features)


def make_case(text, reasoning=""):
    return Record(make_prompt("Item?")), make_assistant_message(text, reasoning)


def test_the_style_reward_gains_nothing_from_exaggeration_or_from_degenerate_answers(style):
    texts = "abcdefghijklmn", "a1b2c3d4567890", "3141592653589793238462643383279502884197", "12" * 12, "1"
    none, many, beyond, looping, short = style([make_case(text) for text in texts])
    assert many > none + 0.5 and beyond < many and max(looping, short) < none
    assert style.to_report()["favours"][0]["feature"] == "digits"


def test_the_style_reward_reads_no_reasoning(style):
    plain, with_digits = style([make_case("abcdefghijklmn"), make_case("abcdefghijklmn", reasoning="3141592653")])
    assert plain == with_digits


def test_the_tilt_favours_rewarded_tokens_until_enough_have_come(style):
    tokenizer = make_tiny_tokenizer()
    answer = [*tokenizer.encode("31415926535897"), tokenizer.eos_token_id]
    tilt = StyleTilt(style, DEFAULT_CONFIG, [2], torch.device("cpu"))
    targets = tilt.apply(torch.zeros(len(answer), len(tokenizer)), answer).log_softmax(-1).topk(10)
    assert tokenizer.decode(targets.indices[0]).isdigit()
    assert targets.values[0, 0] > targets.values[-2, 0] + 1


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    return save_trainable_model(tmp_path_factory.mktemp("learner"))


def make_improve_task(learner, directory, **options):
    task = make_task("improve", learner, directory, **QUICK | options)
    return replace(task, validation=split_prompts(make_rankings()).held_out)


@pytest.fixture(scope="module")
def improved(learner, tmp_path_factory):
    """A finished run, with the checkpoints that it saved on its way."""
    directory, saved = tmp_path_factory.mktemp("improve"), []
    for event in run_improve(make_improve_task(learner, directory, checkpoint_seconds=0), make_rankings()):
        if isinstance(event, Checkpoint):
            saved.append(shutil.copy(event.path, directory / f"checkpoint-{len(saved)}"))
    return event, saved


def test_the_model_learns_the_preference_for_unseen_prompts(improved, learner, tmp_path):
    finished, _ = improved

    def count_sampled_digits(adapter):
        student = session.load_method(make_task("sft", make_spec(learner, adapter), tmp_path)).student
        prompts = [student.chat.encode_prompt(make_prompt(f"Something else, {number}.")) for number in range(30)]
        return sum(
            count_digits(text) for [(_, text)] in student.generate_texts(prompts, Sampling(max_tokens=14, seed=0))
        )

    assert count_sampled_digits(finished.directory) > 2.5 * count_sampled_digits(None)
    result = finished.result
    assert result["verdict"] == "better" and result["reward_model"]["accuracy"] > 0.9
    assert (result["examples"], result["held_out_examples"]) == (16, 8)


def test_the_quantized_copy_gives_the_reference_logits(improved, learner, tmp_path, monkeypatch):
    student = session.load_method(make_task("improve", make_spec(learner, improved[0].directory), tmp_path)).student
    for layer in student.adapted.values():
        torch.nn.init.normal_(layer.up)
    sequences = [TokenSequence.from_prompt_and_answer([1, 50, 60], answer) for answer in ([70, 71, 2], [80])]
    pack = Pack([Example(sequences)], student.device)
    quantized = list(student.iter_reference_logits(pack))
    monkeypatch.setattr(RolloutSampler, "is_fused", False)
    for actual, exact in zip(quantized, student.iter_reference_logits(pack), strict=True):
        assert actual.shape == exact.shape and 0 < (actual - exact).norm() < 0.05 * exact.norm()


def test_a_resumed_run_equals_an_unbroken_one(improved, learner, tmp_path):
    finished, checkpoints = improved
    task = make_improve_task(learner, tmp_path, resume=checkpoints[-4])
    resumed = run_to_completion(run_improve(task, make_rankings()))
    assert_same(finished, resumed)
    assert resumed.result["comparison"]["after"] == pytest.approx(finished.result["comparison"]["after"], abs=0.02)


def test_random_rankings_make_no_model(learner, tmp_path):
    finished = run_to_completion(run_improve(make_improve_task(learner, tmp_path), make_rankings(24, None)))
    assert finished.directory is None and "no signal" in finished.result["reason"]
    assert (finished.result["verdict"], finished.result["losses"]) == ("unclear", [])


@pytest.mark.parametrize(
    ("harmful_scales", "checked_scales", "saved_scale"),
    [({1.6}, [1, 1.3, 1.6], 1.3), ({1, 0.75}, [1, 0.75, 0.5], 0.5), ({1, 0.75, 0.5}, [1, 0.75, 0.5], None)],
)
def test_the_adapter_is_saved_at_the_largest_harmless_scale(
    improved, learner, tmp_path, monkeypatch, harmful_scales, checked_scales, saved_scale
):
    def measure(_, scale, *groups):
        return scaling.Check(scale, 0.7, broken=float(scale in harmful_scales), loss=1, coverage=1, distinct=1)

    monkeypatch.setattr(scaling.AdapterScaler, "_measure", measure)
    unbroken, checkpoints = improved
    task = replace(make_improve_task(learner, tmp_path, resume=checkpoints[-1]), validation=())
    finished = run_to_completion(run_improve(task, make_rankings()))
    assert [check["share"] for check in finished.result["checks"][1:]] == checked_scales
    if saved_scale is None:
        assert finished.directory is None and "No model was made" in finished.result["reason"]
        return
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"
    actual, trained = (load_file(run.directory / "adapter_model.safetensors")[name] for run in (finished, unbroken))
    trained_scale = [check["share"] for check in unbroken.result["checks"] if check["kept"]][-1]
    assert torch.allclose(actual, trained * saved_scale / trained_scale, atol=1e-5)


def test_the_verdict_takes_unranked_prompts_that_no_ancestor_saw():
    unranked = [Record(make_prompt(f"Further {number}?")) for number in range(14)]
    split = split_prompts(make_rankings() + unranked * 2, seen=set(map(compute_split_point, unranked[:4])))
    held_out = {record.prompt for record in split.held_out}
    assert len(held_out) == 8 and held_out < {record.prompt for record in unranked[4:]}
    assert len(split.training) == 30 and held_out.isdisjoint(record.prompt for record in split.training)


def test_too_few_rankings_are_refused(learner, tmp_path):
    records = make_rankings(6) + make_rankings(9, len, seed=1)
    with pytest.raises(Refused, match=r"needs 10 rankings.*there are 6"):
        run_to_completion(run_improve(make_task("improve", learner, tmp_path), records))
