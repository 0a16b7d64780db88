"""Modelfiles, loaded in real Ollama."""

import json
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from inference.export import gguf_file, ollama
from inference.llm import loading
from inference.protocol import ModelSource, ModelSpec
from tests.support.ollama_server import run_ollama_server
from tests.support.tiny import TEMPLATE, save_tiny_model

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
SYSTEM, ASK = {"role": "system", "content": "Be {{brief}}."}, {"role": "user", "content": "Weather?"}
ANSWER, RESULT = {"role": "assistant", "content": "Fine."}, {"role": "tool", "content": "Rain"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
PARAMETERS = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": PARAMETERS}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "qwen3", "llama3", "gemma3"])
def test_ollama_renders_conversations_as_the_models_template_does(server, tmp_path, name):
    save_tiny_model(tmp_path, template=TEMPLATE if name == "chatml" else (TEMPLATES / f"{name}.jinja").read_text())
    spec = ModelSpec(name=name, kind="causal", source=ModelSource(location=str(tmp_path)))
    chat = loading.load_format(spec.source)
    gguf_file.write(spec, chat, tmp_path / "model.gguf", "q8_0")
    (tmp_path / "Modelfile").write_text(ollama.render_modelfile("model.gguf", chat))
    server.create(name, tmp_path)

    def render_with_both(messages, tools=None, think=None):
        body = {"model": name, "messages": messages, "tools": tools, "think": think, "options": {"num_ctx": 2048}}
        answer = httpx.post(f"{server.url}/api/chat", json=body | {"_debug_render_only": True}, timeout=60).json()
        assert "error" not in answer, answer
        options = {"tools": tools, "add_generation_prompt": True} | (
            {} if think is None else {"enable_thinking": think}
        )
        expected = chat.tokenizer.apply_chat_template(messages, chat_template=chat.template, tokenize=False, **options)
        for value in TOOL, CALL["function"]["arguments"]:  # Ollama writes JSON without spaces.
            expected = expected.replace(json.dumps(value), json.dumps(value, separators=(",", ":")))
        return answer["_debug_info"]["rendered_template"], expected

    cases = [render_with_both([ASK]), render_with_both([SYSTEM, ASK, ANSWER, ASK])]
    if name != "gemma3":  # Its template refuses a conversation that no user opens.
        cases += [render_with_both(turns) for turns in ([SYSTEM, ANSWER, ASK], [ANSWER, ASK], [SYSTEM])]
    if name.startswith("qwen"):
        loop = [ASK, {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}, RESULT, RESULT]
        cases += [
            render_with_both([SYSTEM, ASK], [TOOL]),
            render_with_both([SYSTEM, ANSWER, ASK], [TOOL]),
            render_with_both(loop, [TOOL]),
            render_with_both([*loop, ANSWER, ASK], [TOOL]),
        ]
    if name == "qwen3":
        cases.append(render_with_both([ASK], think=False))
        model_details = httpx.post(f"{server.url}/api/show", json={"model": name}).json()
        assert {"tools", "thinking"} <= set(model_details["capabilities"])
    for actual, expected in cases:
        assert actual == expected
