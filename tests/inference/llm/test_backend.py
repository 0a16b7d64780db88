import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch

from inference.backend import caller_disconnected
from inference.errors import Busy, ContextFull, Refused, Unavailable, Unsupported
from inference.llm import backend, worker
from inference.llm.loading import load_model
from inference.llm.rollout import RolloutSampler
from inference.protocol import Continuation, Count, Describe, Finish, Generate, ModelSource, Sampling, Score
from tests.inference.llm.helpers import complete, compute_reference_logprob, make_spec, open_backend, save_adapter
from tests.support.tiny import save_tiny_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=128, initializer_range=0.2)


@pytest.fixture(scope="module")
def spec(model_directory):
    return make_spec(model_directory)


@pytest.fixture(scope="module")
def model(spec):
    with open_backend(spec) as model:
        yield model


@pytest.fixture(scope="module")
def reference(spec):
    return load_model(spec.source)


def make_request(spec, prompt=HELLO, n=1, **options):
    sampling = {name: options.pop(name) for name in list(options) if name in Sampling.model_fields}
    return Generate(model=spec, prompt=prompt, n=n, sampling=Sampling(**{"max_tokens": 24} | sampling), **options)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_text_is_what_transformers_writes(model, spec, reference, penalty):
    ids = model.chat.encode_prompt(HELLO)
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False, repetition_penalty=penalty)
    [reply] = complete(model, make_request(spec, temperature=0, repetition_penalty=penalty))
    assert reply.text == model.chat.tokenizer.decode(expected[0, len(ids) :], skip_special_tokens=True).rstrip("\ufffd")
    assert (reply.finish.prompt_tokens, reply.finish.completion_tokens) == (len(ids), expected.shape[1] - len(ids))


def test_a_sample_depends_on_the_seed_and_its_index_alone(model, spec):
    three = [reply.text for reply in complete(model, make_request(spec, n=3, seed=-5, temperature=1))]
    with ThreadPoolExecutor() as pool:
        crowd = list(pool.map(lambda n: complete(model, make_request(spec, n=n, seed=-5, temperature=1)), [1, 2, 5]))
    assert len(set(three)) == 3
    assert [[reply.text for reply in replies[:3]] for replies in crowd] == [three[:1], three[:2], three]


def test_a_stop_string_ends_the_reply_and_tokens_join_to_its_text(model, spec):
    [full_reply] = complete(model, make_request(spec, seed=1, temperature=1))
    stop = full_reply.text[6:9]
    [cut] = complete(model, make_request(spec, seed=1, temperature=1, stop=(stop,), logprobs=3))
    assert (cut.text, cut.finish.reason) == (full_reply.text[: full_reply.text.index(stop)], "stop")
    assert "".join(token.text for token in cut.tokens) == cut.text
    assert all(len(token.top) == 3 and token.top[0][1] >= token.logprob for token in cut.tokens)


def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_refused(model, spec):
    [reply] = complete(model, make_request(spec, "a" * 125, temperature=0))
    assert (reply.finish.reason, reply.finish.completion_tokens) == ("length", 3)
    with pytest.raises(ContextFull, match="128 tokens"):
        complete(model, make_request(spec, "a" * 128))


def test_old_turns_are_dropped_on_request(model, spec):
    talk = [{"role": "user", "content": "a" * 90}, {"role": "assistant", "content": "b" * 20}, *HELLO]
    assert complete(model, make_request(spec, talk, truncate=True))[0].finish.dropped_messages == 2
    assert complete(model, make_request(spec, talk[:1], truncate=True))[0].finish.prompt_tokens == 109
    with pytest.raises(ContextFull):
        complete(model, make_request(spec, [{"role": "user", "content": "a" * 200}], truncate=True))


async def test_a_full_queue_refuses_until_a_request_is_cancelled(model, spec, monkeypatch):
    monkeypatch.setattr(worker, "QUEUE_LIMITS", (2, 2))
    first = model.generate(make_request(spec, n=2))
    await anext(first)
    with pytest.raises(Busy, match="already has 2"):
        await anext(model.generate(make_request(spec)))
    assert await asyncio.to_thread(complete, model, make_request(spec, priority="background"))
    assert await asyncio.to_thread(complete, model, make_request(spec, owner="another"))
    await first.aclose()
    assert isinstance([event async for event in model.generate(make_request(spec))][-1], Finish)


def test_scores_equal_those_of_one_plain_pass(model, spec, reference):
    chat, question = model.chat, "The capital of France is"
    begun = [*HELLO, {"role": "assistant", "content": "Answer: "}]
    cases = [
        (question, " Paris", chat.encode_text(question), chat.encode_text(" Paris")),
        (question + " ", "Rome", chat.encode_text(question), chat.encode_text(" Rome")),
        (question, "?", chat.encode_text(question), chat.encode_text("?")),
        (question, "!", chat.encode_text(question), chat.encode_text("!")),
        ("", "Once", [chat.start_id], chat.encode_text("Once")),
        (HELLO, "Hi", chat.encode_prompt(HELLO), chat.encode_text("Hi")),
        (begun, "B", chat.encode_prompt(HELLO) + chat.encode_text("Answer:"), chat.encode_text(" B")),
        ("xy" * 100, "z!", chat.encode_text("xy" * 100)[-127:], chat.encode_text("z!")),
    ]
    scores = model.score(Score(model=spec, items=[Continuation(context=c, text=t) for c, t, _, _ in cases]))
    for score, (_, _, context, text) in zip(scores, cases, strict=True):
        assert score.logprob == pytest.approx(compute_reference_logprob(reference, context, text), abs=1e-3)
        assert score.length == len(text)


