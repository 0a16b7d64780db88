"""Every method improves its held-out measure, starting from a model that `pretrain` made from nothing."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from inference.errors import Refused
from inference.protocol import Sampling
from tests.support.tuning import (
    make_instructions,
    make_preferences,
    make_spec,
    make_task,
    make_texts,
    make_unpaired_labels,
    score_exclamation,
    train,
)
from training.config.estimate import MemoryPlan
from training.model.trainable import load_merged
from training.records import Record, is_held_out
from training.run import session

HELD_OUT = {"held_out": 0.25}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("methods")


@pytest.fixture(scope="module")
def pretrained(output_directory):
    return train("pretrain", None, make_texts(120), output_directory, from_scratch="tiny", epochs=3, **HELD_OUT)


@pytest.fixture(scope="module")
def instructed(pretrained, output_directory):
    return train(
        "sft", pretrained.directory, make_instructions(120), output_directory, learning_rate=3e-3, epochs=5, **HELD_OUT
    )


@pytest.fixture(scope="module")
def chat(pretrained, instructed):
    return make_spec(pretrained.directory, instructed.directory)


@pytest.fixture(scope="module")
def judge(chat, output_directory):
    return train("reward", chat, make_preferences(120), output_directory, learning_rate=1e-3, **HELD_OUT)


def get_held_out_scores(finished, name="loss"):
    assert not finished.result["worse"]
    return tuple(finished.result["held_out"][when][name] for when in ("before", "after"))


def test_pretrain(pretrained):
    before, after = get_held_out_scores(pretrained)
    assert after < before / 2


def test_sft(instructed):
    before, after = get_held_out_scores(instructed)
    assert after < before / 2
    assert all(
        sample["after"].startswith("the ") and sample["after"][-1] in ".!" for sample in instructed.result["samples"]
    )


@pytest.mark.parametrize(("tuning", "precision"), [("lora", "float32"), ("full", "float32"), ("qlora", "bfloat16")])
def test_dpo_after_sft_starts_at_ln_2_and_learns(chat, output_directory, tuning, precision):
    rate = 1e-4 if tuning == "full" else 5e-4
    done = train(
        "dpo",
        chat,
        make_preferences(32),
        output_directory,
        learning_rate=rate,
        tuning=tuning,
        plan=MemoryPlan(precision),
        **HELD_OUT,
    )
    assert done.result["losses"][0] == pytest.approx(math.log(2), abs=1e-6)
    assert get_held_out_scores(done, "accuracy") == (0.5, 1.0)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_reference_stays_the_sft_model(chat, output_directory, tuning):
    """With nothing learned, every later step too compares the SFT model with itself, and not with the base."""
    done = train("dpo", chat, make_preferences(24), output_directory, learning_rate=0, tuning=tuning, epochs=1)
    assert done.result["losses"] == pytest.approx([math.log(2)] * 3, abs=1e-5)


def test_one_peft_adapter_holds_both_stages(pretrained, chat, output_directory):
    done = train(
        "sft", chat, make_preferences(16), output_directory, lora_rank=4, learning_rate=1e-3, epochs=1, **HELD_OUT
    )
    again = train(
        "sft",
        make_spec(pretrained.directory, done.directory),
        make_preferences(16),
        output_directory,
        epochs=0.01,
        **HELD_OUT,
    )
    assert again.result["held_out"]["before"] == pytest.approx(done.result["held_out"]["after"], rel=1e-4)
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pretrained.directory), done.directory)
    assert plain.peft_config["default"].r == 16 + 4
    ids = torch.arange(5, 25)[None]
    merged = load_merged(make_spec(pretrained.directory, done.directory), torch.float32)
    torch.testing.assert_close(plain(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


def test_cpo(chat, output_directory):
    done = train("cpo", chat, make_preferences(60), output_directory, learning_rate=5e-4, **HELD_OUT)
    assert get_held_out_scores(done, "accuracy")[1] > 0.85
    assert get_held_out_scores(done, "nll")[1] < get_held_out_scores(done, "nll")[0]


def test_reward(judge):
    assert judge.result["losses"][0] == pytest.approx(math.log(2))
    before, after = get_held_out_scores(judge, "accuracy")
    assert before == 0.5 and after > 0.85


def sample_endings(model, directory):
    """Return how many of 360 sampled answers end with each character. A truncated answer counts under ""."""
    student = session.load_method(make_task("sft", model, directory)).student
    prompts = [student.chat.encode_prompt(record.context) for record in make_preferences(120)]
    groups = student.generate_texts(prompts, Sampling(temperature=1, max_tokens=8, seed=0), 3)
    return Counter(text[-1:] if ids[-1] in student.chat.stop_ids else "" for group in groups for ids, text in group)


def test_ppo_teaches_the_preferred_ending_at_bounded_kl(pretrained, output_directory):
    """The policy must sample only answers of the kind that the reward model has seen, or PPO exploits the others.

    That takes a fully tuned one: under a frozen output layer, a third of this model's samples run on to the limit.
    """
    directory = output_directory
    options = {"tuning": "full", "learning_rate": 3e-3, "epochs": 8}
    policy = train("sft", pretrained.directory, make_instructions(120), directory, **options).directory
    judge = train("reward", policy, make_preferences(120), directory, learning_rate=1e-3, **HELD_OUT)
    prompts = [Record(record.context) for record in make_preferences(120)]
    guide = make_spec(policy, judge.directory, "reward")
    options = {"learning_rate": 5e-4, "epochs": 4, "max_new_tokens": 8}  # PPO's default epochs for few prompts
    done = train("ppo", policy, prompts, directory, guide=guide, **options, **HELD_OUT)

    before, after = get_held_out_scores(done, "reward")
    gap = judge.result["held_out"]["after"]["margin"]  # between the two endings
    old, new = (sample_endings(make_spec(policy, adapter), directory) for adapter in (None, done.directory))
    assert after > before + gap / 4
    assert get_held_out_scores(done, "kl")[0] == 0 and 0 < get_held_out_scores(done, "kl")[1] < 6
    assert old["!"] < 1.2 * old["."] and new["!"] > 2 * new["."] and new[""] < 0.05 * 360


def test_kto_learns_from_unpaired_labels(chat, output_directory):
    done = train("kto", chat, make_unpaired_labels(90), output_directory, **HELD_OUT)
    assert done.result["losses"][0] == pytest.approx(0.5, abs=0.1)
    before, after = get_held_out_scores(done, "accuracy")
    assert before == 0.5 and after > 0.85
    with pytest.raises(Refused, match="both good and bad"):
        train("kto", chat, make_instructions(8), output_directory)


def test_grpo_raises_a_checked_reward(chat, output_directory):
    prompts = [Record(record.context) for record in make_preferences(100)]
    done = train(
        "grpo",
        chat,
        prompts,
        output_directory,
        reward=score_exclamation,
        learning_rate=1e-3,
        max_new_tokens=8,
        **HELD_OUT,
    )
    before, after = get_held_out_scores(done, "reward")
    assert after > before + 0.2 and done.result["verdict"] != "worse"


def test_distill(pretrained, chat, output_directory):
    done = train(
        "distill",
        pretrained.directory,
        make_instructions(60),
        output_directory,
        guide=chat,
        learning_rate=3e-3,
        **HELD_OUT,
    )
    before, after = get_held_out_scores(done)
    assert after < before / 2


def test_on_policy_distillation_needs_only_prompts(pretrained, chat, output_directory):
    """The student must already answer, or the teacher has only garbage to correct, and teaches it to stop at once."""
    exclaiming = train("sft", chat, make_preferences(60), output_directory, learning_rate=3e-3, epochs=3)
    teacher = make_spec(pretrained.directory, exclaiming.directory)
    prompts = [Record(record.context) for record in make_instructions(100)]
    options = {"guide": teacher, "learning_rate": 2e-3, "epochs": 3, "max_new_tokens": 8}
    done = train("on_policy_distill", chat, prompts, output_directory, **options, **HELD_OUT)
    before, after = get_held_out_scores(done)
    assert after < before / 2
    assert all(pair["after"].endswith("!") for pair in done.result["comparison"]["answers"])


def test_distill_refuses_another_vocabulary(tiny_model, chat, output_directory):
    with pytest.raises(Refused, match="different vocabularies"):
        train("distill", tiny_model, make_instructions(8), output_directory, guide=chat)


def test_a_run_that_makes_held_out_data_worse_is_flagged(chat, output_directory):
    records = [replace(r, preferred=[(0, 1)]) if is_held_out(r, 0.25) else r for r in make_preferences(48)]
    assert train("dpo", chat, records, output_directory, learning_rate=5e-4, epochs=1, **HELD_OUT).result["worse"]
