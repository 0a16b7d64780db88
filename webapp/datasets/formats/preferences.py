"""Rows that hold a chosen and a rejected answer, Open-Assistant's trees, and our own rankings."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from inference.messages import Message
from training.records import Record, Response
from webapp.datasets.formats import base, conversations
from webapp.datasets.formats.base import BadRowError, Fields, format_value
from webapp.datasets.formats.conversations import (
    finalize_context,
    finalize_repeated_context,
    is_transcript,
    parse_answer,
    parse_answer_column,
    parse_context,
    parse_transcript,
)
from webapp.datasets.formats.side_by_side import rank_responses
from webapp.datasets.formats.tools import parse_tool_calls
from webapp.datasets.formats.turns import as_response, parse_message, parse_messages
from webapp.datasets.formats.values import (
    find_column,
    parse_list,
    parse_number,
    parse_optional_text,
    parse_text,
    to_plain_json,
)

CHOSEN = ("chosen", "preferred_output", "chosen_response", "chosen_messages", "preferred", "response_j")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages", "response_k")
# A place between words: before a space, or after a character of a script that is written without spaces.
WORD_BREAK = re.compile(r"(?<=\S)(?=\s)|(?<=[\u3000-\u30ff\u4e00-\u9fff\uff00-\uff1f])")


def parse_pair(row: Fields) -> Record:
    names = find_column(row, CHOSEN) or "chosen", find_column(row, REJECTED) or "rejected"
    turns, chosen, rejected = _parse_two_answers(row, *names)
    if chosen.answer == rejected.answer:
        raise BadRowError(f"{names[0]} and {names[1]} are equal")
    if model := parse_optional_text(row.get("chosen_model"), "chosen_model"):
        chosen = replace(chosen, model=model)
    rejected = replace(rejected, rank=1, model=parse_optional_text(row.get("rejected_model"), "rejected_model"))
    return Record(turns, [chosen, rejected])


def parse_answer_and_rejected(row: Fields) -> Record:
    """Parse an instruction or a conversation, whose answer is the chosen one, with a rejected answer beside it."""
    name = find_column(row, REJECTED) or "rejected"
    if not isinstance(rejected := row.get(name), list) or len(rejected) == 1:
        record = conversations.parse_instruction(row)
        row = row | {"messages": record.context, "chosen": [record.responses[0].message]}
    elif conversation := find_column(row, conversations.CONVERSATION):  # Both are whole conversations.
        row = row | {"chosen": row[conversation]}
    return parse_pair(row)


def parse_listed_pair(row: Fields) -> Record:
    """Alpaca's `output` as a list of the chosen and the rejected answer."""
    return parse_pair(row | dict(zip(("chosen", "rejected"), parse_list(row.get("output"), "output"), strict=False)))


def _parse_two_answers(row: Fields, first: str, second: str) -> tuple[list[Message], Response, Response]:
    a, b = row.get(first), row.get(second)
    if isinstance(a, list) and len(a) > 1:
        turns, x, y = _split_last_turns(parse_messages(a, first), parse_messages(b, second), first, second)
        if turns[0]["role"] == "assistant" and isinstance(row.get("prompt"), list):
            turns = parse_messages(row["prompt"], "prompt") + turns
        return finalize_repeated_context(turns, row), x, y
    if is_transcript(a):
        turns, x, y = _split_last_turns(
            parse_transcript(parse_text(a, first)), parse_transcript(parse_text(b, second)), first, second
        )
        return finalize_context(turns, row), x, y
    if find_column(row, conversations.CONVERSATION + conversations.PROMPT):
        return parse_context(row), parse_answer_column(row, first), parse_answer_column(row, second)
    prompt, *endings = split_shared_start(parse_text(a, first), parse_text(b, second))
    return finalize_context([{"role": "user", "content": prompt}], row), Response(endings[0]), Response(endings[1])


def _split_last_turns(
    a: list[Message], b: list[Message], first: str, second: str
) -> tuple[list[Message], Response, Response]:
    if not a or not b or a[-1]["role"] != "assistant" or b[-1]["role"] != "assistant":
        raise BadRowError(f"{first} and {second} do not both end with an assistant turn")
    if a[:-1] != b[:-1]:
        raise BadRowError(f"{first} and {second} differ before their last turn")
    if len(a) < 2:
        raise BadRowError("no user turn comes right before the answer")
    for name, turns in (first, a), (second, b):
        if not (turns[-1]["content"].strip() or "tool_calls" in turns[-1]):
            raise BadRowError(f"{name}'s last turn is empty")
    return a[:-1], as_response(a[-1]), as_response(b[-1])


