"""Recognizing a format from the fields of its rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from webapp.datasets.formats import conversations, preferences, scores, side_by_side
from webapp.datasets.formats.base import Fields
from webapp.datasets.formats.conversations import CONVERSATION, LABEL, PROMPT, REASONING, RESPONSE, SYSTEM
from webapp.datasets.formats.preferences import CHOSEN, REJECTED
from webapp.datasets.formats.rendered import is_rendered
from webapp.datasets.formats.side_by_side import RESPONSES
from webapp.datasets.formats.values import NO, YES, find_column, is_blank, to_keyword
from webapp.datasets.formats.verdicts import VERDICTS

PROMPT_COLUMNS = CONVERSATION + PROMPT
# The fields that a mapping may fill, and the columns that each then takes the place of.
FIELDS: dict[str, tuple[str, ...]] = {
    "prompt": (*CONVERSATION, *PROMPT[:-1], "turns"),
    "input": ("context",),
    "system": SYSTEM,
    "response": scores.OUTPUT + RESPONSES,
    "reasoning": REASONING,
    "chosen": CHOSEN,
    "rejected": REJECTED,
    "response_a": RESPONSES,
    "response_b": RESPONSES,
    "winner": VERDICTS,
    "label": LABEL,
    "messages": PROMPT_COLUMNS,
    "tools": ("functions",),
    "text": PROMPT_COLUMNS + RESPONSE + LABEL + CHOSEN + ("summary",),
    "source": PROMPT_COLUMNS + scores.SOURCE,
    "score": scores.SCORE,
}
COLUMNS = frozenset(FIELDS).union(
    *FIELDS.values(), ("history", "severity", "category", "response_0", "response_1", "response1")
)


@dataclass(frozen=True)
class RowShape:
    name: str
    needs: tuple[tuple[str, ...], ...]  # one column from each group
    parse: Callable[..., Any]
    also: Callable[[Fields], Any] = lambda row: True
    labels: str = "unknown"  # who labelled the public data set that has this shape
    grouped: bool = False  # `parse` gives a `ScoredRow`, and rows are ranked against each other

    def matches(self, row: Fields) -> bool:
        return all(find_column(row, names) for names in self.needs) and bool(self.also(row))


def _has_verdict(row: Fields) -> bool:
    answered = find_column(row, CONVERSATION) or find_column(row, RESPONSE)
    return bool(answered) and to_keyword(row[find_column(row, LABEL)]) in YES + NO


def _has_columns(row: Fields) -> bool:
    return len(side_by_side.find_numbered_columns(row)) > 1


def _has_list(row: Fields) -> bool:
    value = row[find_column(row, RESPONSES)]
    return isinstance(value, list) or str(value).startswith("[")


def _has_rejected_answer(row: Fields) -> bool:
    """A column `rejected` may also be a flag."""
    rejected = row[find_column(row, REJECTED)]
    has_answer = find_column(row, RESPONSE) or (find_column(row, CONVERSATION) and not conversations.is_unanswered(row))
    return bool(has_answer) and not is_blank(rejected) and to_keyword(rejected) not in ("true", "false", "0", "1")


# The first that fits wins, so the more particular come first.
SHAPES = (
    RowShape("Whetstone rankings", (("context",), ("responses",), ("rankings",)), preferences.parse_rankings),
    RowShape("Open-Assistant trees", (("message_tree_id",), ("prompt",)), preferences.parse_tree, labels="people"),
    RowShape("WMT MQM", (("source",), ("target",), ("severity",)), scores.parse_mqm, labels="people", grouped=True),
    RowShape(
        "Annotators' votes",
        (PROMPT_COLUMNS, ("annotator1", "annotator_1")),
        side_by_side.parse_votes,
        _has_columns,
        "people",
    ),
    RowShape("Arena votes", (VERDICTS,), side_by_side.parse_battle, _has_columns),
    RowShape(
        "Stanford Human Preferences",
        (("history",), ("human_ref_a",), ("human_ref_b",), ("labels",)),
        side_by_side.parse_human_references,
        labels="people",
    ),
    RowShape("OpenAI preferences", (("preferred_output",), REJECTED), preferences.parse_pair),
    RowShape(
        "UltraFeedback pairs",
        (CHOSEN, REJECTED, ("score_chosen",), ("prompt_id",)),
        preferences.parse_pair,
        labels="model",
    ),
    RowShape(
        "Anthropic HH",
        (("chosen",), REJECTED),
        preferences.parse_pair,
        lambda row: conversations.is_transcript(row["chosen"]),
    ),
    RowShape("ShareGPT preferences", (("conversations",), CHOSEN, REJECTED), preferences.parse_pair),
    RowShape("Alpaca preferences", (("instruction",), CHOSEN, REJECTED), preferences.parse_pair),
    RowShape("TRL preferences", (PROMPT_COLUMNS, CHOSEN, REJECTED), preferences.parse_pair),
    RowShape("TRL preferences, implicit prompt", (CHOSEN, REJECTED), preferences.parse_pair),
    RowShape(
        "Answers with a rejected one",
        (PROMPT_COLUMNS, REJECTED),
        preferences.parse_answer_and_rejected,
        _has_rejected_answer,
    ),
    RowShape(
        "UltraFeedback",
        (("instruction",), ("completions",), ("correct_answers",)),
        side_by_side.parse_response_list,
        labels="model",
    ),
    RowShape("Prompts with responses", (PROMPT_COLUMNS, RESPONSES), side_by_side.parse_response_list, _has_list),
    RowShape("Prompts with response columns", (PROMPT_COLUMNS,), side_by_side.parse_response_columns, _has_columns),
    RowShape("Unpaired preferences", (PROMPT_COLUMNS, LABEL), conversations.parse_unpaired, _has_verdict),
    RowShape(
        "Scored outputs",
        (scores.SOURCE, scores.OUTPUT, scores.SCORE),
        scores.parse_scored,
        lambda row: not find_column(row, PROMPT_COLUMNS),
        grouped=True,
    ),
    RowShape(
        "Alpaca preferences, as a list",
        (("instruction",), ("output",)),
        preferences.parse_listed_pair,
        lambda row: isinstance(row["output"], list) and [type(item) for item in row["output"]] == [str, str],
    ),
    RowShape("Alpaca", (("instruction",), RESPONSE), conversations.parse_instruction),
    RowShape("Prompts and completions", (PROMPT_COLUMNS, RESPONSE), conversations.parse_instruction),
    RowShape(
        "ShareGPT",
        (("conversations",),),
        conversations.parse_instruction,
        lambda row: not conversations.is_unanswered(row),
    ),
    RowShape(
        "Messages", (CONVERSATION,), conversations.parse_instruction, lambda row: not conversations.is_unanswered(row)
    ),
    RowShape("MT-Bench questions", (("turns",),), conversations.parse_mt_bench),
    # A table of votes may number its prompts, and a lone `chosen` is an answer whose partner was not recognized.
    RowShape(
        "Prompts",
        (PROMPT_COLUMNS,),
        conversations.parse_prompt,
        lambda row: not (find_column(row, ("winner", *CHOSEN[:1], *REJECTED)) or is_rendered(row.get("text"))),
    ),
    RowShape(
        "Text with a chat template applied",
        (("text",),),
        conversations.parse_rendered_text,
        lambda row: is_rendered(row["text"]),
    ),
    RowShape(
        "Plain text",
        (("text",),),
        conversations.parse_plain_text,
        lambda row: not find_column(row, (*LABEL, "summary")),
    ),
)
SCORED_ANSWERS = RowShape("Scored responses", (PROMPT, scores.OUTPUT, ("score",)), scores.parse_scored, grouped=True)


def detect_shape(sample: Sequence[Fields], *, scored: bool = False) -> RowShape | None:
    """The shape of most rows. A row that lacks a field is then skipped, and never read as another kind.

    Instruction data often carries a quality score, so a score ranks responses only where prompts repeat, or where
    `scored` says so.
    """
    if all(map(SCORED_ANSWERS.matches, sample)):
        prompts = {str([row.get(name) for name in (*PROMPT, "context")]) for row in sample}
        if scored or len(prompts) <= len(sample) * 2 / 3:
            return SCORED_ANSWERS
    fitting = Counter(next((shape for shape in SHAPES if shape.matches(row)), None) for row in sample)
    shapes = [shape for shape in SHAPES if fitting[shape]]
    return max(shapes, key=lambda shape: fitting[shape], default=None)
