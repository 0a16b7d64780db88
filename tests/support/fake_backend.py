"""A backend with no model in it, for testing the engine's server. Its source is "NAME:MEGABYTES"."""

import asyncio
import math
import threading

from inference.backend import Backend, raise_if_disconnected
from inference.errors import ContextFull, NotFound
from inference.protocol import Delta, Finish, ModelInfo, ModelSource, ModelSpec, Scored, Token

BACKENDS = {"causal": __name__, "ngram": __name__}
log = []  # (what happened, to which source)
proceed = threading.Event()


def make_spec(name="model", megabytes=1, **more):
    return ModelSpec(name=name, kind="causal", source=ModelSource(location=f"{name}:{megabytes}"), **more)


def estimate_bytes(spec):
    return int(spec.source.location.split(":")[1]) * 2**20


def load(spec):
    if spec.name == "missing":
        raise NotFound("There is no such model.")
    log.append(("load", spec.name))
    return EchoBackend(spec)


class EchoBackend(Backend):
    """Repeats the words of its prompt. The words "wait", "crash" and "full" do what they say."""

    def __init__(self, spec):
        self.name = spec.name
        self.memory_bytes = estimate_bytes(spec)

    async def generate(self, request):
        log.append(("generate", request))
        prompt = request.prompt
        words = (prompt if isinstance(prompt, str) else prompt[-1]["content"]).split()
        emitted = words[: request.sampling.max_tokens]
        try:
            for word in emitted:
                while word == "wait" and not proceed.is_set():
                    await asyncio.sleep(0.01)
                if word == "crash":
                    raise RuntimeError("out of order")
                if word == "full":
                    raise ContextFull("The context is full.")
                top = [(" " + word, -0.25), ("?", -3.0), ("?", -math.inf)][: request.logprobs]
                tokens = [] if request.logprobs is None else [Token(" " + word, -0.25, top, 3)]
                for index in range(request.n):
                    yield Delta(index, " " + word, tokens)
        except (asyncio.CancelledError, GeneratorExit):
            log.append(("cancel", self.name))
            raise
        for index in range(request.n):
            yield Finish(index, "stop" if emitted == words else "length", 7, len(emitted), 2 * request.truncate)

    def describe(self, query):
        return ModelInfo(context_length=64, memory_bytes=self.memory_bytes)

    def score(self, query):
        """The text "block" waits for `proceed`. So does "wait", unless its caller leaves."""
        log.append(("score", self.name))
        while (text := query.items[0].text) in ("block", "wait") and not proceed.wait(0.01):
            if text == "wait":
                raise_if_disconnected()
        return [
            Scored(logprob=-math.inf, greedy=False, length=1, tokens=[Token(item.text, -math.inf, [("a", -1.0)])])
            for item in query.items
        ]

    def close(self):
        log.append(("close", self.name))