def split_shared_start(a: str, b: str) -> tuple[str, str, str]:
    """The prompt that two texts share, cut between words so that each keeps some answer."""
    if a == b:
        raise BadRowError("chosen and rejected are equal")
    shared = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))
    limit = min(shared, len(a.rstrip()) - 1, len(b.rstrip()) - 1)
    cuts = [match.start() for match in WORD_BREAK.finditer(a, 0, limit + 1)]
    for cut in reversed(cuts):
        if cut <= limit and WORD_BREAK.match(b, cut):
            return a[:cut], a[cut:], b[cut:]
    raise BadRowError("there is no prompt, and chosen and rejected do not start alike")


def parse_tree(row: Fields) -> list[Record]:
    """Open-Assistant: one record for each prompt whose replies were ranked."""
    records = list(_iter_ranked_groups(row.get("prompt"), []))
    if not records:
        raise BadRowError("the tree has no ranked replies")
    return records


def _iter_ranked_groups(node: Any, before: list[Message]) -> Iterator[Record]:
    turns = [*before, parse_message(node, "the tree")]
    replies = [
        reply
        for reply in parse_list(node.get("replies"), "replies")
        if isinstance(reply, dict) and not reply.get("deleted") and reply.get("review_result") is not False
    ]
    group = [reply for reply in replies if reply.get("rank") is not None]
    if turns[-1]["role"] == "user" and len(group) > 1:
        texts, ranks, models = ([reply.get(key) for reply in group] for key in ("text", "rank", "model_name"))
        yield Record(
            turns,
            rank_responses([parse_answer(entry, "a response") for entry in texts], {"rank": ranks, "model": models}),
        )
    for reply in replies:
        yield from _iter_ranked_groups(reply, turns)


def parse_rankings(row: Fields) -> Record:
    """Our own export, which loses nothing."""
    items = parse_list(row.get("responses"), "responses")
    if len(items) > base.MAX_RESPONSES or not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"responses is not a list of up to {base.MAX_RESPONSES} objects")
    responses = [
        Response(
            parse_optional_text(item.get("text"), "a response"),
            int(min(abs(parse_number(item.get("rank") or 0, "a rank")), 10**6)),
            item.get("complete") is not False,
            parse_optional_text(item.get("model"), "a model's name"),
            item.get("bad") is True,
            parse_optional_text(item.get("reasoning"), "a response's reasoning"),
            parse_tool_calls(item.get("tool_calls") or [], "a response"),
        )
        for item in items
    ]
    turns = parse_messages(row["context"], "context", verbatim=True) if row.get("context") else []
    if not turns and len(responses) != 1:
        raise BadRowError("context is empty")
    meta = dict(row["meta"]) if isinstance(row.get("meta"), dict) else {}
    meta.pop("exchange", None)  # It numbers a row in the database that the file came from.
    if raw := parse_list(row.get("rankings"), "rankings"):
        if not all(isinstance(entry, dict) and isinstance(entry.get("ranks", []), list) for entry in raw):
            raise BadRowError("rankings is not a list of objects with ranks")
        meta["rankings"] = raw
    row.get("split")  # It follows from the prompt or `split_point`, so it is not kept.
    endorsed = row.get("endorses_context") is True
    record = Record(turns, responses, endorsed, _parse_preferred(row, len(responses)), to_plain_json(meta))
    return _restore_optional_fields(record, row)


def _restore_optional_fields(record: Record, row: Fields) -> Record:
    masked_turns = parse_list(row.get("masked_turns"), "masked_turns")
    if not all(type(index) is int and 0 <= index < len(record.context) for index in masked_turns):
        raise BadRowError(f"masked_turns is {format_value(masked_turns)}, not a list of indices into context")
    split_point = row.get("split_point")
    if split_point is not None and not (isinstance(split_point, int | float) and 0 <= split_point < 1):
        raise BadRowError(f"split_point is {format_value(split_point)}, not a number from 0 to 1")
    labelled_by = row.get("labelled_by") or ""
    if labelled_by not in ("", "people", "model", "mixed"):
        raise BadRowError(f"labelled_by is {format_value(labelled_by)}, not people, model or mixed")
    return replace(record, masked_turns=masked_turns, split_point=split_point, labelled_by=labelled_by)


def _parse_preferred(row: Fields, count: int) -> list[tuple[int, int]] | None:
    if row.get("preferred") is None:
        return None
    pairs = parse_list(row["preferred"], "preferred")
    for entry in pairs:
        indexes = entry if isinstance(entry, list) else []
        if len(indexes) != 2 or indexes[0] == indexes[1] or not all(type(i) is int and 0 <= i < count for i in indexes):
            raise BadRowError(f"preferred holds {format_value(entry)}, not the positions of two responses")
    return [(winner, loser) for winner, loser in pairs]
