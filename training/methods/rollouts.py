"""Rollouts: replies that the model under training samples, parsed as serving would parse them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from inference.llm.chat_format import TemplateOptions, count_common_prefix
from inference.llm.rollout import Sample
from inference.messages import Message, format_answer, make_assistant_message
from inference.protocol import Sampling
from training.data.packing import Example, TokenSequence
from training.model.trainable import TrainableModel
from training.records import Record


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    message: Message  # with the reasoning and the tool calls apart from the content
    answer_start: int = 0  # the index in `sample.ids` at which the reasoning has ended


@dataclass(frozen=True)
class RolloutGroup:
    """The rollouts of one prompt."""

    record: Record
    prompt: list[int]
    rollouts: list[Rollout]
    number: int = 0  # of the prompt's example

    @property
    def messages(self) -> list[Message]:
        return [rollout.message for rollout in self.rollouts]

    def to_example(self, answers_only: bool = False) -> Example:
        """Return one sequence for each rollout. With `answers_only`, the reasoning is context and has no loss."""
        sequences = []
        for rollout in self.rollouts:
            ids = rollout.sample.ids
            start = rollout.answer_start if answers_only else 0
            sequences.append(TokenSequence.from_prompt_and_answer(self.prompt + ids[:start], ids[start:]))
        samples = [rollout.sample for rollout in self.rollouts]
        return Example(sequences, number=self.number, extra={"record": self.record, "samples": samples})


@dataclass(frozen=True)
class RolloutGenerator:
    model: TrainableModel
    max_length: int  # of a prompt with its rollout, in tokens
    max_new_tokens: int
    # Tokens that a reasoning model may use on top of `max_new_tokens`. Reasoning that outlasts both is closed, and the
    # answer is sampled after it. With 0, a rollout may end inside its reasoning.
    max_reasoning_tokens: int = 0

    def generate(
        self, examples: Sequence[Example], count: int, sampling: Sampling, seed: Sequence[int]
    ) -> list[RolloutGroup]:
        """Return `count` rollouts for each prompt example. They depend only on the weights and on `seed`."""
        if not examples:
            return []
        prompts = [example.sequences[0].ids.tolist() for example in examples]
        available_tokens = self.max_length - max(map(len, prompts))
        answer_tokens = min(self.max_new_tokens, available_tokens)
        max_tokens = min(answer_tokens + self._reasoning_budget, available_tokens)
        first_seed, second_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        sampling = sampling.model_copy(update={"max_tokens": max_tokens, "seed": first_seed})
        groups = []
        for example, prompt, samples in zip(
            examples, prompts, self.model.sample(prompts, sampling, count), strict=True
        ):
            record = example.extra["record"]
            rollouts = [self._parse(record, prompt, sample) for sample in samples]
            groups.append(RolloutGroup(record, prompt, rollouts, example.number))
        if max_tokens > answer_tokens:
            answer_sampling = sampling.model_copy(update={"max_tokens": answer_tokens, "seed": second_seed})
            self._complete_answers(groups, answer_sampling, max_tokens - answer_tokens)
        return groups

    def encode(self, record: Record, prompt: list[int], message: Message) -> Rollout:
        """Return `message` as the rollout that the model would have sampled to write it."""
        ids = self.model.chat.encode_response(record.context, message, True, TemplateOptions(record.tools))
        max_tokens = self.max_length - len(prompt)
        sample = Sample(ids[:max_tokens], complete=len(ids) <= max_tokens)
        return Rollout(sample, message, self._find_answer_start(sample.ids))

    @property
    def _is_reasoning_model(self) -> bool:
        chat = self.model.chat
        return chat.has_template and chat.jinja.reasons

    @property
    def _reasoning_budget(self) -> int:
        return self.max_reasoning_tokens if self._is_reasoning_model else 0

    def _parse(self, record: Record, prompt: list[int], sample: Sample) -> Rollout:
        message = self.model.chat.parse(prompt, sample.ids, TemplateOptions(record.tools))
        return Rollout(sample, message, self._find_answer_start(sample.ids))

    def _find_answer_start(self, ids: list[int]) -> int:
        """Return the index after the reasoning's closing marker and its white space, or 0 if there is no marker."""
        if not self._reasoning_budget:
            return 0
        chat = self.model.chat
        end = next((end for end in range(1, len(ids)) if chat.detect_prefill(ids[:end]) == "closed"), 0)
        while 0 < end < len(ids) - 1 and chat.tokenizer.decode(ids[end]).isspace():
            end += 1
        return end

    def _complete_answers(self, groups: list[RolloutGroup], sampling: Sampling, reasoning_tokens: int) -> None:
        """Replace each rollout that ended inside its reasoning by one that is closed and answered (budget forcing)."""
        pending = []
        for group in groups:
            for index, rollout in enumerate(group.rollouts):
                if _ended_in_reasoning(rollout):
                    closing_ids = self._encode_reasoning_end(group.record)
                    reasoning_ids = rollout.sample.ids[: max(1, reasoning_tokens - len(closing_ids))]
                    pending.append((group, index, reasoning_ids + closing_ids))
        if not pending:
            return
        answers = self.model.sample([group.prompt + ids for group, _, ids in pending], sampling)
        for (group, index, ids), [answer] in zip(pending, answers, strict=True):
            sample = Sample(ids + answer.ids, answer.complete)
            group.rollouts[index] = replace(self._parse(group.record, group.prompt, sample), answer_start=len(ids))

    def _encode_reasoning_end(self, record: Record) -> list[int]:
        """Return the ids that the chat template writes between the reasoning and the answer."""

        def encode(reasoning: str, answer: str) -> list[int]:
            message = make_assistant_message(answer, reasoning)
            return self.model.chat.encode_response(record.context, message, False, TemplateOptions(record.tools))

        def get_common_prefix(first: list[int], second: list[int]) -> list[int]:
            return first[: count_common_prefix(first, second)]

        first, second = (get_common_prefix(encode(reasoning, "A"), encode(reasoning, "7")) for reasoning in "A7")
        return get_common_prefix(first[::-1], second[::-1])[::-1]


def _ended_in_reasoning(rollout: Rollout) -> bool:
    has_reasoning = bool(rollout.message.get("reasoning_content"))
    return has_reasoning and not rollout.sample.complete and not format_answer(rollout.message).strip()
