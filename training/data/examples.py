"""Records as token ids, in the form that each kind of method learns from."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from inference.architecture import get_context_length
from inference.errors import Refused
from inference.llm.chat_format import ChatFormat, TemplateOptions
from inference.llm.reward import RewardFormat
from inference.messages import format_answer
from training.config.settings import Settings
from training.data.packing import Example, TokenSequence
from training.records import Record, Response


class UnusableRecordError(Refused):
    """A record gives no example. The message is a plural verb phrase, such as "have no answer", for the run's log."""


class ExampleBuilder:
    """Each public method turns a record into examples, or raises `UnusableRecordError`."""

    def __init__(self, chat: ChatFormat, config: Any, settings: Settings) -> None:
        self.chat, self.config, self.settings = chat, config, settings
        self.limit = settings.get_length_limit(get_context_length(self.config))
        self.truncated_count = 0  # answers that reached the limit

    def text(self, record: Record) -> Iterator[Example]:
        """Windows of a plain-text document. They overlap by one token, so that each token is predicted once."""
        if not record.responses:
            raise UnusableRecordError("have no text")
        for response in _select_best_responses(record):
            ids = [self.chat.start_id, *self.chat.encode_response([], response.message, response.complete)]
            for start in range(0, len(ids) - 1, self.limit):
                window = ids[start : start + self.limit + 1]
                yield Example([TokenSequence.from_prompt_and_answer(window[:1], window[1:])])

    def answers(self, record: Record) -> Iterator[Example]:
        """Yield the best answers, and the turns of the context in `record.trained_turns`.

        Each turn is learned after the prompt that it would be served with. Where a template drops earlier reasoning,
        that takes several sequences, whose common prefixes the token tree computes once.
        """
        if not record.context:
            return (yield from self.text(record))
        best, sequences = _select_best_responses(record), []
        if record.endorses_context:  # The context is learned once, however many answers tie.
            first = best.pop(0)
            messages = [*record.context, first.message]
            options = TemplateOptions(record.tools)
            encoded = self.chat.encode_training_sequences(messages, options, first.complete, record.masked_turns)
            sequences += [self._build_sequence(ids, loss_mask) for ids, loss_mask in encoded]
        sequences += [self._encode_responses(record, [response])[0] for response in best]
        if not (usable_sequences := [sequence for sequence in sequences if sequence]):
            raise self._make_length_error()
        yield Example(usable_sequences)

    def ranking(self, record: Record) -> Iterator[Example]:
        ranked = _list_ranked_indices(record)
        sequences = self._encode_responses(record, [record.responses[i] for i in ranked])
        yield self._build_ranking_example(
            record, {i: sequence for i, sequence in zip(ranked, sequences, strict=True) if sequence}
        )

    def labelled(self, record: Record) -> Iterator[Example]:
        """The answers that are good or bad by themselves. `Example.best` holds the good ones."""
        if not (labels := dict(record.labels())):
            raise UnusableRecordError("mark no answer as good or bad")
        sequences = self._encode_responses(record, [record.responses[i] for i in labels])
        if not (
            usable_sequences := [
                (sequence, good) for sequence, good in zip(sequences, labels.values(), strict=True) if sequence
            ]
        ):
            raise self._make_length_error()
        yield Example(
            [sequence for sequence, _ in usable_sequences],
            best=[i for i, (_, good) in enumerate(usable_sequences) if good],
        )

    def scored(self, record: Record) -> Iterator[Example]:
        ranked = _list_ranked_indices(record)
        texts = [format_answer(record.responses[i].message) for i in ranked]
        encoded = self._reward_format.encode(record.context, texts, self.limit)
        self.truncated_count += sum(len(ids) >= min(self.limit, self._reward_format.limit) for ids, _ in encoded)
        yield self._build_ranking_example(
            record, {i: TokenSequence.from_scored_ids(*item) for i, item in zip(ranked, encoded, strict=True)}
        )

    def prompt(self, record: Record) -> Iterator[Example]:
        if not record.context:
            raise UnusableRecordError("have no prompt")
        ids = self.chat.encode_prompt(record.context, options=TemplateOptions(record.tools))
        if len(ids) + min(self.settings.max_new_tokens, self.limit // 2) > self.limit:
            raise self._make_length_error()
        yield Example([TokenSequence.from_scored_ids(ids)], extra={"record": record})

    @cached_property
    def _reward_format(self) -> RewardFormat:
        return RewardFormat(self.chat, self.config)

    def _encode_responses(self, record: Record, responses: list[Response]) -> list[TokenSequence | None]:
        """Answers to compare follow one prompt, which asks for reasoning if any of them has some."""
        options = self.chat.get_template_options([response.message for response in responses], record.tools)
        prompt = self.chat.encode_prompt(record.context, options=options)
        answers = [self.chat.encode_response(record.context, r.message, r.complete, options) for r in responses]
        return [
            self._build_sequence(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers
        ]

    def _build_sequence(self, ids: list[int], loss_mask: list[bool]) -> TokenSequence | None:
        """None where nothing to learn lies within the length limit."""
        if not any(loss_mask[1 : self.limit]):
            return None
        self.truncated_count += len(ids) > self.limit
        return TokenSequence.from_loss_mask(ids[: self.limit], loss_mask[: self.limit])

    def _build_ranking_example(self, record: Record, sequences: dict[int, TokenSequence]) -> Example:
        """Leaves out the pairs that cutting has made the same."""
        content = {i: (sequence.sort_key, sequence.labels.tobytes()) for i, sequence in sequences.items()}
        pairs = [(a, b) for a, b in record.pairs() if a in sequences and b in sequences and content[a] != content[b]]
        if not pairs:
            raise self._make_length_error()
        new_index = {i: n for n, i in enumerate(sorted({i for pair in pairs for i in pair}))}
        losers = {b for _, b in pairs}
        best = [n for i, n in new_index.items() if i not in losers and not record.responses[i].bad]
        return Example([sequences[i] for i in new_index], [(new_index[a], new_index[b]) for a, b in pairs], best)

    def _make_length_error(self) -> UnusableRecordError:
        return UnusableRecordError(f"leave no room for an answer within {self.limit:,} tokens")


def _select_best_responses(record: Record) -> list[Response]:
    if not record.responses:
        raise UnusableRecordError("have no answer")
    best = {repr(record.responses[i].answer): record.responses[i] for i, good in record.labels() if good}
    if not best:
        raise UnusableRecordError("have only answers that were judged bad, or that annotators disagree on")
    return list(best.values())


def _list_ranked_indices(record: Record) -> list[int]:
    if ranked := sorted({i for pair in record.pairs() for i in pair}):
        return ranked
    raise UnusableRecordError("prefer no answer to another")
