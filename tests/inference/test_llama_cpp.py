"""The client against a real llama.cpp server."""

import pytest

from inference.client import Client
from inference.errors import ContextFull, Unavailable
from inference.protocol import Describe, Generate, ModelSource, ModelSpec, Sampling
from tests.support.llama_cpp_server import CONTEXT, run_llama_cpp_server

client = Client([], "")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with run_llama_cpp_server(tmp_path_factory.mktemp("llama"), "the-key") as url:
        yield ModelSpec(name="ours", kind="endpoint", source=ModelSource(location=url), api_key="the-key")


def write(model, prompt=HELLO, sampling=None, **more):
    settings = Sampling(**{"temperature": 0, "max_tokens": 12} | (sampling or {}))
    return client.complete(Generate(model=model, prompt=prompt, sampling=settings, **more))


def test_describe(model):
    info = client.query(Describe(model=model))
    assert (info.remote_name, info.logprobs) == ("letters", True)
    with pytest.raises(Unavailable, match="does not accept the API key"):
        client.query(Describe(model=model.model_copy(update={"api_key": "another"})))


@pytest.mark.parametrize("prompt", [HELLO, "Hello"])
def test_tokens_join_to_the_text_and_are_counted(model, prompt):
    [answer] = write(model, prompt, logprobs=3)
    assert (answer.finish.reason, answer.finish.completion_tokens, len(answer.tokens)) == ("length", 12, 12)
    assert answer.finish.prompt_tokens >= 5
    assert "".join(token.text for token in answer.tokens) == answer.text
    assert all(len(token.top) == 3 and token.top[0] == (token.text, token.logprob) for token in answer.tokens)


def test_seeded_samples_differ_from_each_other_and_repeat(model):
    first, again = (
        [completion.text for completion in write(model, sampling={"temperature": 1, "seed": 3}, n=2)] for _ in "12"
    )
    assert first == again
    assert first[0] != first[1]


def test_stop_strings_and_the_repetition_penalty_take_effect(model):
    [plain] = write(model, sampling={"max_tokens": 30})
    stop = plain.text.strip()[-1]
    [stopped] = write(model, sampling={"max_tokens": 30, "stop": (stop,)})
    assert (stopped.text, stopped.finish.reason) == (plain.text.split(stop)[0], "stop")
    assert write(model, sampling={"max_tokens": 30, "repetition_penalty": 5})[0].text != plain.text


def test_continuing_a_reply_gives_only_the_new_text(model):
    [answer] = write(model, [*HELLO, {"role": "assistant", "content": "XYZ"}], continue_last=True)
    assert answer.text
    assert "XYZ" not in answer.text


def test_a_full_context_is_refused_or_truncated(model):
    long = [{"role": "user", "content": "x" * CONTEXT}, {"role": "assistant", "content": "y"}, *HELLO]
    with pytest.raises(ContextFull):
        write(model, long)
    assert write(model, long, truncate=True)[0].finish.dropped_messages == 2
