"""Writing text with a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from inference.ngram.arrays import Array
from inference.ngram.model import LN10, Model
from inference.ngram.tokenizing import END, START, UNKNOWN, get_open_sentence, get_separator, unescape_token
from inference.protocol import Sampling
from inference.sampling import Sampler, make_rng

REPLY_WORDS = 30  # a reply ends with the sentence that reaches this length


@dataclass(slots=True)
class GeneratedWord:
    text: str  # with the space before it
    word: int
    history: list[int]
    logprobs: Array  # the model's own natural log-probabilities after `history`


def iter_words(
    model: Model, prompt: str, sampling: Sampling, index: int = 0, reply: bool = False
) -> Iterator[GeneratedWord]:
    """Sample `index` of the rest of the sentence that `prompt` begins. A reply stands alone, and may be longer.

    The unknown-word token is never written, and neither is an empty sentence.
    """
    tokenizer, sampler = model.options.tokenizer, Sampler(sampling, make_rng(sampling.seed, index))
    greedy = sampling.temperature == 0 or sampling.top_k == 1
    words = get_open_sentence(prompt, tokenizer)
    history = [START, *model.encode(words).tolist()]
    if reply and history[-1] == UNKNOWN:
        words, history = [], [START]
    min_length = REPLY_WORDS * (5 if tokenizer == "characters" else 1) if reply and not greedy else 1
    separator = " " if tokenizer == "words" else "\n"
    attached = bool(prompt) and not reply and not prompt[-1].isspace()
    before = words[-1] if words else ""
    length = 0
    while True:
        logprobs = model.distribution(history) * LN10
        allowed = logprobs.copy()
        allowed[[UNKNOWN, START, END] if len(history) == 1 else [UNKNOWN, START]] = -np.inf
        if allowed.max() == -np.inf:  # an unsmoothed model that has seen only unknown words here
            allowed[END + 1 :] = model.tables[0].logprobs[END + 1 :] * LN10
        word = sampler.choose(allowed)
        if reply and not length and tokenizer == "words" and not get_separator("a", model.words[word], tokenizer):
            word = END if before else _resample_punctuation(model, allowed, sampler, word)
        if word == END:
            if length >= min_length:
                return
            before, history = "", [START]
            continue
        space = get_separator(before, model.words[word], tokenizer) if before else separator
        yield GeneratedWord((space if attached else "") + unescape_token(model.words[word]), word, history, logprobs)
        before, attached, history = model.words[word], True, [*history[-model.order :], word]
        sampler.record_token(word)
        length += 1


def _resample_punctuation(model: Model, allowed: Array, sampler: Sampler, word: int) -> int:
    """A reply should not open with a comma or a closing quote, unless the model has nothing else."""
    while not get_separator("a", model.words[word], "words"):
        allowed[word] = -np.inf
        if allowed.max() == -np.inf:
            break
        word = sampler.choose(allowed)
    return word


def generate(model: Model, prompt: str = "", max_tokens: int = 200, **sampling: Any) -> str:
    """The rest of the sentence that `prompt` begins. `sampling` holds fields of `Sampling`."""
    words = iter_words(model, prompt, Sampling(temperature=sampling.pop("temperature", 1.0), **sampling))
    return "".join(step.text for step in islice(words, max_tokens))
