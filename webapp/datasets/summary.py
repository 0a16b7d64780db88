"""What a version's page and card say about its records, gathered in the pass that writes them."""

from collections import Counter
from typing import Any

from inference.errors import Refused
from training.records import Record, is_held_out
from webapp.datasets import texts
from webapp.datasets.models import Labels

MAX_MODELS, MAX_COLUMNS = 20, 200


class Summary:
    def __init__(self) -> None:
        self.records = self.pairs = self.held_out = 0
        self._texts = self._answered = self._judged = self._multi_turn = self._endorsed = 0
        self._bad = self._longer_won = self._shorter_won = 0
        self._with_reasoning = self._with_tools = 0
        self._columns: dict[str, Any] = {}
        self._prompt_lengths: Counter[int] = Counter()
        self._response_lengths: Counter[int] = Counter()
        self._models: Counter[str] = Counter()
        self._labels: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        responses = record.responses
        lengths = [len(response.text) for response in responses]
        self.records += 1
        self._labels[record.labelled_by or Labels.UNKNOWN] += 1
        self.held_out += is_held_out(record)
        self._answered += bool(responses)
        self._judged += len(responses) > 1 or (bool(responses) and responses[0].bad)
        if record.meta and len(self._columns) < MAX_COLUMNS:
            self._columns |= dict.fromkeys([*texts.get_columns(record), *texts.get_criteria(record)])
        reasons, uses_tools = False, bool(record.tools)
        for message in record.context:
            reasons |= "reasoning_content" in message
            uses_tools |= "tool_calls" in message or message["role"] == "tool"
        if record.context:
            self._prompt_lengths[sum([len(message["content"]) for message in record.context]).bit_length()] += 1
            if any(message["role"] == "assistant" for message in record.context):
                self._multi_turn += 1
                self._endorsed += record.endorses_context and not record.masked_turns
        else:
            self._texts += 1
        for response, length in zip(responses, lengths, strict=True):
            self._response_lengths[length.bit_length()] += 1
            self._bad += response.bad
            reasons |= bool(response.reasoning)
            uses_tools |= bool(response.tool_calls)
            if response.model:
                self._models[response.model] += 1
        self._with_reasoning += reasons
        self._with_tools += uses_tools
        if len(responses) > 1:
            self._count_pairs([lengths[winner] - lengths[loser] for winner, loser in record.pairs()])

    def _count_pairs(self, leads: list[int]) -> None:
        longer = len([lead for lead in leads if lead > 0])
        self.pairs += len(leads)
        self._longer_won += longer
        self._shorter_won += len(leads) - longer - leads.count(0)

    @property
    def kind(self) -> str:
        if self._texts and self._texts < self.records:
            raise Refused("Plain text and conversations cannot share a dataset. Import them as two.")
        if self._texts:
            return "text"
        if self._judged:
            return "preferences"
        return "instructions" if self._answered else "prompts"

    @property
    def labels(self) -> str:
        """Who labelled the version. It is labelled by people only if every record is."""
        if len(self._labels) == 1:
            return next(iter(self._labels))
        return Labels.MIXED if self._labels.keys() & {Labels.MODEL, Labels.MIXED} else Labels.UNKNOWN

    def to_statistics(self) -> dict[str, Any]:
        return {
            "prompt_lengths": _build_histogram(self._prompt_lengths),
            "response_lengths": _build_histogram(self._response_lengths),
            "responses": self._response_lengths.total(),
            "bad": self._bad,
            "multi_turn": self._multi_turn,
            "endorsed": self._endorsed,
            "longer_won": self._longer_won,
            "shorter_won": self._shorter_won,
            "with_reasoning": self._with_reasoning,
            "with_tools": self._with_tools,
            "labels": dict(self._labels),
            "columns": list(self._columns),
            "models": self._models.most_common(MAX_MODELS),
        }


def _build_histogram(by_bits: Counter[int]) -> list[tuple[int, int, int]]:
    """(fewest characters, most characters, count), in bins that double."""
    if not by_bits:
        return []
    return [(2**bits // 2, 2**bits - 1, by_bits[bits]) for bits in range(min(by_bits), max(by_bits) + 1)]
