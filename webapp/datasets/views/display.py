"""A record as `datasets/_record.html` draws it."""

import re
from collections.abc import Sequence
from typing import Any

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from inference.messages import Message, make_assistant_message
from training.records import Record, is_held_out
from webapp.datasets import texts

CLIP = 1200  # characters of one text in a list


def build_record_context(record: Record, words: Sequence[str] = (), *, clip: bool = True) -> dict[str, Any]:
    pattern = re.compile(f"({'|'.join(map(re.escape, words))})", re.IGNORECASE) if words else None
    ranks = sorted({response.rank for response in record.responses})
    lengths = [len(turn["content"]) for turn in record.context] + [len(response.text) for response in record.responses]
    criteria = {name: values for name, values in texts.get_criteria(record).items() if isinstance(values, list)}
    trained_turns = record.trained_turns
    return {
        "tools": record.tools,
        "turns": [
            _build_turn_context(turn, pattern, clip) | {"has_loss": index in trained_turns}
            for index, turn in enumerate(record.context)
        ],
        "responses": [
            {
                **_build_turn_context(response.message, pattern, clip),
                "response": response,
                "place": ranks.index(response.rank) + 1,
                "criteria": [(name, values[index]) for name, values in criteria.items() if index < len(values)],
            }
            for index, response in sorted(enumerate(record.responses), key=lambda item: item[1].rank)
        ],
        "columns": [(name, str(value)[: 200 if clip else None]) for name, value in texts.get_columns(record).items()],
        "ranked": len(ranks) > 1,
        "held_out": is_held_out(record),
        "opinions": len(record.meta.get("rankings", ())),
        "clipped": clip and any(length > CLIP for length in lengths),
    }


def _build_turn_context(turn: Message, pattern: re.Pattern[str] | None, clip: bool) -> dict[str, Any]:
    """The text stays plain, so that matches can be marked. What is `before` and `after` it are messages to render."""
    if turn["role"] == "tool":
        return {"role": "tool", "after": {**turn, "content": _clip_text(turn["content"], pattern, clip)}}
    reasoning, calls = _clip_text(turn.get("reasoning_content", ""), pattern, clip), turn.get("tool_calls")
    return {
        "role": turn["role"],
        "before": reasoning and make_assistant_message("", reasoning),
        "text": _mark_matches(_clip_text(turn["content"], pattern, clip), pattern),
        "after": calls and make_assistant_message("", tool_calls=calls),
    }


def _clip_text(text: str, pattern: re.Pattern[str] | None, clip: bool) -> str:
    """A long text is cut to the part around its first match."""
    if clip and len(text) > CLIP:
        match = pattern.search(text) if pattern else None
        start = match.start() - 200 if match and match.end() > CLIP else 0
        text = "…" * bool(start) + text[start : start + CLIP] + "…" * (start + CLIP < len(text))
    return text


def _mark_matches(text: str, pattern: re.Pattern[str] | None) -> SafeString:
    segments = pattern.split(text) if pattern else [text]
    return mark_safe("".join(format_html("<mark>{}</mark>", p) if i % 2 else escape(p) for i, p in enumerate(segments)))
