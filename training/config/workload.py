"""The sizes that decide what a run costs: the model's, and the records' in tokens. Needs no torch or tokenizer."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from inference.architecture import Architecture
from inference.messages import Message
from training.config.settings import SIZES, Settings
from training.records import Record, is_held_out

MAX_HELD_OUT = 500  # Scoring more would narrow the estimate little, and take long.
TURN_TOKENS = 5  # the template's, around each message
TOOL_TOKENS = 80  # the template's instructions for calling tools
OPENING_TOKENS = 24  # a template's own system prompt, which a whole micro-batch shares


def build_new_architecture(settings: Settings, vocabulary: int = 0) -> Architecture:
    """Return the architecture of a Llama-style model that is trained from scratch."""
    width, layers, default_vocabulary = SIZES[settings.from_scratch]
    vocabulary, inner = vocabulary or default_vocabulary, 3 * width
    return Architecture(
        model_type="llama",
        parameters=vocabulary * width + layers * width * (4 * width + 3 * inner),
        embedding_parameters=vocabulary * width,
        layers=layers,
        width=width,
        inner=inner,
        keys=width,
        vocabulary=vocabulary,
        context=max(1024, settings.max_length),
        lora_width=layers * (8 * width + 3 * (width + inner)),
    )


@dataclass(frozen=True)
class Workload:
    examples: int  # to train on
    held_out: int
    tokens: float  # computed for a mean example
    read: float  # of those, the ones whose next token is learned
    largest: int  # the tokens of the largest example
    shared: int  # tokens that a micro-batch adds once

    @classmethod
    def from_sample(cls, sample: Sequence[Record], total: int, shape: Architecture, settings: Settings) -> "Workload":
        """`sample` stands for `total` records."""
        sizes = [
            (is_held_out(r, settings.held_out), size)
            for r in sample
            for size in _estimate_example_sizes(r, shape, settings)
        ]
        scale, count = total / max(1, len(sample)), max(1, len(sizes))
        held_out_count = sum(held_out_count for held_out_count, _ in sizes)
        return cls(
            examples=round((len(sizes) - held_out_count) * scale),
            held_out=min(MAX_HELD_OUT, round(held_out_count * scale)),
            tokens=sum(tokens for _, (tokens, _) in sizes) / count,
            read=sum(read for _, (_, read) in sizes) / count,
            largest=math.ceil(max((tokens for _, (tokens, _) in sizes), default=0)),
            shared=OPENING_TOKENS if sample and sample[0].context and not shape.encoder else 0,
        )


def _estimate_example_sizes(record: Record, shape: Architecture, settings: Settings) -> list[tuple[float, float]]:
    """(tokens computed, tokens read) of each example that the record makes."""
    limit, description = settings.get_length_limit(shape.context), settings.description
    form = description.data.form
    bytes_per_token = min(4.4, max(1.0, 0.8 * math.log(shape.vocabulary / 200)))

    def tokens(text: str) -> float:
        return len(text.encode(errors="replace")) / bytes_per_token

    def estimate_message_tokens(message: Message) -> float:
        calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
        return tokens(message["content"] + message.get("reasoning_content", "") + calls)

    context = sum(estimate_message_tokens(message) + TURN_TOKENS for message in record.context)
    context += tokens(json.dumps(record.tools)) + TOOL_TOKENS if record.tools else 0
    answers = [estimate_message_tokens(response.message) + 1 for response in record.responses]
    if form == "text" or not (record.context or description.ranked):
        full_windows, remainder = divmod(context + sum(answers), limit)
        return [(limit, limit)] * int(full_windows) + [(remainder, remainder)] * bool(remainder)
    if description.on_policy:
        answers = [settings.max_new_tokens] * (description.trained_samples or settings.samples)
    elif description.ranked:
        answers = [answers[i] for i in {i for pair in record.pairs() for i in pair}]
    elif form == "labelled":
        answers = [answers[i] for i, _ in record.labels()]
    else:
        answers = [size for size, response in zip(answers, record.responses, strict=True) if response.rank == 0]
    if not answers or (context >= limit and form != "scored" and not record.endorses_context):
        return []
    context = min(context, limit)
    read = sum(min(answer, limit - context) for answer in answers)
    computed = read + context * (len(answers) if shape.encoder else 1)
    if record.endorses_context and form == "answers":
        read = min(computed, read + sum(estimate_message_tokens(record.context[i]) for i in record.trained_turns))
    return [(computed, 0 if form == "scored" else read)]
