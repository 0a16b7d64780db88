"""Rows that hold a prompt, or a prompt and one answer: TRL, OpenAI, ShareGPT, Alpaca and MT-Bench."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeGuard

from inference.messages import Message, normalize_message
from training.records import Record, Response
from webapp.datasets.formats.base import BadRowError, Fields
from webapp.datasets.formats.rendered import parse_rendered
from webapp.datasets.formats.turns import REASONING_KEYS, Turn, as_response, parse_messages, parse_reply, parse_turns
from webapp.datasets.formats.values import (
    find_column,
    parse_boolean,
    parse_list,
    parse_optional_text,
    parse_text,
)

CONVERSATION = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "query", "problem", "prompts", "user", "input")
RESPONSE = ("completion", "response", "output", "answer", "assistant", "reply", "solution")
SYSTEM = ("system", "system_prompt")
REASONING = (*REASONING_KEYS, "thought", "complex_cot", "cot", "chain_of_thought")
LABEL = ("label", "kto_tag")
TRAILING_TURNS = "trailing_turns"  # the key of `meta` for turns after the last answer that has loss
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):(?: |\Z|(?=\n))")


def is_transcript(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def parse_transcript(value: str) -> list[Message]:
    """The turns of an Anthropic HH transcript. The last may be empty."""
    parts = SPEAKER.split(value)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def finalize_context(turns: list[Message], row: Fields) -> list[Message]:
    """`turns` as a context: after the row's system prompt, and ending where an answer is due."""
    last = turns[-1]["role"] if turns else ""
    if last != "user" and not (last == "tool" and any(turn["role"] == "user" for turn in turns)):
        raise BadRowError("no user turn comes right before the answer")
    if turns[0]["role"] != "system" and (name := find_column(row, SYSTEM)):
        system = parse_optional_text(row[name], name)
        if system.strip():
            return [{"role": "system", "content": system}, *turns]
    return turns


def finalize_repeated_context(turns: list[Message], row: Fields) -> list[Message]:
    """`finalize_context`, for turns that came from whole conversations.

    A prompt column beside them only repeats them.
    """
    row.get(find_column(row, PROMPT[:1]))
    return finalize_context(turns, row)


def parse_context(row: Fields) -> list[Message]:
    """Return what `row` asks, from whichever fields hold it."""
    return finalize_context([turn.message for turn in _parse_context_turns(row)], row)


def _parse_context_turns(row: Fields) -> list[Turn]:
    name = find_column(row, CONVERSATION + PROMPT) or ("context" if isinstance(row.get("context"), list) else "prompt")
    if name in CONVERSATION and find_column(row, PROMPT) and not is_unanswered(row):
        name = find_column(row, PROMPT)  # The conversation repeats the prompt with one of its answers.
    value = row.get(name)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference form
        value = value["messages"]
    elif isinstance(value, dict) and "full_text" in value:  # WebGPT's question
        value = value["full_text"]
    if name in CONVERSATION or isinstance(value, list):
        return parse_turns(value, name)
    if is_transcript(value) and value.rstrip().endswith("Assistant:"):
        return [Turn(message) for message in parse_transcript(value)[:-1]]
    prompt = parse_optional_text(value, name)
    extra = find_column(row, ("input", "context")) if name != "input" else ""
    if extra and (addition := parse_optional_text(row[extra], extra)).strip():
        prompt = f"{prompt}\n\n{addition}" if prompt.strip() else addition
    turns = list(_parse_history(row)) if row.get("history") else []
    turns.append(Turn({"role": "user", "content": parse_text(prompt or value, name)}))
    if row.get("tool_turns"):
        turns += parse_turns(row["tool_turns"], "tool_turns")
    return turns


def _parse_history(row: Fields) -> Iterator[Turn]:
    reasoning_texts = iter(parse_list(row.get("history_reasoning"), "history_reasoning"))
    weights = iter(parse_list(row.get("history_weights"), "history_weights"))
    for item in parse_list(row["history"], "history"):
        if isinstance(item, list) and len(item) == 2:
            yield Turn({"role": "user", "content": parse_text(item[0], "a question in history")})
            answer = parse_reply(item[1], next(reasoning_texts, ""), None, "an answer in history")
            yield Turn(answer, False if next(weights, 1) == 0 else None)
        else:
            yield from parse_turns([item], "history")


