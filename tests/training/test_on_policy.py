"""The shared on-policy trainer: rollouts of a reasoning model, revisions, and distillation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from inference.llm.chat_format import ChatFormat
from inference.messages import make_assistant_message
from tests.support.rankings import save_trainable_model
from tests.support.templates import make_family_tokenizer
from tests.support.tiny import save_tiny_model
from tests.support.tuning import compute_gradient, make_loop, make_prompt, make_spec, train
from training.improve.config import DEFAULT_CONFIG
from training.methods import losses
from training.records import Record, Response

PROMPTS = [Record(make_prompt(f"Item {number}?")) for number in range(4)]
REASONING = "Hm, let me see about that item."


class RecordingReward:
    """Prefers one answer, which it also offers as the revision of any other."""

    def __init__(self):
        self.replies = []

    def __call__(self, cases):
        self.replies += [reply for _, reply in cases]
        return [float(reply["content"] == "Yes.") for _, reply in cases]

    def revise(self, cases):
        return [make_assistant_message("Yes.")] * len(cases)


@pytest.fixture(scope="module")
def reasoning_model(tmp_path_factory):
    """A model with Qwen3's template that reasons for more than 30 tokens, and then answers "No."."""
    directory, tokenizer = tmp_path_factory.mktemp("reasoning"), make_family_tokenizer("qwen3")
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "initializer_range": 0.15}
    base = save_tiny_model(directory / "base", eos_token_id=ChatFormat(tokenizer).end_of_turn, **shape)
    tokenizer.save_pretrained(base)
    records = [Record(record.context, [Response("No.", reasoning=REASONING)]) for record in PROMPTS]
    finished = train("sft", base, records, directory, epochs=100, learning_rate=0.01, held_out=0, batch_size=4)
    return make_spec(base, finished.directory)


@pytest.mark.parametrize("max_reasoning_tokens", [64, 12])
def test_improve_scores_and_trains_the_answer_after_the_reasoning(reasoning_model, tmp_path, max_reasoning_tokens):
    reward = RecordingReward()
    loop, examples = make_loop(
        "improve", reasoning_model, PROMPTS, tmp_path, reward=reward, max_new_tokens=8, samples=2
    )
    method = loop.method
    for layer in method.student.adapted.values():
        torch.nn.init.zeros_(layer.up)
    method.configure(replace(DEFAULT_CONFIG, temperature=0, max_reasoning_tokens=max_reasoning_tokens), None)
    pairs = method.prepare(examples, 0)

    rollouts = reward.replies[:8]
    assert all(reply["content"] and REASONING.startswith(reply["reasoning_content"]) for reply in rollouts)
    was_complete = {(reply["reasoning_content"], reply["content"]) for reply in rollouts} == {(REASONING, "No.")}
    assert was_complete == (max_reasoning_tokens == 64)
    decode = method.student.chat.tokenizer.decode
    for pair in pairs:
        revision, rollout = pair.sequences
        assert decode(revision.labels) == "Yes.<|im_end|>" and pair.extra["advantages"] == [0.5, -0.5]
        contexts = {decode(sequence.ids[: sequence.reads[0] + 1]) for sequence in (revision, rollout)}
        assert len(contexts) == 1 and contexts.pop().endswith("\n</think>\n\n")


def test_the_top_k_divergence_counts_the_other_tokens_as_one():
    student, target = torch.tensor([[0.5, 0.25]]).log(), torch.tensor([[0.25, 0.25]]).log()
    expected = 0.5 * np.log(2) + 0.25 * np.log(0.5)
    assert float(losses.compute_top_k_reverse_kl(student, target)) == pytest.approx(expected)


def test_only_the_teacher_sees_its_system_prompt(tmp_path):
    spec = make_spec(save_trainable_model(tmp_path / "model"))

    def measure_loss(teacher):
        loop, examples = make_loop("on_policy_distill", spec, PROMPTS, tmp_path, guide=teacher, max_new_tokens=6)
        for layer in loop.method.student.adapted.values():
            torch.nn.init.zeros_(layer.up)
        prompts = [
            loop.method.student.chat.tokenizer.decode(e.sequences[0].ids) for e in loop.method.prepare(examples, 0)
        ]
        assert not any("Be brief" in prompt for prompt in prompts)
        return compute_gradient(loop, examples)[0]["loss"]

    assert measure_loss(spec) == pytest.approx(0, abs=1e-5)
    assert measure_loss(spec.model_copy(update={"system_prompt": "Be brief."})) > 1e-4
