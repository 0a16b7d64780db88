"""Records as the rows that other tools read."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from inference.errors import Refused
from inference.messages import Message, assign_call_ids
from training.records import Record, Response, is_held_out, to_json
from webapp.datasets.formats import spreadsheet
from webapp.datasets.formats.base import Fields
from webapp.datasets.formats.turns import as_response

FORMATS = {
    "trl": "TRL",
    "openai": "OpenAI fine-tuning",
    "sharegpt": "ShareGPT",
    "alpaca": "Alpaca",
    "csv": "CSV",
    "rankings": "Rankings, with every annotator's answer",
}
# What one exported row holds. All rows of a file hold the same, since trainers accept no mixture.
ROWS = {
    "pairs": "Pairs of a chosen and a rejected response",
    "best": "The best responses, as instructions",
    "unpaired": "Single responses, labelled good or bad",
    "prompts": "Prompts alone",
    "text": "Plain text",
}
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}


class ExportedExample(NamedTuple):
    """What becomes one row. `answers` has two responses for a pair, one for an instruction and none for a prompt."""

    record: Record
    answers: tuple[Response, ...]
    label: bool | None = None


class OmittedRecordError(Exception):
    """A record gives no row. The message is the reason, for the user."""


def build_examples(record: Record, format: str, rows: str) -> list[ExportedExample]:
    if format == "alpaca" and record.context and not _is_alpaca_compatible(record):
        raise OmittedRecordError("Alpaca holds only alternating user and assistant turns, and no tool use")
    responses = record.responses
    if rows == "prompts":
        return [ExportedExample(record, ())]
    if rows == "pairs":
        pairs = [ExportedExample(record, (responses[winner], responses[loser])) for winner, loser in record.pairs()]
        return _require_any(pairs, "no response is preferred to another")
    labelled = [
        (responses[i], good) for i, good in record.labels() if responses[i].text.strip() or responses[i].tool_calls
    ]
    _require_any(labelled, "no response is clearly good or bad")
    if rows == "unpaired" and format != "openai":
        return [ExportedExample(record, (response,), good) for response, good in labelled]
    why = "OpenAI's format cannot mark a response as bad" if rows == "unpaired" else "no response is clearly good"
    best = _require_any([response for response, good in labelled if good], why)
    complete = [ExportedExample(record, (response,)) for response in best if response.complete]
    return _require_any(complete, "the answer is cut off, and a trainer would learn to stop there")


def _require_any(items: list[Any], otherwise: str) -> list[Any]:
    if not items:
        raise OmittedRecordError(otherwise)
    return items


def _add_tools(row: Fields, record: Record, *, as_text: bool = False) -> Fields:
    return row | {"tools": _dump_json(record.tools) if as_text else record.tools} if record.tools else row


def _dump_json(value: Any) -> str:
    return orjson.dumps(value).decode() if value else ""


def _build_weighted_turns(example: ExportedExample) -> list[Any]:
    """Return the whole conversation, with weight 0 on each assistant turn of the context that has no loss."""
    masked = _list_untrained_turns(example)
    turns = [{**turn, "weight": 0} if index in masked else turn for index, turn in enumerate(example.record.context)]
    return [*turns, *(response.message for response in example.answers)]


def _list_untrained_turns(example: ExportedExample) -> list[int]:
    """Return the indices of the context's assistant turns that a trainer must not learn with a single answer."""
    record, trained = example.record, example.record.trained_turns
    turns = enumerate(record.context) if len(example.answers) == 1 else ()
    return [index for index, turn in turns if turn["role"] == "assistant" and index not in trained]


def _split_trained_turns(record: Record) -> Iterator[ExportedExample]:
    """Yield an example for each turn of the context that has loss, for a format that trains only the completion."""
    for index in record.trained_turns:
        if index:
            yield ExportedExample(
                replace(record, context=record.context[:index]), (as_response(record.context[index]),)
            )


def _write_trl(example: ExportedExample) -> Fields:
    keys = ("chosen", "rejected") if len(example.answers) == 2 else ("completion",)
    row: Fields = {"prompt": example.record.context}
    row.update((key, [response.message]) for key, response in zip(keys, example.answers, strict=False))
    return _add_tools(row if example.label is None else row | {"label": example.label}, example.record)


def _write_trl_messages(example: ExportedExample) -> Fields:
    return _add_tools({"messages": [*example.record.context, example.answers[0].message]}, example.record)


