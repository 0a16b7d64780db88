"""Conversations that a row spells otherwise than as messages: as parallel lists of texts, or as rendered text."""

from typing import Any

from webapp.datasets.formats.base import Fields
from webapp.datasets.formats.conversations import PROMPT, RESPONSE
from webapp.datasets.formats.preferences import CHOSEN, REJECTED
from webapp.datasets.formats.rendered import is_rendered, parse_rendered, parse_rendered_answer
from webapp.datasets.formats.side_by_side import find_numbered_columns
from webapp.datasets.formats.values import decode_cell, find_column


def convert_turn_lists(row: Fields) -> Fields:
    """If the prompt lists the user's turns and each response the answers to them, return `row` with messages."""
    prompt = find_column(row, PROMPT)
    questions = _parse_texts(row.get(prompt))
    if not questions:
        return row
    several = _find_compared_columns(row)
    names = several or [find_column(row, RESPONSE)]
    answers = {name: _parse_texts(row.get(name)) for name in names}
    if any(len(texts) != len(questions) for texts in answers.values()):
        return row
    conversations = {name: _merge_turns(questions, texts) for name, texts in answers.items()}
    if several:
        return row | conversations
    *context, last = conversations[names[0]]
    return row | {prompt: context, names[0]: [last]}


def convert_rendered(row: Fields) -> Fields:
    """Return `row` with messages in place of a prompt or answers that have a chat template applied."""
    prompt_name, names = find_column(row, PROMPT), _find_compared_columns(row)
    if not is_rendered(prompt := row.get(prompt_name)):
        conversations = {name: parse_rendered(row[name], name) for name in names if is_rendered(row[name])}
        return row | conversations if conversations else row
    converted: Fields = {prompt_name: parse_rendered(prompt, prompt_name)}
    for name in *names, find_column(row, RESPONSE):
        if isinstance(row.get(name), str):
            converted[name] = parse_rendered_answer(prompt, row[name], name)
    return row | converted


def _find_compared_columns(row: Fields) -> list[str]:
    return find_numbered_columns(row) or list(filter(None, [find_column(row, CHOSEN), find_column(row, REJECTED)]))


def _parse_texts(cell: Any) -> list[Any]:
    value = decode_cell(cell)
    return value if isinstance(value, list) and all(item is None or isinstance(item, str) for item in value) else []


def _merge_turns(questions: list[Any], answers: list[Any]) -> list[Fields]:
    turns = []
    for question, answer in zip(questions, answers, strict=True):
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return turns
