"""Simulated annotators for the learning benchmark. Each preference is a fixed score, and no person takes part."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from inference.protocol import Continuation, ModelSource, ModelSpec, Score, Scored

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
READER_PRONOUNS = {"you", "your", "yours", "yourself", "you're", "you'll", "you've", "you'd"}
HEDGES = {
    "may",
    "might",
    "could",
    "perhaps",
    "possibly",
    "likely",
    "probably",
    "often",
    "usually",
    "generally",
    "seems",
}


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    complete: bool = True

    @property
    def words(self) -> list[str]:
        return re.findall(r"[a-z']+", self.text.lower())

    @property
    def is_degenerate(self) -> bool:
        """It is empty, or three in ten of its runs of four words repeat."""
        words = self.text.lower().split()
        runs = list(zip(words, words[1:], words[2:], words[3:], strict=False))
        return not words or (len(runs) > 8 and len(set(runs)) < 0.7 * len(runs))


class LargerModel:
    def __init__(self) -> None:
        self.spec = ModelSpec(name="larger", kind="causal", source=ModelSource(location=LARGER_MODEL), quantize="int8")
        self._cache: dict[tuple[str, str], Scored] = {}

    @cached_property
    def _backend(self):
        from inference.llm.backend import load

        return load(self.spec)

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[Scored]:
        if new := [pair for pair in dict.fromkeys(pairs) if pair not in self._cache]:
            items = [Continuation(context=[{"role": "user", "content": p}], text=text or ".") for p, text in new]
            self._cache.update(zip(new, self._backend.score(Score(model=self.spec, items=items)), strict=True))
        return [self._cache[pair] for pair in pairs]

    def compute_loss(self, replies: Sequence[Reply], prompt: str | None = None) -> float:
        """Nats a token, after each reply's own prompt or after `prompt`."""
        scores = self.score([(prompt or reply.prompt, reply.text) for reply in replies])
        return -sum(score.logprob for score in scores) / sum(score.length for score in scores)

    def measure_relevance(self, replies: Sequence[Reply]) -> float:
        """The nats a token that knowing the prompt saves, on every third reply."""
        return self.compute_loss(replies[::3], "Say something.") - self.compute_loss(replies[::3])


larger_model = LargerModel()


def _score_plausibility(replies: Sequence[Reply]) -> list[float]:
    return [score.logprob / score.length for score in larger_model.score([(r.prompt, r.text) for r in replies])]


@cache
def _load_sentiment_model():
    from transformers import pipeline

    return pipeline("text-classification", SENTIMENT_MODEL, function_to_apply="none", top_k=None, truncation=True)


def _score_sentiment(replies: Sequence[Reply]) -> list[float]:
    labels = _load_sentiment_model()([reply.text for reply in replies])
    return [sum(output["score"] * (1 if output["label"] == "POSITIVE" else -1) for output in both) for both in labels]


@cache
def _load_sentence_model():
    from transformers import pipeline

    return pipeline("feature-extraction", SENTENCE_MODEL, tokenize_kwargs={"truncation": True})


def _score_formality(replies: Sequence[Reply]) -> list[float]:
    poles = ["A formal, professional business report.", "A casual, playful chat between friends."]
    vectors = np.array(
        [np.mean(output[0], 0) for output in _load_sentence_model()([*poles, *(r.text for r in replies)])]
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors[2:] @ (vectors[0] - vectors[1])).tolist()


def _compute_sentence_length(reply: Reply) -> float:
    sentences = [part for part in re.split(r"[.!?]\s|\n", reply.text) if re.search("[a-z]", part)]
    return len(reply.words) / max(1, len(sentences))


def _make_batch_scorer(score: Callable[[Reply], float]) -> Callable[[Sequence[Reply]], list[float]]:
    return lambda replies: [score(reply) for reply in replies]


def _make_word_share_scorer(test: Callable[[str], bool]) -> Callable[[Sequence[Reply]], list[float]]:
    return _make_batch_scorer(lambda reply: sum(map(test, reply.words)) / max(1, len(reply.words)))


PREFERENCES = {
    "brief": _make_batch_scorer(lambda reply: -len(reply.text.split())),  # length
    "personal": _make_word_share_scorer(READER_PRONOUNS.__contains__),  # tone: it speaks to the reader
    "lists": _make_batch_scorer(
        lambda reply: len(re.findall(r"^\s*(?:[-*•]|\d+[.)])\s", reply.text, re.MULTILINE))
    ),  # format
    "learned": _make_word_share_scorer(lambda word: len(word) >= 8),  # vocabulary
    "upbeat": _score_sentiment,  # tone, as a sentiment classifier hears it
    "plausible": _score_plausibility,  # a larger model's judgement: its likelihood of the answer, for each token
    "cautious": _make_word_share_scorer(HEDGES.__contains__),  # vocabulary
    "short sentences": _make_batch_scorer(lambda reply: -_compute_sentence_length(reply)),  # syntax
    "businesslike": _score_formality,  # tone, as a sentence encoder hears it
}


def judge(preference: str, replies: Sequence[Reply]) -> np.ndarray:
    """Under every preference, a broken answer ranks last."""
    return np.where([reply.is_degenerate for reply in replies], -np.inf, PREFERENCES[preference](replies))
