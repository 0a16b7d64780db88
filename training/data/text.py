"""What both encoder methods do with plain text: cut it into windows, and show a few gaps filled."""

import heapq
import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from inference.encoder.base import Encoder
from inference.encoder.queries import MASK
from inference.errors import ContextFull
from training.records import Record, compute_split_point

SAMPLES, SAMPLE_WORDS, PREDICTION_COUNT = 3, 24, 5


def iter_texts(records: Sequence[Record]) -> Iterator[str]:
    return (response.text for record in records for response in record.responses)


def split_windows(length: int, limit: int) -> Iterator[slice]:
    """As few as hold `length` tokens, and of equal size, so that none is a scrap without context."""
    count = math.ceil(length / limit)
    return (slice(start, stop) for start, stop in pairwise(length * i // max(count, 1) for i in range(count + 1)))


@torch.no_grad()
def sample_mask_predictions(encoder: Encoder, records: Sequence[Record]) -> dict[str, str]:
    """The openings of some records with their middle word masked -> the encoder's guesses at it."""
    samples: dict[str, str] = {}
    for text in iter_texts(heapq.nsmallest(50, records, key=compute_split_point)):
        opening = " ".join(text.split()[:SAMPLE_WORDS])[:400]
        words = list(re.finditer(r"(?<![\w'’])[^\W\d_]{4,}(?![\w'’])", opening))
        if len(words) > 2 and len(samples) < SAMPLES:
            hidden = words[len(words) // 2]
            segments = [opening[: hidden.start()], opening[hidden.end() :]]
            try:
                [predictions] = encoder.fill_masks(segments, PREDICTION_COUNT)
            except ContextFull:
                continue
            prompt = f"{MASK.join(segments)} (the word was “{hidden[0]}”)"
            samples[prompt] = " · ".join(f"{word} {p:.0%}" for word, p in predictions)
    return samples
