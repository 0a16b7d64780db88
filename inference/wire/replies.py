"""Events as OpenAI's chunks and completion objects, and chunks as events again."""

import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import orjson

from inference.errors import Refused, Unavailable
from inference.messages import ToolCall, generate_call_id
from inference.protocol import Completion, Delta, Event, Finish, FinishReason, Token
from inference.wire import errors
from inference.wire.chat import read_arguments, write_call, write_message
from inference.wire.requests import ChatBody, CompletionBody

MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes
MAX_TOKEN_COUNT = 10**8  # more tokens than any context holds
DONE = b"data: [DONE]\n\n"
PING = b": waiting\n\n"
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def encode_frame(value: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


class CompletionWriter:
    """Writes the answer to one request body. `describe_origin` gives the fields that say which model answered."""

    def __init__(self, body: CompletionBody, describe_origin: Callable[[], dict[str, Any]] = dict) -> None:
        self.body = body
        self._describe_origin = describe_origin
        self.chat = isinstance(body, ChatBody)
        self.with_tokens = body.logprobs if isinstance(body, ChatBody) else getattr(body, "logprobs", None) is not None
        self.head: dict[str, Any] = {
            "id": ("chatcmpl-" if self.chat else "cmpl-") + f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}",
            "object": "chat.completion.chunk" if self.chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }
        self.written: Counter[int] = Counter()  # characters of each sample so far

    def build_response(self, completions: list[Completion]) -> dict[str, Any]:
        choices = []
        for index, completion in enumerate(completions):
            text = completion.text
            content = {"message": write_message(completion.message) | {"refusal": None}}
            logprobs = self._build_logprobs(completion.tokens, 0) if self.with_tokens else None
            ending = {"index": index, "logprobs": logprobs, "finish_reason": completion.finish.reason}
            choices.append((content if self.chat else {"text": text}) | ending)
        usage = self._build_usage(completion.finish for completion in completions)
        kind = "chat.completion" if self.chat else "text_completion"
        return self.head | self._describe_origin() | {"object": kind, "choices": choices, "usage": usage}

    async def stream(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
        """Server-sent events. A refusal on the way becomes the last of them."""
        finishes = []
        try:
            async with aclosing(events):
                async for event in events:
                    if not self.written:  # Only the first event settles whether a fallback answers.
                        self.head |= self._describe_origin()
                    if isinstance(event, Finish):
                        finishes.append(event)
                        for position, call in enumerate(event.tool_calls):
                            choice = self._build_choice(Delta(event.index, ""))
                            choice["delta"]["tool_calls"] = [{"index": position, **write_call(call)}]
                            yield encode_frame(self.head | {"choices": [choice]})
                    yield encode_frame(self.head | {"choices": [self._build_choice(event)]})
        except Refused as error:
            yield self.encode_error(error)
            return
        if self.body.stream_options.include_usage:
            yield encode_frame(self.head | {"choices": [], "usage": self._build_usage(finishes)})
        yield DONE

    def encode_error(self, error: Refused) -> bytes:
        return encode_frame(errors.write(error))

    def _build_choice(self, event: Event) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": event.index, "logprobs": None, "finish_reason": None}
        text = ""
        if isinstance(event, Delta):
            text = event.text
            if event.tokens:
                choice["logprobs"] = self._build_logprobs(event.tokens, self.written[event.index])
        else:
            choice["finish_reason"] = event.reason
            if self.body.whetstone:
                choice["whetstone"] = [event.prompt_tokens, event.completion_tokens, event.dropped_messages]
        if not self.chat:
            choice["text"] = text
        elif event.index in self.written:
            choice["delta"] = {"content": text} if text else {}
        else:
            choice["delta"] = {"role": "assistant", "content": text}
        if self.chat and isinstance(event, Delta) and event.reasoning:
            choice["delta"]["reasoning_content"] = event.reasoning
        self.written[event.index] += len(text)
        return choice

    def _build_logprobs(self, tokens: list[Token], offset: int) -> dict[str, Any]:
        # Our own client always gets the list form: the older one cannot hold two alternatives with the same text.
        if self.chat or self.body.whetstone:
            return {"content": [self._encode_token(token) for token in tokens], "refusal": None}
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [max(token.logprob, MIN_LOGPROB) for token in tokens],
            "top_logprobs": [{text: max(value, MIN_LOGPROB) for text, value in reversed(t.top)} for t in tokens],
            "text_offset": offsets,
        }

    def _encode_token(self, token: Token) -> orjson.Fragment:
        """Written at once, since JSON takes a seventh of the memory of the objects."""
        entry = self._build_logprob_entry(token.text, token.logprob)
        entry["top_logprobs"] = [self._build_logprob_entry(text, logprob) for text, logprob in token.top]
        if token.order is not None:
            entry["order"] = int(token.order)
        return orjson.Fragment(bytes(memoryview(orjson.dumps(entry))))  # orjson's own result has room to spare

    @staticmethod
    def _build_logprob_entry(text: str, logprob: float) -> dict[str, Any]:
        return {"token": text, "logprob": max(float(logprob), MIN_LOGPROB), "bytes": list(text.encode())}

    def _build_usage(self, finishes: Iterable[Finish]) -> dict[str, int]:
        prompt = completion = 0
        for finish in finishes:
            completion += finish.completion_tokens
            if finish.index % self.body.n == 0:  # a prompt counts once, however many samples it has
                prompt += finish.prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChunkReader:
    """Reads the chunks of one stream, from our engine (any number of samples) or another server (one sample)."""

    def __init__(self, samples: int = 1) -> None:
        self.samples = self.unfinished = samples
        self.pending: Finish | None = None  # other servers count tokens only after the last chunk
        self.usage: Any = {}
        self.deltas = 0
        self.calls: dict[int, list[_PartialCall]] = defaultdict(list)  # by sample
        self.refusal = ""  # what the model wrote in place of an answer
        self.done = False  # the server has said that the stream is whole; some never give a reason to finish

    def read(self, chunk: dict[str, Any]) -> list[Event]:
        if chunk.get("error"):
            raise errors.read(chunk)
        self.usage = chunk.get("usage") or self.usage
        events: list[Event] = []
        for choice in chunk.get("choices") or ():
            index = choice["index"] if self.samples > 1 else 0
            delta = choice.get("delta") or {"content": choice.get("text")}
            # Adding to "" raises TypeError for what is not text.
            text = "" + (delta.get("content") or "")
            reasoning = "" + (delta.get("reasoning_content") or delta.get("reasoning") or "")
            self.refusal += delta.get("refusal") or ""
            tokens = parse_tokens(choice["logprobs"]) if choice.get("logprobs") else []
            if text or reasoning or tokens:
                self.deltas += 1
                events.append(Delta(index, text, tokens, reasoning))
            for call_delta in delta.get("tool_calls") or ():
                self.deltas += 1
                self._add_to_call(self.calls[index], call_delta)
            if reason := choice.get("finish_reason"):
                events += self._finish(index, reason, choice.get("whetstone"))
        return events

    def finalize(self) -> list[Event]:
        """What is left once the stream has ended."""
        events = self._finish(0, "stop", None) if self.done and self.unfinished and not self.pending else []
        if self.pending:
            usage = self.usage if isinstance(self.usage, dict) else {}
            self.pending.prompt_tokens = parse_token_count(usage.get("prompt_tokens"))
            self.pending.completion_tokens = parse_token_count(usage.get("completion_tokens")) or self.deltas
            return [*events, self.pending]
        if self.unfinished:
            raise Unavailable("The answer broke off before its end.")
        return []

    @staticmethod
    def _add_to_call(calls: list["_PartialCall"], call_delta: dict[str, Any]) -> None:
        call_index, function = call_delta.get("index"), call_delta.get("function") or {}
        call = next((call for call in reversed(calls) if call_index in (None, call.index)), None)
        if call is None or call.is_followed_by(call_delta.get("id"), function.get("name")):
            call = _PartialCall(call_index)
            calls.append(call)
        call.extra_content |= call_delta.get("extra_content") or {}
        call.id = "" + (call_delta.get("id") or call.id)
        call.name = "" + (function.get("name") or call.name)
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()

    def _finish(self, index: int, raw_reason: str, counts: list[Any] | None) -> list[Event]:
        if self.refusal or raw_reason == "refusal":
            raise errors.Filtered(f"The model refused. {self.refusal}".strip())
        if raw_reason in ("error", "abort", "content_filter"):
            raise Unavailable(f"The answer was ended early ({raw_reason}).")
        if self.pending:  # Some servers repeat the reason in the chunk that holds the usage.
            return []
        parsed = [(partial, partial.parse()) for partial in self.calls.pop(index, ())]
        calls = [call for _, call in parsed if call]
        # A call that cannot be read is kept as text.
        events: list[Event] = [Delta(index, f"{bad.name}({bad.arguments})") for bad, call in parsed if not call]
        reason: FinishReason = "length" if raw_reason == "length" else "tool_calls" if calls else "stop"
        finish = Finish(index, reason, tool_calls=calls)
        if counts is None:
            self.pending = finish
            return events
        finish.prompt_tokens, finish.completion_tokens, finish.dropped_messages = map(parse_token_count, counts)
        self.unfinished -= 1
        return [*events, finish]


