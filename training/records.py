"""The one training record, and the one split. Imports no torch, so the web process can use it."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from inference.messages import Message, Tool, ToolCall, make_assistant_message, normalize_message
from inference.passages import split_passages

DEFAULT_HELD_OUT = 0.1
Pair = tuple[int, int]  # the indices of a winner and a loser


@dataclass(frozen=True, slots=True)
class Response:
    text: str
    rank: int = 0  # 0 is best, and equal ranks tie
    complete: bool = True  # False when a token limit cut it off: it then gets no end-of-turn token
    model: str = ""  # who wrote it, where that is known
    bad: bool = False  # judged unfit to learn from, whatever its rank
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> Message:
        return make_assistant_message(self.text, self.reasoning, self.tool_calls)

    @property
    def answer(self) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
        """What two responses must share to be the same answer: the text and the calls, but not the reasoning."""
        return self.text, [(call["function"]["name"], call["function"]["arguments"]) for call in self.tool_calls]


@dataclass(frozen=True, slots=True)
class Record:
    """A context and its responses.

    A prompt has no response, an SFT example one, a ranking several. Plain text is one response with no context.
    """

    context: list[Message]
    responses: list[Response] = field(default_factory=list)
    endorses_context: bool = False  # SFT also learns the assistant turns inside the context
    # Where the ranks are a consensus, the (winner, loser) indexes that it supports. None: all pairs of unequal rank.
    preferred: list[tuple[int, int]] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    tools: list[Tool] = field(default_factory=list)  # what the assistant may call
    masked_turns: list[int] = field(default_factory=list)  # indices into `context` that get no loss though endorsed
    split_point: float | None = None  # that of the record it was derived from, if its prompt has changed since
    # Who wrote or ranked the responses: "people", "model", "mixed", or "" if that is not stated.
    labelled_by: str = field(default="", compare=False)

    @property
    def trained_turns(self) -> list[int]:
        """The indices of the assistant turns in `context` that SFT learns."""
        turns = enumerate(self.context) if self.endorses_context else ()
        return [index for index, turn in turns if turn["role"] == "assistant" and index not in self.masked_turns]

    def pairs(self) -> Iterator[tuple[int, int]]:
        """(winner, loser) indexes into `responses`."""
        if self.preferred is not None:
            yield from self.preferred
            return
        for (i, a), (j, b) in combinations(enumerate(self.responses), 2):
            if a.rank != b.rank and a.answer != b.answer:
                yield (i, j) if a.rank < b.rank else (j, i)

    def labels(self) -> Iterator[tuple[int, bool]]:
        """(index, desirable) for each response that can be called good or bad by itself.

        A good one loses no pair. One that a consensus leaves in doubt (a split vote, a circle) has no label.
        """
        pairs = list(self.pairs())
        winners, losers = {winner for winner, _ in pairs}, {loser for _, loser in pairs}
        for index, response in enumerate(self.responses):
            if response.bad or index in losers:
                yield index, False
            elif (
                self.preferred is None
                or len(self.responses) == 1
                or (index in winners and not self._is_outvoted(index))
            ):
                yield index, True

    def _is_outvoted(self, index: int) -> bool:
        """Whether more annotators put some other response ahead of this one than behind it."""
        opinions = self.meta.get("rankings", [])
        deciding = [opinion for opinion in opinions if opinion.get("role") in ("review", "gold")]
        leads: Counter[int] = Counter()
        for opinion in deciding or [opinion for opinion in opinions if opinion.get("role") != "late"]:
            ranks = opinion.get("ranks", [])
            if index < len(ranks) and isinstance(response_rank := ranks[index], int):
                leads.update(
                    {
                        i: (rank < response_rank) - (rank > response_rank)
                        for i, rank in enumerate(ranks)
                        if isinstance(rank, int)
                    }
                )
        return any(lead > 0 for lead in leads.values())

    @property
    def prompt(self) -> str:
        """The first user turn without retrieved passages, which a conversation's records share; or the plain text."""
        for message in self.context:
            if message["role"] == "user":
                return split_passages(message["content"])[1]
        return self.responses[0].text if self.responses else ""


def rank_by_pairs(size: int, pairs: Collection[Pair]) -> tuple[list[Pair], list[int]]:
    """Return the `pairs` that lie on no cycle, and a rank for each of `size` responses that agrees with them.

    The ranks may also separate responses that no pair does, so a record needs the pairs as its `preferred`.
    """
    dominators = _compute_dominators(size, pairs)
    acyclic = [(winner, loser) for winner, loser in pairs if loser not in dominators[winner]]
    dominators = _compute_dominators(size, acyclic)
    ranks = [0] * size
    for index in sorted(range(size), key=lambda index: len(dominators[index])):
        ranks[index] = max((ranks[winner] + 1 for winner in dominators[index]), default=0)
    return acyclic, ranks


def _compute_dominators(size: int, pairs: Collection[Pair]) -> list[set[int]]:
    """Return for each response all that beat it directly or through others."""
    dominators: list[set[int]] = [set() for _ in range(size)]
    for winner, loser in pairs:
        dominators[loser].add(winner)
    for middle in range(size):
        for winners in dominators:
            if middle in winners:
                winners |= dominators[middle]
    return dominators


def compute_split_point(record: Record) -> float:
    """Return the record's identity: a hash of its original prompt in [0, 1), whatever the prompt's spacing."""
    if record.split_point is not None:
        return record.split_point
    digest = hashlib.sha256(" ".join(record.prompt.split()).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def keep_identity(derived: Record, source: Record) -> Record:
    """Return `derived` with the split point of `source`, so that both are in one split and count as one prompt."""
    is_same_prompt = derived.prompt == source.prompt
    return replace(derived, split_point=source.split_point if is_same_prompt else compute_split_point(source))


def is_held_out(record: Record, fraction: float = DEFAULT_HELD_OUT) -> bool:
    return compute_split_point(record) < fraction


def to_json(record: Record) -> dict[str, Any]:
    """The stored form. Defaults are left out, so a field added later changes no content hash."""
    data: dict[str, Any] = {
        "context": [normalize_message(turn) for turn in record.context],
        "responses": [_serialize_response(response) for response in record.responses],
    }
    if record.endorses_context:
        data["endorses_context"] = True
    if record.preferred is not None:
        data["preferred"] = [list(pair) for pair in record.preferred]
    if record.meta:
        data["meta"] = record.meta
    if record.tools:
        data["tools"] = record.tools
    if record.masked_turns:
        data["masked_turns"] = record.masked_turns
    if record.split_point is not None:
        data["split_point"] = record.split_point
    if record.labelled_by:
        data["labelled_by"] = record.labelled_by
    return data


def _serialize_response(response: Response) -> dict[str, Any]:
    data: dict[str, Any] = {"text": response.text}
    if response.rank:
        data["rank"] = response.rank
    if not response.complete:
        data["complete"] = False
    if response.model:
        data["model"] = response.model
    if response.bad:
        data["bad"] = True
    if response.reasoning:
        data["reasoning"] = response.reasoning
    if response.tool_calls:
        data["tool_calls"] = response.tool_calls
    return data


def from_json(data: dict[str, Any]) -> Record:
    preferred = data.get("preferred")
    return Record(
        data["context"],
        [Response(**response) for response in data["responses"]],
        data.get("endorses_context", False),
        None if preferred is None else [(winner, loser) for winner, loser in preferred],
        data.get("meta", {}),
        data.get("tools", []),
        data.get("masked_turns", []),
        data.get("split_point"),
        data.get("labelled_by", ""),
    )
