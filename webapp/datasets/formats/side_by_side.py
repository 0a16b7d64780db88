"""Rows with their responses side by side, in numbered columns or in a list, and perhaps a winner or scores."""

import re
from dataclasses import replace
from typing import Any

from inference.messages import Message
from training.records import Record, Response
from webapp.datasets.formats import base, conversations
from webapp.datasets.formats.base import (
    BadRowError,
    Fields,
    format_value,
)
from webapp.datasets.formats.conversations import (
    finalize_repeated_context,
    parse_answer,
    parse_answer_column,
    parse_context,
)
from webapp.datasets.formats.turns import parse_messages
from webapp.datasets.formats.values import (
    YES,
    find_column,
    parse_list,
    parse_numbers,
    parse_optional_text,
    rank_by_score,
    to_keyword,
)
from webapp.datasets.formats.verdicts import VERDICTS, WINNER, parse_winner

RESPONSES = ("responses", "completions", "answers", "outputs", "generations", "candidates")
LISTED_FACTS = {"models": "model", "ranks": "rank", "scores": "score", "ratings": "rating"}
# UltraFeedback's overall score is faulty in places, so its mean rating comes first.
RANKING_KEYS = ("rank", "score", "fine-grained_score", "overall_score", "rating")
NUMBERED = re.compile(r"(?:response|answer|output|completion|conversation)_?([0-9]{1,2}|[a-i])")
ANNOTATOR = re.compile(r"annotator_?[0-9]+")


def find_numbered_columns(row: Fields) -> list[str]:
    suffix_by_name = {name: match[1] for name in row if (match := NUMBERED.fullmatch(name))}
    return sorted(suffix_by_name, key=lambda name: suffix_by_name[name].rjust(2))


def get_column_suffix(name: str) -> str:
    return NUMBERED.sub(r"\1", name)


def _rank_by_winner(best: int | None, bad: bool, responses: list[Response]) -> list[Response]:
    return [replace(entry, rank=int(best not in (None, index)), bad=bad) for index, entry in enumerate(responses)]


def _parse_sides(row: Fields, names: list[str], best: int = 0) -> tuple[list[Message], list[Response]]:
    """Where each side is a whole conversation, the earlier turns are those of side `best`."""
    if not any(name.startswith("conversation") or (isinstance(row[name], list) and row[name][1:]) for name in names):
        return parse_context(row), [parse_answer_column(row, name) for name in names]
    sides = [parse_messages(row[name], name) for name in names]
    responses = [parse_answer(side[-1], f"the last turn of {name}") for side, name in zip(sides, names, strict=True)]
    return finalize_repeated_context(sides[best][:-1], row), responses


def _get_numbered_values(row: Fields, names: list[str], *facts: str) -> dict[str, list[Any]]:
    """model_1 or model1 for response_1, and so on."""
    return {
        fact: [row.get(f"{fact}_{get_column_suffix(n)}", row.get(fact + get_column_suffix(n))) for n in names]
        for fact in facts
    }


def parse_battle(row: Fields) -> Record:
    """One vote, with the text of every side."""
    names = find_numbered_columns(row)
    if len(names) < 2:
        raise BadRowError("a vote needs two responses")
    best, bad = parse_winner(row, [get_column_suffix(name) for name in names])
    turns, responses = _parse_sides(row, names, best or 0)
    return Record(
        turns, _rank_by_winner(best, bad, rank_responses(responses, _get_numbered_values(row, names, "model")))
    )


def parse_human_references(row: Fields) -> Record:
    """Stanford Human Preferences: `labels` is 1 if A is preferred, and `history` is the post."""
    winner = "a" if to_keyword(row.get("labels")) in YES else "b"
    sides = {"response_a": row.get("human_ref_a"), "response_b": row.get("human_ref_b")}
    return parse_battle({"prompt": row.get("history"), **sides, "winner": winner})