def test_a_long_text_is_scored_in_windows(model, spec, reference):
    text = "Caf\u00e9 number one. " * 10
    ids = model.chat.encode_text(text)
    [score, empty] = model.score(Score(model=spec, items=[Continuation(text=text), Continuation(text="")], logprobs=0))
    expected = compute_reference_logprob(reference, [model.chat.start_id], ids[:128])
    expected += compute_reference_logprob(reference, ids[-129:128], ids[128:])
    assert (score.logprob, score.length) == (pytest.approx(expected, abs=1e-2), 180)
    assert "".join(token.text for token in score.tokens) == text
    assert (empty.logprob, empty.length) == (0, 0)


def test_scoring_stops_when_its_caller_has_left(model, spec):
    left, positions = threading.Event(), []

    def score():
        caller_disconnected.set(left)
        inputs = [
            ([5, i % 200, i // 200], 2, lambda position, _: (positions.append(position), left.set()))
            for i in range(999)
        ]
        model.read_logits(Describe(model=spec), inputs)

    with pytest.raises(Unavailable, match="has left"):
        copy_context().run(score)
    assert 0 < len(positions) <= 2 * backend.SCORING_BATCH_SIZE


def test_describe_and_count(model, spec, reference):
    info = model.describe(Describe(model=spec))
    assert (info.context_length, info.chat_template, info.parameters) == (128, True, reference.num_parameters())
    assert info.memory_bytes == backend.estimate_bytes(spec)
    assert model.count(Count(model=spec, prompt=HELLO)) == 24


def test_a_replaced_adapter_is_read_again(model, model_directory, tmp_path):
    query = Score(
        model=make_spec(model_directory, tmp_path), items=[Continuation(context="A long context " * 3, text="end")]
    )
    for seed in 1, 2:
        tuned = save_adapter(model_directory, tmp_path, seed=seed)
        expected = compute_reference_logprob(
            tuned, model.chat.encode_text("A long context " * 3)[:-1], model.chat.encode_text(" end")
        )
        assert model.score(query)[0].logprob == pytest.approx(expected, abs=1e-3)


def test_adapters_that_cannot_be_served_are_refused(model, model_directory, tmp_path):
    def describe(name):
        model.describe(Describe(model=make_spec(model_directory, tmp_path / name)))

    save_adapter(save_tiny_model(tmp_path / "wide", hidden_size=96), tmp_path / "other")
    save_adapter(model_directory, tmp_path / "dora", use_dora=True)
    with pytest.raises(Refused, match="another base model"):
        describe("other")
    with pytest.raises(Unsupported, match="plain LoRA"):
        describe("dora")
    with pytest.raises(Refused, match="not a PEFT directory"):
        describe("wide")


def edit_config(directory, **changes):
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "not a model"),
        (lambda f: (f / "config.json").write_text("{"), "Could not load"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "Could not load"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "tokenizer"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lacks model.layers.2"),
        (lambda f: edit_config(f, model_type="t5"), "not a causal"),
        (lambda f: edit_config(f, model_type="own", auto_map={"AutoConfig": "own.Config"}), "never run"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(model_directory, tmp_path, damage, message):
    damage(shutil.copytree(model_directory, tmp_path / "model"))
    with pytest.raises(Refused, match=message):
        backend.load(make_spec(tmp_path / "model"))


def test_rollouts_follow_a_live_model_and_leave_it_as_it_was(model_directory, tmp_path):
    tuned = save_adapter(model_directory, tmp_path).train()
    attention = tuned.config._attn_implementation
    rollouts, prompts = RolloutSampler(tuned, {2}), [[5, 6, 7], list(range(10, 40))]
    for _ in range(2):
        samples = rollouts.sample(prompts, Sampling(temperature=0, max_tokens=8), n=2)
        for prompt, (first, second) in zip(prompts, samples, strict=True):
            expected = tuned.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
            assert first.ids == second.ids == expected.tolist()
            assert first.complete == (first.ids[-1] == 2)
        for weight in tuned.parameters():
            weight.data.mul_(1.5)
    assert tuned.training
    assert tuned.config._attn_implementation == attention


def test_a_missing_model_is_refused(tmp_path):
    with pytest.raises(Refused, match="missing"):
        backend.estimate_bytes(
            make_spec(tmp_path).model_copy(update={"source": ModelSource(location=str(tmp_path / "no"))})
        )


def test_a_models_own_temperature_applies_unless_the_request_gives_one(model, spec):
    cool = spec.model_copy(update={"temperature": 0.25})
    requests = [
        Generate(model=cool, prompt="Hi", sampling=Sampling(temperature=temperature)) for temperature in (None, 1)
    ]
    assert [model.prepare(request).sampling.temperature for request in requests] == [0.25, 1]
