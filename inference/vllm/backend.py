"""A causal language model on vLLM. Only token ids go in and out, so prompts and replies equal our own engine's."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import numpy as np
import orjson

from inference import devices
from inference.backend import MODEL_BUILD_LOCK, raise_if_disconnected
from inference.errors import Unavailable
from inference.llm import adapters, loading
from inference.llm.reply_stream import ReplyStream
from inference.llm.scoring import Scoring, ScoringInput
from inference.llm.text_backend import PreparedRequest, TextBackend
from inference.owners import OwnerSemaphores
from inference.protocol import Describe, Event, Generate, ModelInfo, ModelSpec, Priority, Query, Score, Scored
from inference.sampling import make_rng
from inference.sources import fetch
from inference.streams import join_deltas, merge
from inference.transport import Server
from inference.vllm import plan
from inference.vllm.bodies import build_request_body, build_sampling_options
from inference.vllm.footprint import Footprint, measure_footprint
from inference.vllm.options import MAX_LOGPROBS
from inference.vllm.scoring import (
    Call,
    ScoreRequests,
    parse_generated_logprobs,
    parse_prompt_logprobs,
    select_top_logprobs,
)
from inference.vllm.supervisor import Supervisor
from inference.wire import errors

SAMPLES_PER_OWNER = 256  # each is a connection; further ones wait here
MAX_CONCURRENT_SCORES = 32
PROMPT_LOGPROBS = 100  # for each position of a text that the lab corrects
# What one more request costs, in prompt tokens. A hybrid model's prefix cache has blocks of hundreds of tokens.
TOKENS_PER_REQUEST, HYBRID_TOKENS_PER_REQUEST = 32, 1024


def load(spec: ModelSpec) -> "VllmBackend":
    return VllmBackend(spec)


def estimate_bytes(spec: ModelSpec) -> int:
    return _plan_placement(spec)[1].total_bytes


def _plan_placement(spec: ModelSpec) -> tuple[Footprint, plan.Placement]:
    footprint = measure_footprint(spec.source)
    rank = adapters.read_rank(fetch(spec.adapter)) if spec.adapter else 0
    budget_bytes = devices.get_memory_budget(for_vllm=True)
    return footprint, plan.plan_placement(spec, footprint, devices.list_gpus(), budget_bytes, rank)


class VllmBackend(TextBackend):
    def __init__(self, spec: ModelSpec) -> None:
        footprint, placement = _plan_placement(spec)
        self._model = footprint.architecture
        with MODEL_BUILD_LOCK:
            chat = loading.load_format(spec.source)
        self.memory_bytes = placement.total_bytes
        self._supervisor = Supervisor(spec, footprint, placement)
        super().__init__(chat, self._supervisor.context_length)
        self._slots = OwnerSemaphores(SAMPLES_PER_OWNER)
        self._running: Counter[tuple[str, Priority]] = Counter()

    async def generate(self, request: Generate) -> AsyncGenerator[Event, None]:
        """Each sample is a request of its own, so that a stop string can end it alone."""
        prepared = await self.prepare_fairly(request)
        async with aclosing(merge([self._sample(prepared, index) for index in range(request.n)])) as events:
            async for event in events:
                yield event

    def describe(self, query: Describe) -> ModelInfo:
        self._run_single_token_calls(query, "chat", [([self.chat.start_id], {}, lambda choice: None)])
        placement = self._supervisor.placement
        weights = "FP8" if placement.fp8 else self._model.quantization or query.model.dtype or "16-bit"
        where = f"{placement.gpus} GPUs" if placement.gpus > 1 else "a GPU" if placement.gpus else "the CPU"
        return ModelInfo(
            **self.get_chat_info(),
            parameters=self._model.parameters,
            memory_bytes=self.memory_bytes,
            device="cuda" if placement.gpus else "cpu",
            serving_path=f"vLLM on {where}, with {weights} weights",
        )

    def score(self, query: Score) -> list[Scored]:
        # vLLM scores only what is in the prompt, and insists on room for a token after it.
        scoring = Scoring(query, self.chat, self.context_length - 2)
        tokens_per_request = HYBRID_TOKENS_PER_REQUEST if self._model.recurrent else TOKENS_PER_REQUEST
        requests = ScoreRequests(scoring.iter_windows(), query.logprobs or 0, tokens_per_request)
        self._run_single_token_calls(query, query.priority, requests.calls)
        requests.record_results()
        return scoring.collect_results()

    def read_logits(self, query: Query, inputs: list[ScoringInput], priority: Priority = "chat") -> None:
        """vLLM reports the likeliest tokens and the one that follows. The others share what probability is left."""

        def record(ids: list[int], first_position: int, on_logits: Callable[..., None], choice: dict[str, Any]) -> None:
            rows = [*parse_prompt_logprobs(choice, len(ids) - 1 - first_position), *parse_generated_logprobs(choice)]
            for position, row in enumerate(rows, first_position):
                remaining_probability = max(1 - np.exp(list(row.values())).sum(), 1e-12)
                unlisted_count = max(1, self._model.vocabulary - len(row))
                logits = np.full(self._model.vocabulary, np.log(remaining_probability / unlisted_count), np.float32)
                logits[list(row)] = list(row.values())
                on_logits(position, logits)

        calls = []
        for ids, first_position, on_logits in inputs:
            options = {"logprobs": min(MAX_LOGPROBS, self._model.vocabulary)}
            options |= {"prompt_logprobs": PROMPT_LOGPROBS} if first_position < len(ids) - 1 else {}
            calls.append((ids[1 - self.context_length :], options, partial(record, ids, first_position, on_logits)))
        self._run_single_token_calls(query, priority, calls)

    def close(self) -> None:
        self._supervisor.stop()

    @asynccontextmanager
    async def _acquire_server(self, spec: ModelSpec) -> AsyncIterator[tuple[Server, str]]:
        async with self._supervisor.acquire_server(spec) as served:
            # The adapter of `spec` may have restarted the server with another plan.
            self.memory_bytes = self._supervisor.placement.total_bytes
            self.context_length = self._supervisor.context_length
            yield served

    async def _sample(self, prepared: PreparedRequest, index: int) -> AsyncGenerator[Event, None]:
        request, reply = prepared.request, prepared.create_reply_stream(0)
        owner_key = request.owner, request.priority
        async with (
            self._slots.get_semaphore(request.owner),
            self._acquire_server(request.model) as (server, name),
        ):
            # An owner's first sample goes ahead of everybody's second.
            body = build_request_body(name, *owner_key, self._running[owner_key])
            body |= self._build_generation_options(prepared, index)
            self._running[owner_key] += 1
            try:
                async with aclosing(server.stream_batches("/completions", orjson.dumps(body))) as batches:
                    async for batch in batches:
                        # Chunks that arrive together leave as one, so that an engine which falls behind catches up.
                        events: list[Event] = []
                        for data in batch:
                            if not reply.finished:
                                events += self._parse_events(reply, _parse_choice(data), request.logprobs)
                        for event in join_deltas(events):
                            yield event
                        if reply.finished:
                            return
            finally:
                self._running -= Counter([owner_key])  # which also forgets those with none left
        raise Unavailable(f"vLLM broke off the answer of {request.model.name}.")

    def _build_generation_options(self, prepared: PreparedRequest, index: int) -> dict[str, Any]:
        rng = make_rng(prepared.sampling.seed, index)
        body = build_sampling_options(prepared.prompt, prepared.sampling, prepared.stop_ids, self.context_length, rng)
        body |= {"logprobs": prepared.request.logprobs, "stream": True}
        if prepared.grammar:
            body["structured_outputs"] = {"grammar": prepared.grammar}
        return body

    @staticmethod
    def _parse_events(reply: ReplyStream, choice: dict[str, Any], alternatives: int | None) -> list[Event]:
        tokens, events = choice.get("token_ids") or (), []
        if alternatives is None:
            for token in tokens:
                events += reply.add(token)
        else:
            for token, row in zip(tokens, parse_generated_logprobs(choice), strict=True):
                events += reply.add(token, row[token], select_top_logprobs(row, alternatives))
        return events + reply.finish_at_limit() if choice.get("finish_reason") else events

    def _run_single_token_calls(self, query: Query, priority: Priority, calls: Iterable[Call]) -> None:
        """Have one token written after each prompt, and block until each callback has had vLLM's answer."""
        waiting = iter(calls)

        async def send_calls(server: Server, name: str) -> None:
            for ids, options, record in waiting:
                raise_if_disconnected()
                body = build_request_body(name, query.owner, priority)
                body |= {"prompt": ids, "max_tokens": 1, "temperature": 0}
                record((await server.request_json("/completions", body | options))["choices"][0])

        async def run() -> None:
            async with self._acquire_server(query.model) as served:
                await asyncio.gather(*(send_calls(*served) for _ in range(MAX_CONCURRENT_SCORES)))

        asyncio.run(run())


def _parse_choice(data: bytes) -> dict[str, Any]:
    """Return the choice in one chunk of a stream. Only a failure lets the stream reach its own end."""
    chunk = {} if data == b"[DONE]" else orjson.loads(data)
    [choice] = chunk.get("choices") or [{"finish_reason": "error"}]
    if choice.get("finish_reason") not in (None, "stop", "length"):
        raise Unavailable(f"vLLM ended the answer early. {errors.read(chunk) if 'error' in chunk else ''}".strip())
    return choice