def parse_votes(row: Fields) -> Record:
    """PandaLM: each annotator names response 1 or 2, or 0 for a tie. The most votes win, and all are kept."""
    rankings: list[dict[str, Any]] = []
    for name in sorted(filter(ANNOTATOR.fullmatch, row)):
        if vote := parse_optional_text(row[name], name).strip().removesuffix(".0"):
            if vote not in ("0", "1", "2"):
                raise BadRowError(f"{name} is {format_value(row[name])}, not 0, 1 or 2")
            rankings.append({"annotator": name, "ranks": [int(vote == "2"), int(vote == "1")]})
    first, second, tie = ([entry["ranks"] for entry in rankings].count(vote) for vote in ([0, 1], [1, 0], [0, 0]))
    beaten = second > max(first, tie), first > max(second, tie)
    texts = [parse_optional_text(row.get(name), name) for name in find_numbered_columns(row)]
    if len(texts) != 2:
        raise BadRowError("a vote needs two responses")
    models = str(row.get("cmp_key")).split("_")
    sides = zip(texts, beaten, models if len(models) == 2 else ("", ""), strict=True)
    # An empty reply was voted on like any other, but there is nothing in it to learn from.
    responses = [Response(reply, int(lost), model=model, bad=not reply.strip()) for reply, lost, model in sides]
    preferred: list[tuple[int, int]] | None = [] if any(response.bad for response in responses) else None
    return Record(parse_context(row), responses, preferred=preferred, meta={"rankings": rankings})


def parse_response_columns(row: Fields) -> Record:
    """response_1, response_2, ..., each perhaps with its model_1 and its rank_1, score_1 or rating_1."""
    if find_column(row, VERDICTS):
        return parse_battle(row)
    names = [
        n
        for n in find_numbered_columns(row)
        if isinstance(row[n], (list, dict)) or parse_optional_text(row[n], n).strip()
    ]
    turns, responses = _parse_sides(row, names)
    return Record(
        turns, rank_responses(responses, _get_numbered_values(row, names, "model", "rank", "score", "rating"))
    )


def parse_response_list(row: Fields) -> Record:
    """A list of texts with lists of facts beside it, or a list of objects, as UltraFeedback has."""
    name = find_column(row, RESPONSES) or "responses"
    items = parse_list(row.get(name), name)
    facts = {fact: parse_list(row[column], column) for column, fact in LISTED_FACTS.items() if row.get(column)}
    if len(facts.get("model", items)) != len(items):  # a list of the models that were asked, not of who answered
        del facts["model"]
    if items and all(isinstance(item, dict) for item in items):
        stated = [fact for fact in ("model", *RANKING_KEYS) if any(fact in item for item in items)]
        facts |= {fact: [item.get(fact) for item in items] for fact in stated}
        key = find_column(items[0], ("text", "content", *conversations.RESPONSE))
        items = [item | {"role": "assistant", "content": item.get(key)} for item in items]
    responses = rank_responses([parse_answer(item, "a response") for item in items], facts)
    if responses and find_column(row, WINNER):
        responses = _rank_by_winner(
            *parse_winner(row, [str(index) for index in range(1, len(responses) + 1)]), responses
        )
    return Record(parse_context(row), responses)


def rank_responses(responses: list[Response], facts: dict[str, list[Any]]) -> list[Response]:
    """With their models and ranks from `facts`. With neither ranks nor scores all tie: an order is no judgment."""
    if len(responses) > base.MAX_RESPONSES:
        raise BadRowError(f"has more than {base.MAX_RESPONSES} responses")
    ranks, models = [0] * len(responses), [""] * len(responses)
    for ranking_key in RANKING_KEYS:
        if ranking_key in facts and any(value not in (None, "") for value in facts[ranking_key]):
            if len(facts[ranking_key]) != len(responses):
                raise BadRowError(f"there are {len(responses)} responses and {len(facts[ranking_key])} {ranking_key}s")
            sign, what = -1 if ranking_key == "rank" else 1, f"a response's {ranking_key}"
            ranks = rank_by_score([sign * score for score in parse_numbers(facts[ranking_key], what)])
            break
    if "model" in facts:
        models = [parse_optional_text(model, "a model's name") for model in facts["model"]]
    return [replace(entry, rank=rank, model=model) for entry, rank, model in zip(responses, ranks, models, strict=True)]
