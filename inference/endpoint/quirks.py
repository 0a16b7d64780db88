"""Where servers differ. A parameter that one rejects is left out, and that is remembered if the request then works."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from inference.errors import ContextFull, Refused
from inference.protocol import Generate
from inference.transport import Server, Unreachable
from inference.wire.requests import CHAT_PATH

Body = dict[str, Any]

CONTINUATION = "continue_final_message", "add_generation_prompt"  # vLLM's and llama.cpp's
CONTINUE_PROMPT = "Continue your last message exactly where it stopped. Repeat none of it."
# A server may reject some values of these and accept others, so each rejected value is remembered by itself. When an
# error names several, the first is left out: Claude takes `temperature` or `top_p`, but not both.
SAMPLING_PARAMETERS = (
    *("top_k", "min_p", "top_p", "repeat_penalty", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("temperature", "reasoning_effort"),
)
# Other parameters that an answer can do without, in groups that go together. Tools and formats are never left out.
OPTIONAL_GROUPS = (
    *((name,) for name in ("seed", "stop", "stream_options", "parallel_tool_calls", "chat_template_kwargs")),
    *((name,) for name in ("reasoning_content", "extra_content")),
    ("logprobs", "top_logprobs"),
    CONTINUATION,
)
UNSIGNED_CALLS = "unsigned tool calls"
# Gemini's documented value for a tool call that another model wrote, or whose signature a client has dropped.
PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
MAX_REMEMBERED = 1000
_REPLY_TOO_LONG = re.compile(
    r"max_(completion_)?tokens.{0,40}(too large|greater than|exceed|less than or equal|\d > \d)", re.I
)
_OPENAI_OWNERS = ("openai", "openai-internal", "system")
# A shorter prompt fits every context, so it cannot have been cut.
MIN_CONTEXT_LENGTH = 256
log = logging.getLogger(__name__)


@dataclass
class Quirks:
    """What is known of one model on one server."""

    refused: set[str] = field(default_factory=set)  # each a name, "name=value", or UNSIGNED_CALLS
    vendor: str | None = None  # "openai", "ollama" or "other"; None until it has been asked

    async def build_body(self, server: Server, request: Generate, body: Body, suspected: set[str]) -> Body:
        """Return `body` as this server accepts it, also without the `suspected` causes of this request's errors."""
        body = dict(body)
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body["repetition_penalty"]  # llama.cpp's name
        if request.thinking is False and await self.detect_vendor(server) == "ollama":
            body["reasoning_effort"] = "none"
        if request.continue_last and await self.detect_vendor(server) == "openai":
            self.refused.update(CONTINUATION)
        refused = self.refused | suspected
        if "max_tokens" in refused and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if "messages" in body:
            body["messages"] = [_adapt_message(message, refused) for message in body["messages"]]
        if refused.intersection(CONTINUATION, body):
            body["messages"] = [*body["messages"], {"role": "user", "content": CONTINUE_PROMPT}]
        refused |= {name for name in SAMPLING_PARAMETERS if f"{name}={body.get(name)}" in refused}
        return _omit_keys(body, refused)

    def remember_refused(self, server: Server, confirmed: set[str]) -> None:
        if confirmed - self.refused and len(self.refused) < MAX_REMEMBERED:
            log.warning("%s rejects %s, so requests go without.", server.title, ", ".join(sorted(confirmed)))
            self.refused |= confirmed

    async def detect_vendor(self, server: Server) -> str:
        if self.vendor is None:
            vendor = "other"
            with suppress(TypeError, LookupError):
                if any(entry["owned_by"] in _OPENAI_OWNERS for entry in (await _probe(server, "/models"))["data"]):
                    vendor = "openai"
            with suppress(TypeError):
                if vendor == "other" and "version" in await _probe(_get_native_server(server), "/version"):
                    vendor = "ollama"
            self.vendor = vendor
        return self.vendor

    async def check_fits(self, server: Server, path: str, body: Body, request: Generate) -> None:
        """Ollama's OpenAI routes cut a long prompt and answer anyway. Its own routes can be told to refuse instead.

        The one token that this writes leaves the prompt in Ollama's cache.
        """
        prompt = body.get("messages") or body["prompt"]
        if (
            len(str([prompt, request.tools]).encode()) < MIN_CONTEXT_LENGTH
            or await self.detect_vendor(server) != "ollama"
        ):
            return
        native = {"model": body["model"], "stream": False, "truncate": False, "shift": False}
        native |= {"options": {"num_predict": 1}}
        if path == CHAT_PATH:
            # A shortened conversation keeps its last messages, and Ollama wants their calls' arguments parsed.
            calls = iter([m["tool_calls"] for m in request.prompt if isinstance(m, dict) and "tool_calls" in m][::-1])
            messages = [m | ({"tool_calls": next(calls)} if "tool_calls" in m else {}) for m in prompt[::-1]][::-1]
            route, native = "/chat", native | {"messages": messages, "tools": request.tools}
        else:
            route, native = "/generate", native | {"prompt": prompt}
        await _get_native_server(server).request_json(route, native)