@dataclass
class _PartialCall:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra_content: dict[str, Any] = field(default_factory=dict)

    def is_followed_by(self, call_id: str | None, name: str | None) -> bool:
        """Return whether a delta with this id and name starts another call. Gemini gives all calls the index 0."""
        if not (name and self.name):
            return False
        if call_id and self.id:
            return call_id != self.id
        return bool(self.arguments) and self.parse() is not None

    def parse(self) -> ToolCall | None:
        try:
            arguments = read_arguments(self.arguments)
        except ValueError:
            return None
        if not self.name or not isinstance(arguments, dict):
            return None
        call = ToolCall(type="function", function={"name": self.name, "arguments": arguments})
        call["id"] = self.id or generate_call_id()
        if self.extra_content:
            call["extra_content"] = self.extra_content
        return call


def parse_token_count(count: Any) -> int:
    """A server's token count, or 0 where it is absurd."""
    return int(count) if isinstance(count, int | float) and 0 <= count <= MAX_TOKEN_COUNT else 0


def _parse_logprob(logprob: float | None) -> float:
    return -math.inf if logprob is None or logprob <= MIN_LOGPROB else float(logprob)


def parse_tokens(logprobs: dict[str, Any]) -> list[Token]:
    if "tokens" in logprobs:
        texts = logprobs["tokens"]
        tops = logprobs.get("top_logprobs") or [None] * len(texts)
        return [
            Token(
                text,
                _parse_logprob(value),
                sorted(((t, _parse_logprob(v)) for t, v in (top or {}).items()), key=lambda p: -p[1]),
            )
            for text, value, top in zip(texts, logprobs["token_logprobs"], tops, strict=True)
        ]
    return [
        Token(
            "" + entry["token"],
            _parse_logprob(entry["logprob"]),
            [("" + other["token"], _parse_logprob(other["logprob"])) for other in entry.get("top_logprobs") or ()],
            parse_token_count(entry.get("order")) or None,
        )
        for entry in logprobs.get("content") or ()
    ]
