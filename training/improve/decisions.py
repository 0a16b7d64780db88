"""A binary loss on whether a reply says a conditional rule's sentence, or calls a tool.

In SFT and in rollouts that decision is one token of dozens, and its gradient mostly moves the sentence's overall
frequency. With as many prompts on either side of the condition in each step, that part cancels, and a small model
learns the condition in a few dozen steps.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from inference.llm.chat_format import ChatFormat, TemplateOptions, count_common_prefix
from inference.messages import make_assistant_message
from training.data.packing import Example, TokenSequence
from training.methods.language import LanguageMethod
from training.rewards import Condition, Decision

CONDITIONS_PER_STEP = 2
DECISIONS_PER_SIDE = 2  # of a condition, in one step
DECISION_TOKENS = 2  # of a sentence. With more, the model begins the sentence in every reply and decides at its end.
DECISION_WEIGHT = 1.0
MAX_LOG_PROBABILITY = -1e-4  # keeps the loss of a forbidden sentence finite


def draw_decisions(conditions: Sequence[Condition], seed: int, step: int) -> list[Decision]:
    """Return the decisions of one step: for each condition whose turn it is, equally many of both sides."""
    generator, count = np.random.default_rng([seed, step]), min(len(conditions), CONDITIONS_PER_STEP)
    sides = [side for turn in range(count) for side in conditions[(step * count + turn) % len(conditions)]]
    return [side[index] for side in sides for index in generator.integers(len(side), size=DECISIONS_PER_SIDE)]


def draw_decision_examples(method: LanguageMethod, step: int) -> list[Example]:
    """Return the step's decisions that fit the context. A reasoning model decides in its reasoning, and gets none."""
    chat = method.student.chat
    if chat.has_template and chat.jinja.reasons:
        return []
    decisions = draw_decisions(method.task.conditions, method.settings.seed, step)
    examples = (encode_decision(decision, chat) for decision in decisions)
    return [e for e in examples if all(len(sequence.ids) <= method.builder.limit for sequence in e.sequences)]


def encode_decision(decision: Decision, chat: ChatFormat) -> Example:
    """Return an example with one sequence for the beginning of each of the decision's replies."""
    context, options = decision.record.context, TemplateOptions(decision.record.tools)

    prompt = chat.encode_prompt(context, options=options)
    opening_ids = chat.encode_response(context, make_assistant_message(decision.opening), False, options)
    openings = {}  # Sentences that begin alike are counted once.
    for reply in decision.replies:
        ids = chat.encode_response(context, reply, False, options)
        start = count_common_prefix(ids, opening_ids)
        openings[tuple(ids[: start + DECISION_TOKENS])] = start
    sequences = [
        TokenSequence.from_prompt_and_answer([*prompt, *ids[:start]], list(ids[start:]))
        for ids, start in openings.items()
    ]
    return Example(sequences, extra={"is_required": decision.is_required, "advantages": [0.0] * len(sequences)})


def compute_decision_losses(examples: Sequence[Example], sequence_logprobs: Tensor) -> Tensor:
    """Return each example's binary cross-entropy of saying any of its sentences, or 0 if it is no decision."""
    losses = []
    for example, logprobs in zip(examples, sequence_logprobs.split([len(e.sequences) for e in examples]), strict=True):
        logprob = logprobs.logsumexp(0)
        if "is_required" not in example.extra:
            losses.append(logprob.new_zeros(()))
        elif example.extra["is_required"]:
            losses.append(-logprob)
        else:
            losses.append(-torch.log(-torch.expm1(logprob.clamp(max=MAX_LOG_PROBABILITY))))
    return torch.stack(losses)