@lru_cache(maxsize=1024)
def get_quirks(url: str, model: str) -> Quirks:
    return Quirks()


def find_named_causes(error: Refused, sent: Body) -> set[str]:
    """Return the optional parts of `sent` that `error` names, in the form of `Quirks.refused`."""
    _, _, server_message = str(error).partition(": ")  # What comes before is ours, with the model's name.
    words = set(re.findall(r"\w+", server_message))
    messages = sent.get("messages", ())
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    named = words & {key for fields in (sent, *messages, *calls) for key in fields}
    causes = {name for group in OPTIONAL_GROUPS if named.intersection(group) for name in group}
    causes.update([f"{name}={sent[name]}" for name in SAMPLING_PARAMETERS if name in named][:1])
    if "max_tokens" in named and "max_completion_tokens" in words:  # OpenAI's newer models insist on that name.
        causes.add("max_tokens")
    if "thought_signature" in words:
        causes.add(UNSIGNED_CALLS)
    return causes


def list_sampling_values(sent: Body) -> set[str]:
    """Return the sampling parameters of `sent`, which are the suspects for an error that names no parameter."""
    return {f"{name}={sent[name]}" for name in SAMPLING_PARAMETERS if name in sent}


def is_max_tokens_error(error: Refused) -> bool:
    """vLLM and OpenAI refuse when the prompt and `max_tokens` together exceed the context."""
    return isinstance(error, ContextFull) or bool(_REPLY_TOO_LONG.search(str(error)))


def is_prompt_truncated(body: Body, prompt_tokens: int) -> bool:
    """Whether a server has counted far fewer tokens than the prompt has words."""
    texts = [message["content"] or "" for message in body["messages"]] if "messages" in body else [body["prompt"]]
    return MIN_CONTEXT_LENGTH <= prompt_tokens < 0.8 * sum(len(text.split()) for text in texts)


def _adapt_message(message: Body, refused: set[str]) -> Body:
    message = _omit_keys(message, refused)
    if message.get("tool_calls"):
        first, *others = (_omit_keys(call, refused) for call in message["tool_calls"])
        if UNSIGNED_CALLS in refused:  # Gemini signs only the first of parallel calls.
            first.setdefault("extra_content", PLACEHOLDER_SIGNATURE)
        message["tool_calls"] = [first, *others]
    return message


def _omit_keys(fields: Body, keys: set[str]) -> Body:
    return {key: value for key, value in fields.items() if key not in keys}


async def _probe(server: Server, path: str) -> Any:
    """None if the server lacks the route. One that is down says nothing of its kind, so that is raised."""
    try:
        return await server.request_json(path)
    except Unreachable:
        raise
    except Refused:
        return None


def _get_native_server(server: Server) -> Server:
    return replace(server, url=server.url.removesuffix("/v1") + "/api")
