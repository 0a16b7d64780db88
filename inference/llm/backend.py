"""A causal language model, with every adapter on it, run by our own scheduler."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np

from inference.backend import raise_if_disconnected
from inference.errors import Unavailable, Unsupported
from inference.llm import adapters
from inference.llm.adapters import Adapter
from inference.llm.loading import compute_fingerprint, get_device, load_format
from inference.llm.plan import LoadPlan
from inference.llm.reply_stream import ReplyStream
from inference.llm.runners.base import Output
from inference.llm.scoring import Scoring, ScoringInput
from inference.llm.sequences import GenerationSequence, ScoringSequence, Sequence
from inference.llm.text_backend import PreparedRequest, TextBackend
from inference.llm.worker import ModelThread
from inference.protocol import (
    Describe,
    Event,
    Finish,
    Generate,
    ModelInfo,
    ModelSpec,
    Priority,
    Query,
    Score,
    Scored,
)
from inference.sampling import find_top_indices, log_probabilities, make_rng
from inference.sources import fetch
from inference.streams import join_deltas

ADAPTER_CACHE_SIZE = 8
SCORING_BATCH_SIZE = 128  # sequences
MAX_UNREAD_STEPS = 20_000  # of one request; a caller that falls further behind is dropped
_Send = Callable[[list[Event] | Exception], None]


def load(spec: ModelSpec) -> "CausalBackend":
    return CausalBackend(spec)


def estimate_bytes(spec: ModelSpec) -> int:
    return LoadPlan(spec).memory_bytes


class CausalBackend(TextBackend):
    def __init__(self, spec: ModelSpec) -> None:
        self.plan = LoadPlan(spec)
        super().__init__(load_format(spec.source), self.plan.context_length)
        self._worker = ModelThread(self.plan.build())
        self.memory_bytes = self.plan.memory_bytes  # after the build, which may fall back to another runner
        self._adapters = lru_cache(ADAPTER_CACHE_SIZE)(partial(_read_adapter, self.plan.linear_shapes))
        self._adapter_lock = threading.Lock()

    async def generate(self, request: Generate) -> AsyncGenerator[Event, None]:
        loop = asyncio.get_running_loop()
        steps: asyncio.Queue[list[Event] | Exception] = asyncio.Queue()

        def send(step: list[Event] | Exception) -> None:
            if steps.qsize() > MAX_UNREAD_STEPS and not isinstance(step, Exception):
                raise Unavailable("The answer was not read as fast as it was written, so it was ended.")
            with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                loop.call_soon_threadsafe(steps.put_nowait, step)

        def create_sequences() -> list[Sequence]:
            prepared, adapter = self.prepare(request), self._load_adapter(request.model)
            return [self._create_sequence(prepared, adapter, index, send) for index in range(request.n)]

        with self._worker.run_sequences(await self.run_for_owner(request.owner, create_sequences)):
            unfinished = request.n
            while unfinished:
                if isinstance(step := await steps.get(), Exception):
                    raise step
                for event in step:
                    unfinished -= isinstance(event, Finish)
                    yield event

    def describe(self, query: Describe) -> ModelInfo:
        self.read_logits(query, [([self.chat.start_id], 0, lambda position, logits: None)])
        return ModelInfo(
            **self.get_chat_info(),
            parameters=self.plan.parameters,
            memory_bytes=self.memory_bytes,
            device=get_device().type,
            serving_path=self.plan.path,
        )

    def score(self, query: Score) -> list[Scored]:
        scoring = Scoring(query, self.chat, self.context_length)
        self.read_logits(query, scoring.get_inputs(), query.priority)
        return scoring.collect_results()

    def close(self) -> None:
        self._worker.close()
        self._adapters.cache_clear()

    def _load_adapter(self, spec: ModelSpec) -> Adapter | None:
        if spec.adapter is None:
            return None
        directory = fetch(spec.adapter)
        with self._adapter_lock:
            return self._adapters(directory, compute_fingerprint(directory))

    def _create_sequence(self, prepared: PreparedRequest, adapter: Adapter | None, index: int, send: _Send) -> Sequence:
        request = prepared.request
        sequence = GenerationSequence(
            prepared.prompt,
            prepared.sampling,
            make_rng(prepared.sampling.seed, index),
            prepared.stop_ids,
            self.context_length,
            adapter,
            request.priority,
            request.owner,
            constraint=prepared.constraint.copy() if prepared.constraint else None,
            jump_forward=request.logprobs is None,  # A forced token has a probability only if it is computed.
            needs_logits=request.logprobs is not None,
        )
        sequence.on_token = partial(_send_step_events, prepared.create_reply_stream(index), request.logprobs, send)
        sequence.on_error = send
        return sequence

    def read_logits(self, query: Query, inputs: list[ScoringInput], priority: Priority = "chat") -> None:
        adapter = self._load_adapter(query.model)
        outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        for start in range(0, len(inputs), SCORING_BATCH_SIZE):
            batch = [
                ScoringSequence(*scoring_input, adapter, priority, query.owner)
                for scoring_input in inputs[start:][:SCORING_BATCH_SIZE]
            ]
            for sequence in batch:
                sequence.on_error, sequence.on_end = outcomes.put, partial(outcomes.put, None)
            with self._worker.run_sequences(list(batch)):
                unfinished = len(batch)
                while unfinished:
                    raise_if_disconnected()
                    with suppress(Empty):
                        if error := outcomes.get(timeout=0.1):
                            raise error
                        unfinished -= 1


def _send_step_events(
    reply: ReplyStream, alternatives: int | None, send: _Send, sequence: GenerationSequence, output: Output
) -> None:
    """Send the events of one step: the token that was sampled for `output`, and those that a grammar forced."""
    events: list[Event] = []
    for token in sequence.tokens[sequence.prompt_length + reply.length :]:
        if alternatives is None:
            events += reply.add(token)
        else:
            assert isinstance(output, np.ndarray)
            logprobs = log_probabilities(output)
            top = [(other, float(logprobs[other])) for other in find_top_indices(logprobs, alternatives)]
            events += reply.add(token, float(logprobs[token]), top)
    if sequence.done or reply.finished:
        sequence.done = True
        events += reply.finish_at_limit()
    if events:
        send(join_deltas(events))


def _read_adapter(shapes: adapters.Shapes, directory: Path, files_fingerprint: str) -> Adapter:
    """`files_fingerprint` is only a key, with which a cache tells replaced files apart."""
    adapter = adapters.read(directory, shapes, get_device())
    if adapter.replaced:
        raise Unsupported(f"The adapter replaces {min(adapter.replaced)} whole, which is not LoRA. Merge it first.")
    return adapter
