"""The client against a real Ollama server."""

import json

import pytest

from inference.client import Client
from inference.errors import ContextFull
from inference.export import gguf_file, ollama
from inference.llm import loading
from inference.protocol import Describe, Generate, ModelSource, ModelSpec, Sampling
from tests.support.ollama_server import CONTEXT, run_ollama_server
from tests.support.tiny import save_tiny_model

client = Client([], "")
HELLO, ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
LONG = {"role": "user", "content": "x" * CONTEXT}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = save_tiny_model(tmp_path_factory.mktemp("model"))
    spec = ModelSpec(name="tiny", kind="causal", source=ModelSource(location=str(directory)))
    gguf_file.write(spec, chat := loading.load_format(spec.source), directory / "tiny.gguf", "q8_0")
    (directory / "Modelfile").write_text(ollama.render_modelfile("tiny.gguf", chat))
    with run_ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        server.create("tiny", directory)
        yield ModelSpec(name="tiny", kind="endpoint", source=ModelSource(location=server.url))


def write(model, prompt, **more):
    [answer] = client.complete(Generate(model=model, prompt=prompt, sampling=Sampling(max_tokens=3, seed=1), **more))
    return answer.finish


def test_it_is_found_by_name_and_answers(model):
    assert client.query(Describe(model=model)).remote_name == "tiny:latest"
    assert write(model, [HELLO], thinking=False).prompt_tokens == 24
    assert write(model, [{"role": "user", "content": "x" * (CONTEXT - 50)}]).prompt_tokens == CONTEXT - 31


def test_a_response_format_reaches_it(model):
    schema = {"type": "object", "properties": {"pet": {"enum": ["owl"]}}, "required": ["pet"]}
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "pet", "schema": schema | {"additionalProperties": False}},
    }
    request = Generate(
        model=model, prompt=[HELLO], sampling=Sampling(max_tokens=200, seed=1), response_format=response_format
    )
    assert json.loads(client.complete(request)[0].text) == {"pet": "owl"}


@pytest.mark.parametrize("prompt", [[LONG], [LONG, ANSWER, HELLO], LONG["content"]], ids=["one", "several", "text"])
def test_a_prompt_that_it_would_cut_is_refused(model, prompt):
    with pytest.raises(ContextFull):
        write(model, prompt)


def test_a_chat_drops_its_oldest_turns_and_says_so(model):
    call = {"type": "function", "id": "1", "function": {"name": "f", "arguments": {"a": 1}}}
    loop = [HELLO, ANSWER | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"}]
    assert write(model, [LONG, ANSWER, *loop], truncate=True).dropped_messages == 2
