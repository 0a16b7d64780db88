"""A scriptable OpenAI-compatible server. It shares no code with the product, so that it can disagree with it.

In a test, use the `mock_endpoint` fixture or `with MockEndpoint() as mock`, then `mock.script("name", text=...)`.
As a process: `python -m tests.support.mock_endpoint --port 9000 --tokens 300 --rate 50`.
"""

import argparse
import asyncio
import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from inference.protocol import ModelSource, ModelSpec
from tests.support.servers import serve_app


def get_last_text(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


@dataclass
class Script:
    """How one model answers. Its fields can be changed at any time."""

    # A text (a token is a word), a list of tokens, or a function from the request's body to either.
    text: str | list[str] | Callable = "Hello from the mock."
    rate: float = 0  # tokens a second; 0 is as fast as possible
    delay: float = 0  # seconds before the first token
    hold_after: int | None = None  # wait after this many tokens until `mock.proceed.set()`
    status: int = 200  # any other is answered at once, with `message`
    message: str = "The mock refuses."
    fault: str = ""  # after `fault_after` tokens: "drop" the connection, "end" cleanly, "error", "garbage", "stall"
    fault_after: int = 2
    reasoning: str = ""  # sent first, as `reasoning_content`
    logprobs: bool = True
    terse: bool = False  # send neither a reason to finish nor usage
    max_messages: int | None = None  # more are refused as too long for the context
    refuse: Callable | None = None  # from the request's body to a response, such as an `make_error_response`, or None
    finish_reason: str = ""  # in place of "stop" or "length"
    context: int | None = None  # a longer prompt is cut to this many words, with no error

    def tokenize_reply(self, body):
        text = self.text(body) if callable(self.text) else self.text
        if not isinstance(text, str):
            return list(text)
        stops = body.get("stop") or []
        for stop in [stops] if isinstance(stops, str) else stops:
            text = text.split(stop)[0]
        return re.findall(r"\s*\S+|\s+", text)


class Dropped(Exception):
    pass


class MockEndpoint:
    def __init__(self, key=""):
        self.key = key
        self.owner = "mock"
        self.listed = {}  # further fields of each model in the list
        self.scripts = {"mock": Script()}
        self.requests = []  # every body received
        self.active = 0  # streams now open
        self.cancelled = 0  # streams on which the caller hung up
        self.proceed = threading.Event()
        self.app = Starlette(
            routes=[
                Route("/v1/models", self._list_models),
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/v1/completions", self._complete, methods=["POST"]),
            ]
        )

    def __enter__(self):
        self._stack = ExitStack()
        self.url = self._stack.enter_context(serve_app(self.app)) + "/v1"
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def set_script(self, name="mock", **fields):
        """Add or replace a model."""
        self.scripts[name] = Script(**fields)
        return self.scripts[name]

    def to_spec(self, name="mock"):
        return ModelSpec(
            name=name, kind="endpoint", source=ModelSource(location=self.url), remote_name=name, api_key=self.key
        )

    def _check_key(self, request):
        authorization = request.headers.get("authorization")
        return (
            make_error_response(401, f"Wrong key: {authorization}")
            if self.key and authorization != f"Bearer {self.key}"
            else None
        )

    async def _list_models(self, request):
        data = [{"id": name, "object": "model", "created": 0, "owned_by": self.owner} for name in self.scripts]
        data = [entry | self.listed for entry in data]
        return self._check_key(request) or JSONResponse({"object": "list", "data": data})

    async def _complete(self, request):
        body = await request.json()
        self.requests.append(body)
        if refusal := self._check_key(request):
            return refusal
        script = self.scripts.get(body["model"])
        if script is None:
            return make_error_response(404, f"The model {body['model']} does not exist.")
        if script.refuse and (refusal := script.refuse(body)):
            return refusal
        if script.status != 200:
            return make_error_response(script.status, script.message)
        if script.max_messages is not None and len(body.get("messages", ())) > script.max_messages:
            return make_error_response(400, "The request exceeds the available context size.")
        all_tokens = script.tokenize_reply(body)
        tokens = all_tokens[: body.get("max_tokens") or body.get("max_completion_tokens")]
        reason = script.finish_reason or ("length" if len(tokens) < len(all_tokens) else "stop")
        prompt_tokens = sum(
            len((m["content"] or "").split()) for m in body.get("messages", [{"content": body.get("prompt")}])
        )
        prompt_tokens = min(prompt_tokens, script.context or prompt_tokens)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(tokens),
            "total_tokens": prompt_tokens + len(tokens),
        }
        if body.get("stream"):
            return StreamingResponse(self._stream(script, body, tokens, reason, usage), media_type="text/event-stream")
        text = "".join(tokens)
        choice = {"index": 0, "text": text, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
        return JSONResponse({"id": "mock", "model": body["model"], "choices": [choice], "usage": usage})

    async def _stream(self, script, body, tokens, reason, usage):
        def build_chunk(text="", field="content", **more):
            content = {"delta": {field: text}} if "messages" in body else {"text": text}
            return _encode_frame({"id": "mock", "model": body["model"], "choices": [{"index": 0, **content, **more}]})

        self.active += 1
        try:
            await asyncio.sleep(script.delay)
            if script.reasoning:
                yield build_chunk(script.reasoning, "reasoning_content")
            start = time.monotonic()
            for count, token in enumerate(tokens):
                while count == script.hold_after and not self.proceed.is_set():
                    await asyncio.sleep(0.01)
                if script.fault and count == script.fault_after:
                    yield await _simulate_fault(script)
                    return
                await asyncio.sleep(start + count / script.rate - time.monotonic() if script.rate else 0)
                yield build_chunk(token, logprobs=_build_logprobs(token, body) if script.logprobs else None)
            if not script.terse:
                yield build_chunk(finish_reason=reason)
                yield _encode_frame({"id": "mock", "choices": [], "usage": usage})
            yield "data: [DONE]\n\n"
        except (asyncio.CancelledError, GeneratorExit):
            self.cancelled += 1
            raise
        finally:
            self.active -= 1


async def _simulate_fault(script):
    if script.fault == "drop":
        await asyncio.sleep(0.05)
        raise Dropped
    if script.fault == "stall":
        await asyncio.Event().wait()
    return {"end": "", "garbage": "data: {broken\n\n", "error": _encode_frame({"error": {"message": script.message}})}[
        script.fault
    ]


def _build_logprobs(token, body):
    if body.get("logprobs") is None or body["logprobs"] is False:
        return None
    count = body.get("top_logprobs", 0) if "messages" in body else body["logprobs"]
    top = [(token, -0.5), *((f" other{i}", -2.0 - i) for i in range(20))][:count]
    if "messages" not in body:
        return {"tokens": [token], "token_logprobs": [-0.5], "top_logprobs": [dict(top)]}
    others = [{"token": text, "logprob": logprob} for text, logprob in top]
    return {"content": [{"token": token, "logprob": -0.5, "top_logprobs": others}]}


def _encode_frame(value):
    return f"data: {json.dumps(value)}\n\n"


def make_error_response(status, message, code=None, headers=None):
    return JSONResponse({"error": {"message": message, "type": "mock", "code": code}}, status, headers)


@pytest.fixture
def mock_endpoint():
    with MockEndpoint() as mock:
        yield mock


def generate_markdown(count):
    """Markdown of `count` tokens, in paragraphs of 50."""
    words = "A **whetstone** keeps an edge sharp when it is used with `care` and patience".split()  # noqa: SIM905
    return [("\n\n" if i % 50 == 0 else " ") * (i > 0) + words[i % len(words)] for i in range(count)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=300, help="a last message that is a number overrides it")
    parser.add_argument("--rate", type=float, default=50)
    options = parser.parse_args()
    endpoint = MockEndpoint()
    endpoint.set_script(
        text=lambda body: generate_markdown(
            int(last_message) if (last_message := get_last_text(body)).isdecimal() else options.tokens
        ),
        rate=options.rate,
    )
    uvicorn.run(endpoint.app, host="127.0.0.1", port=options.port, log_level="warning", ws="none")
