"""N-gram models in the engine."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from inference.backend import Backend
from inference.errors import Unsupported
from inference.messages import Message
from inference.ngram import storage
from inference.ngram.arrays import Array
from inference.ngram.generation import GeneratedWord, iter_words
from inference.ngram.model import LN10, Model, find_top_indices
from inference.ngram.queries import Complete, Completions, Correct, Correction, Evaluate, Explain, Explained, Prediction
from inference.ngram.scoring import ScoredToken, evaluate, explain
from inference.ngram.spelling import SpellingCorrector
from inference.ngram.tokenizing import END, START, UNKNOWN, get_separator, normalize, tokenize, unescape_token
from inference.perplexity import PerplexityResult
from inference.protocol import (
    Continuation,
    Delta,
    Describe,
    Event,
    Finish,
    Generate,
    ModelInfo,
    ModelSpec,
    Score,
    Scored,
    Token,
)
from inference.sources import fetch
from inference.stops import StopFilter

MAX_TOKENS = 4096  # an n-gram model has no context to fill, and a greedy one can go round in circles


def load(spec: ModelSpec) -> "NgramBackend":
    return NgramBackend(storage.load(fetch(spec.source)))


def estimate_bytes(spec: ModelSpec) -> int:
    path = fetch(spec.source)
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def _as_text(prompt: list[Message] | str) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)


class NgramBackend(Backend):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.tokenizer = model.options.tokenizer
        self.memory_bytes = model.nbytes + 150 * len(model.vocabulary)

    def describe(self, query: Describe) -> ModelInfo:
        return ModelInfo(parameters=sum(self.model.ngrams), memory_bytes=self.memory_bytes, device="cpu")

    def _count_tokens(self, text: str) -> int:
        ids = tokenize(text, self.tokenizer).ids
        return int(np.count_nonzero((ids != START) & (ids != END)))

    def _get_top_tokens(self, logprobs: Array, count: int, before: str) -> list[tuple[str, float]]:
        """The likeliest tokens, each with the space that it takes after the word `before`."""
        best = [(self.model.words[i], float(logprobs[i])) for i in find_top_indices(logprobs, count).tolist()]
        return [(self._get_separator(before, word) + unescape_token(word), p) for word, p in best]

    def score(self, query: Score) -> list[Scored]:
        return [self._score(item, query.logprobs) for item in query.items]

    def _score(self, item: Continuation, alternatives: int | None) -> Scored:
        """Unknown words are charged for their spelling, so that the figure is a probability of the text itself."""
        context, text = _as_text(item.context), normalize(item.text, self.tokenizer)
        scored = explain(self.model, text, context)
        if item.context and isinstance(item.context, str) and scored and scored[-1].id == END:
            scored.pop()  # a piece of running text need not end its sentence
        tokens, greedy, stop = [], True, 0
        for token, history in self._iter_histories(scored, context):
            top = []
            if greedy or alternatives:
                logprobs = self.model.distribution(history) * LN10
                greedy = greedy and token.id != UNKNOWN and bool(logprobs[token.id] == logprobs.max())
                top = self._get_top_tokens(logprobs, alternatives or 0, self._get_last_word(history))
            elif alternatives is None:
                break
            tokens.append(Token(text[stop : token.stop], token.logprob + token.spelling, top, token.order))
            stop = token.stop
        if tokens:
            tokens[-1].text += text[stop:]
        return Scored(
            logprob=sum(token.logprob + token.spelling for token in scored),
            greedy=greedy,
            length=len(scored),
            unknown=sum(token.id == UNKNOWN for token in scored),
            tokens=[] if alternatives is None else tokens,
        )

    def complete(self, query: Complete) -> Completions:
        if self.tokenizer == "characters":
            guesses = self.model.predict(query.text + query.prefix, query.count)
            return Completions([Prediction(query.prefix + letter, p, query.prefix + letter) for letter, p in guesses])
        attached = not query.prefix and query.text[-1:].strip()  # the text ends in a mark, with no space after it
        before = tokenize(query.text.split()[-1], self.tokenizer).to_sentences() if attached else []
        return Completions(
            [
                Prediction(
                    word,
                    p,
                    self._get_separator(before[-1][-1] if before else "", word) + word + self._get_separator(word, "a"),
                )
                for word, p in self.model.predict(query.text, query.count, query.prefix)
            ]
        )

    def _get_separator(self, before: str, word: str) -> str:
        return get_separator(before, word, self.tokenizer) if before else ""

    def explain(self, query: Explain) -> list[list[Explained]]:
        return [list(self._iter_explained_tokens(normalize(text, self.tokenizer))) for text in query.texts]

    def _iter_explained_tokens(self, text: str) -> Iterator[Explained]:
        stop = 0
        for token, history in self._iter_histories(explain(self.model, text), ""):
            length = token.order if token.order and token.logprob > -np.inf else self.model.order
            ngram = " ".join(self.model.words[i] for i in [*history, token.id][-length:])
            yield Explained(text[stop : token.stop], token.logprob, token.spelling, token.order, ngram)
            stop = token.stop

    def evaluate(self, query: Evaluate) -> PerplexityResult:
        return evaluate(self.model, query.text)

    @cached_property
    def corrector(self) -> SpellingCorrector:
        return SpellingCorrector(self.model)

    def correct(self, query: Correct) -> list[Correction]:
        return self.corrector.correct(query.text)

    def _iter_histories(self, scored: list[ScoredToken], context: str) -> Iterator[tuple[ScoredToken, list[int]]]:
        history = self.model.history(context)
        for token in scored:
            yield token, history
            history = [START] if token.id == END else [*history[-self.model.order :], token.id]

    def _get_last_word(self, history: list[int]) -> str:
        return "" if history[-1] == START else self.model.words[history[-1]]

    async def generate(self, request: Generate) -> AsyncGenerator[Event, None]:
        if request.json_schema is not None or request.tool_choice not in ("auto", "none"):
            raise Unsupported(f"{request.model.name} is an n-gram model, which cannot write JSON or call a tool.")
        prompt_tokens = await asyncio.to_thread(self._count_tokens, _as_text(request.prompt))
        for index in range(request.n):
            events = self._sample(request, index, prompt_tokens)
            while batch := await asyncio.to_thread(list[Event], islice(events, 4)):
                for event in batch:
                    yield event

    def _sample(self, request: Generate, index: int, prompt_tokens: int) -> Iterator[Event]:
        sampling = request.sampling.apply_defaults()
        reply = not isinstance(request.prompt, str) and not request.continue_last
        limit, stops, length = min(sampling.max_tokens, MAX_TOKENS), StopFilter(sampling.stop), 0

        def make_deltas(tokens: list[Token]) -> Iterator[Delta]:
            if tokens:
                yield Delta(index, "".join(token.text for token in tokens), [] if request.logprobs is None else tokens)

        for step in islice(iter_words(self.model, _as_text(request.prompt), sampling, index, reply), limit):
            length += 1
            yield from make_deltas(stops.add(self._to_token(step, request.logprobs)))
            if stops.stopped:
                break
        yield from make_deltas(stops.flush())
        yield Finish(index, "length" if length == limit and not stops.stopped else "stop", prompt_tokens, length)

    def _to_token(self, step: GeneratedWord, alternatives: int | None) -> Token:
        token = Token(step.text, float(step.logprobs[step.word]))
        if alternatives is not None:
            token.top = self._get_top_tokens(step.logprobs, alternatives, self._get_last_word(step.history))
            token.order = int(self.model.score(np.array([*step.history, step.word, END]))[1][-2])
        return token