def _convert_openai_turns(turns: list[Message]) -> list[Any]:
    """OpenAI needs an id on every call and result, and takes arguments as JSON text."""
    if not any("tool_calls" in turn for turn in turns):
        return turns
    written: list[Any] = []
    for turn, linked in zip(turns, assign_call_ids(turns), strict=True):
        if calls := linked.get("tool_calls"):
            functions = [c["function"] | {"arguments": _dump_json(c["function"]["arguments"]) or "{}"} for c in calls]
            written.append(
                {**turn, "tool_calls": [{**c, "function": f} for c, f in zip(calls, functions, strict=True)]}
            )
        else:
            written.append({**turn, "tool_call_id": linked["tool_call_id"]} if "tool_call_id" in linked else turn)
    return written


def _write_openai(example: ExportedExample) -> Fields:
    record = example.record
    if len(example.answers) < 2:
        return _add_tools({"messages": _convert_openai_turns(_build_weighted_turns(example))}, record)
    chosen, rejected = (_convert_openai_turns([*record.context, response.message]) for response in example.answers)
    request = _add_tools({"messages": chosen[:-1]}, record)
    return {"input": request, "preferred_output": chosen[-1:], "non_preferred_output": rejected[-1:]}


def _convert_sharegpt_turn(turn: Any) -> Fields:
    """LLaMA-Factory reads calls from the `value` of a `function_call` turn. The other keys keep its text and ids."""
    if calls := turn.get("tool_calls"):
        functions = [call["function"] for call in calls]
        spoken = {"from": "function_call", "value": _dump_json(functions if len(functions) > 1 else functions[0])}
        return spoken | {key: turn[key] for key in turn if key != "role"}
    spoken = {"from": SPEAKERS[turn["role"]], "value": turn["content"]}
    return spoken | {key: turn[key] for key in turn if key not in ("role", "content")}


def _write_sharegpt(example: ExportedExample) -> Fields:
    paired = len(example.answers) == 2
    turns = _build_weighted_turns(example._replace(answers=()) if paired else example)
    row: Fields = {"conversations": [_convert_sharegpt_turn(turn) for turn in turns]}
    if paired:
        row["chosen"], row["rejected"] = (_convert_sharegpt_turn(response.message) for response in example.answers)
    return _add_tools(row if example.label is None else row | {"kto_tag": example.label}, example.record, as_text=True)


class ContextParts(NamedTuple):
    system: str
    history: list[Message]
    prompt: str  # the last user turn
    tool_turns: list[Message]  # the calls and results after it


def _split_context(context: list[Message]) -> ContextParts:
    first = int(len(context) > 1 and context[0]["role"] == "system")
    last = max((index for index, turn in enumerate(context) if turn["role"] == "user"), default=len(context) - 1)
    system = context[0]["content"] if first else ""
    return ContextParts(system, context[first:last], context[last]["content"], context[last + 1 :])


def _iter_answer_columns(example: ExportedExample, single: str) -> Iterator[tuple[str, str, Response]]:
    """The column of each response, and the prefix of the columns that hold its reasoning and calls."""
    names = [("chosen", "chosen_"), ("rejected", "rejected_")] if len(example.answers) == 2 else [(single, "")]
    return ((*name, response) for name, response in zip(names, example.answers, strict=False))