def parse_answer(value: Any, what: str, reasoning: Any = None, calls: Any = None) -> Response:
    """A response that is given as text with its other parts beside it, as one message or as a list of one."""
    if not isinstance(value, (list, dict)):
        return as_response(parse_reply(value, reasoning, calls, what))
    turns = parse_messages(value, what)
    if [turn["role"] for turn in turns] != ["assistant"]:
        raise BadRowError(f"{what} is not a single assistant turn")
    return as_response(turns[0])


def parse_answer_column(row: Fields, name: str, *, is_only_response: bool = False) -> Response:
    """The response in a column.

    Its reasoning is in NAME_reasoning or, if it is `is_only_response` in the row, in `reasoning`.
    """
    value = row.get(name)
    if isinstance(value, (list, dict)):
        return parse_answer(value, name)
    reasoning = find_column(row, REASONING) if is_only_response else f"{name}_reasoning"
    return parse_answer(
        value, name, row.get(reasoning), row.get("tool_calls" if is_only_response else f"{name}_tool_calls")
    )


def is_unanswered(row: Fields) -> bool:
    name = find_column(row, CONVERSATION)
    try:
        return parse_messages(row.get(name), name)[-1]["role"] in ("user", "tool")
    except BadRowError:
        return False


def parse_prompt(row: Fields) -> Record:
    return Record(parse_context(row))


def parse_mt_bench(row: Fields) -> Record:
    """Only the first turn can be asked without an answer. The later ones are kept beside it."""
    turns = [parse_text(turn, "a turn") for turn in parse_list(row.get("turns"), "turns")]
    if not turns:
        raise BadRowError("turns is empty")
    return Record([{"role": "user", "content": turns[0]}], meta={"follow_ups": turns[1:]} if turns[1:] else {})


def parse_plain_text(row: Fields) -> Record:
    return Record([], [Response(parse_text(row.get("text"), "text"))])


def parse_rendered_text(row: Fields) -> Record:
    """Parse a whole conversation in `text`, to which a chat template has been applied."""
    return parse_conversation(row | {"messages": parse_rendered(parse_text(row.get("text"), "text"), "text")})


def parse_completion(row: Fields) -> Record:
    """As in LLaMA-Factory, the answers in an Alpaca `history` are learned too; those in a TRL prompt are not."""
    name = find_column(row, RESPONSE) or "the response"
    turns = _parse_context_turns(row)
    response = parse_answer_column(row, name, is_only_response=True)
    if isinstance(row.get(name), list | dict) and parse_turns(row[name], name)[0].has_loss is False:
        raise BadRowError(f"{name} is masked from the loss")
    has_history = "instruction" in row and bool(row.get("history"))
    return _build_example(turns, response, row, has_loss_by_default=has_history)


def parse_conversation(row: Fields) -> Record:
    """The last assistant turn with loss is the response. Any turns after it teach nothing, and are kept in `meta`."""
    name = find_column(row, CONVERSATION) or "messages"
    turns = parse_turns(row.get(name), name)
    answers = [index for index, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    if not answers:
        raise BadRowError("there is no assistant turn")
    last = max((index for index in answers if turns[index].has_loss is not False), default=None)
    if last is None:
        raise BadRowError("every assistant turn is masked from the loss")
    record = _build_example(turns[:last], as_response(turns[last].message), row, has_loss_by_default=True)
    trailing = [normalize_message(turn.message) for turn in turns[last + 1 :]]
    return replace(record, meta={TRAILING_TURNS: trailing}) if trailing else record


def _build_example(turns: list[Turn], response: Response, row: Fields, *, has_loss_by_default: bool) -> Record:
    """Return the record that learns `response`, and each assistant turn of `turns` as its loss mask says."""
    context = finalize_context([turn.message for turn in turns], row)
    has_loss = {
        index: has_loss_by_default if turn.has_loss is None else turn.has_loss
        for index, turn in enumerate(turns, len(context) - len(turns))  # A system prompt may have gone in front.
        if turn.message["role"] == "assistant"
    }
    if not any(has_loss.values()):
        return Record(context, [response])
    return Record(context, [response], True, masked_turns=[index for index in has_loss if not has_loss[index]])


def parse_instruction(row: Fields) -> Record:
    """Row by row, so that a file joined from several instruction formats reads whole."""
    if not find_column(row, CONVERSATION) or (find_column(row, RESPONSE) and is_unanswered(row)):
        return parse_completion(row)
    return parse_conversation(row)


def parse_unpaired(row: Fields) -> Record:
    """The label speaks of the last answer alone."""
    name = find_column(row, LABEL) or "label"
    good = parse_boolean(row.get(name), name)
    record = parse_instruction(row)
    return Record(record.context, [replace(record.responses[0], bad=not good)], meta=record.meta)