def _is_alpaca_compatible(record: Record) -> bool:
    parts = _split_context(record.context)
    alternates = [turn["role"] for turn in parts.history] == ["user", "assistant"] * (len(parts.history) // 2)
    calls = any("tool_calls" in turn for turn in parts.history) or any(
        response.tool_calls for response in record.responses
    )
    return alternates and not (calls or parts.tool_turns or record.tools)


def _write_alpaca(example: ExportedExample) -> Fields:
    system, history, prompt, _ = _split_context(example.record.context)
    row: Fields = {"instruction": prompt, "input": ""}
    for name, prefix, response in _iter_answer_columns(example, "output"):
        row[name] = response.text
        if response.reasoning:
            row[f"{prefix}reasoning"] = response.reasoning
    if example.label is not None:
        row["kto_tag"] = example.label
    if system:
        row["system"] = system
    if history:
        row["history"] = [[q["content"], a["content"]] for q, a in zip(history[::2], history[1::2], strict=True)]
        if any(reasoning_texts := [turn.get("reasoning_content", "") for turn in history[1::2]]):
            row["history_reasoning"] = reasoning_texts
        if example.label is None and (untrained := _list_untrained_turns(example)):
            turns = enumerate(example.record.context)
            row["history_weights"] = [
                int(index not in untrained) for index, turn in turns if turn["role"] == "assistant"
            ]
    return row


def _write_csv(example: ExportedExample, structured: bool) -> Fields:
    record = example.record
    if not record.context:
        return {"text": example.answers[0].text, spreadsheet.MARKER: _get_split_name(record)}
    trained = record.trained_turns if len(example.answers) == 1 else []
    context: list[Any] = [
        {**turn, "weight": 1} if index in trained else turn for index, turn in enumerate(record.context)
    ]
    system, history, prompt, tool_turns = _split_context(context)
    row: Fields = {"prompt": prompt}
    for name, prefix, response in _iter_answer_columns(example, "response"):
        row[name] = response.text
        if structured:
            row |= {f"{prefix}reasoning": response.reasoning, f"{prefix}tool_calls": _dump_json(response.tool_calls)}
    if example.label is not None:
        row["label"] = str(example.label).lower()
    row.update(system=system, history=_dump_json(history))
    if structured:
        row.update(tool_turns=_dump_json(tool_turns), tools=_dump_json(record.tools))
    return row | {spreadsheet.MARKER: _get_split_name(record)}


def _get_split_name(record: Record) -> str:
    return "held-out" if is_held_out(record) else "train"


def _write_rankings(record: Record) -> Fields:
    row, meta = to_json(record), dict(record.meta)
    row["responses"] = [{**response, "rank": response.get("rank", 0)} for response in row["responses"]]
    return row | {"rankings": meta.pop("rankings", []), "meta": meta, "split": _get_split_name(record)}


class Export:
    """The rows of one format. `left_out` counts the records that gave none by the reason, once they have been read.

    `train_on_all_turns` says that every earlier assistant turn may be learned. Unless `structured`, no record has
    reasoning or tool use, and a CSV file gets no columns for them.
    """

    def __init__(
        self,
        records: Iterable[Record],
        format: str,
        rows: str,
        *,
        train_on_all_turns: bool = False,
        structured: bool = True,
    ) -> None:
        if format not in FORMATS:
            raise Refused(f"There is no format named {format}. Choose {', '.join(FORMATS)}.")
        if rows == "text" and format in ("openai", "sharegpt"):
            raise Refused(f"The {FORMATS[format]} format cannot hold plain text. Choose trl, alpaca or csv.")
        self.format, self._records, self._rows = format, records, rows
        self.omitted: Counter[str] = Counter()
        self.masked_history_count = 0  # Alpaca rows whose `history` has an answer without loss, which trainers learn
        self._splits_turns = format == "trl" and rows == "best" and not train_on_all_turns
        writers: dict[str, Callable[[ExportedExample], Fields]] = {
            "trl": _write_trl_messages if rows == "best" and train_on_all_turns else _write_trl,
            "openai": _write_openai,
            "sharegpt": _write_sharegpt,
            "alpaca": _write_alpaca,
        }
        self._write = writers.get(format, lambda example: _write_csv(example, structured))
        if rows == "text" and format != "csv":
            self._write = lambda example: {"text": example.answers[0].text}

    def iter_rows(self) -> Iterator[Fields]:
        if self.format == "rankings":
            return map(_write_rankings, self._records)
        return map(self._write, self.iter_examples())

    def iter_examples(self) -> Iterator[ExportedExample]:
        for record in self._records:
            try:
                examples = build_examples(record, self.format, self._rows)
            except OmittedRecordError as reason:
                self.omitted[str(reason)] += 1
                continue
            if self._splits_turns:
                yield from _split_trained_turns(record)
            if self.format == "alpaca" and self._rows == "best" and _list_untrained_turns(examples[0]):
                self.masked_history_count += 1
            yield from examples

    def iter_lines(self) -> Iterator[bytes]:
        """JSON Lines, or CSV."""
        if self.format == "csv":
            return _iter_csv_lines(self.iter_rows())
        return (orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in self.iter_rows())

    def iter_array_chunks(self) -> Iterator[bytes]:
        """One JSON value."""
        yield b"["
        for position, row in enumerate(self.iter_rows()):
            yield (b",\n" if position else b"\n") + orjson.dumps(row)
        yield b"\n]\n"


def _iter_csv_lines(rows: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    """Every cell is quoted, so a spreadsheet that splits at semicolons starts no cell in the middle of a text."""
    buffer = io.StringIO(newline="")
    writer = csv.writer(buffer, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for position, row in enumerate(rows):
        if not position:
            buffer.write(",".join(row) + "\n")
        writer.writerow(map(spreadsheet.escape, row.values()))
        yield buffer.getvalue().encode()
        buffer.seek(0)
        buffer.truncate()
