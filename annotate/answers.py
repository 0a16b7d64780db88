"""What one person says about one task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from annotate import criteria as project_criteria
from annotate.content import Content, get_answer_text
from annotate.criteria import Criterion, Ratings
from inference.errors import Refused
from inference.messages import ToolCall, format_answer
from training.records import Response

MAX_REWRITE = 50_000
MAX_COMMENT = 2_000

Pair = tuple[int, int]
FIRST, TIE, SECOND = 1, 0, -1  # the three verdicts on a pair


@dataclass(frozen=True, slots=True)
class SubmittedRanking:
    # One per response: 0 is best, and equal ranks tie. A lone response that is ranked is approved.
    # Empty when the person only marked all responses bad, or only wrote their own.
    ranks: tuple[int, ...] = ()
    all_bad: bool = False
    flagged: tuple[int, ...] = ()
    rewrite: str = ""
    comment: str = ""
    rewrite_calls: list[ToolCall] = field(default_factory=list)  # the tool calls of the rewrite
    criteria: Ratings = field(default_factory=dict)
    labelled_by: str = ""  # of a gold task's known answer: the provenance of the record that it came from

    @classmethod
    def load(cls, data: dict[str, Any]) -> "SubmittedRanking":
        return cls(**{**data, "ranks": tuple(data["ranks"]), "flagged": tuple(data["flagged"])})

    def dump(self) -> dict[str, Any]:
        return {
            "ranks": list(self.ranks),
            "all_bad": self.all_bad,
            "flagged": list(self.flagged),
            "rewrite": self.rewrite,
            "comment": self.comment,
            **{name: value for name in ("rewrite_calls", "criteria", "labelled_by") if (value := getattr(self, name))},
        }

    @property
    def written(self) -> Response | None:
        """The person's own response, if they wrote one."""
        return Response(self.rewrite, tool_calls=self.rewrite_calls) if self.rewrite or self.rewrite_calls else None

    def is_rejection(self, size: int) -> bool:
        """Whether none of the `size` responses is fit to learn from. Replacing a lone response says so too."""
        return self.all_bad or (size == 1 and not self.ranks)

    def iter_pair_verdicts(self, size: int) -> Iterator[tuple[Pair, int]]:
        """Each pair (i, j) with i < j, and which of the two is ahead. A lone response has one vote: yes or no."""
        if size == 1:
            yield (0, 0), SECOND if self.is_rejection(size) else FIRST
        for (i, a), (j, b) in combinations(enumerate(self.ranks), 2):
            yield (i, j), (a < b) - (a > b)

    def to_task_order(self, order: Sequence[int]) -> "SubmittedRanking":
        """From places on the screen to the task's own indexes. `order[p]` is the response shown at place p."""
        positions = sorted(range(len(order)), key=order.__getitem__)
        return replace(
            self,
            ranks=tuple(self.ranks[position] for position in positions) if self.ranks else (),
            flagged=tuple(sorted(order[position] for position in self.flagged)),
            criteria={name: [ratings[position] for position in positions] for name, ratings in self.criteria.items()},
        )

    def to_display_order(self, order: Sequence[int]) -> "SubmittedRanking":
        return self.to_task_order([order.index(index) for index in range(len(order))])


def to_dense_ranks(ranks: Sequence[int]) -> tuple[int, ...]:
    """The same order, numbered 0, 1, 2 without gaps."""
    levels = sorted(set(ranks))
    return tuple(levels.index(rank) for rank in ranks)


def clean_text(value: object, field_name: str, limit: int) -> str:
    if not isinstance(value, str):
        raise Refused(f"The {field_name} must be text.")
    if len(value) > limit:
        raise Refused(f"The {field_name} has {len(value):,} characters, and the limit is {limit:,}.")
    if "\0" in value:
        raise Refused(f"The {field_name} holds a NUL character.")
    return value.replace("\r\n", "\n").strip()


def _validate_indices(value: object, field_name: str, below: int) -> list[int]:
    if not isinstance(value, list) or not all(type(item) is int and 0 <= item < below for item in value):
        raise Refused(f"The {field_name} must be a list of whole numbers from 0 to {below - 1}.")
    return value


def _parse_tool_calls(value: object, content: Content) -> list[ToolCall]:
    """From JSON text or a list. Where the task defines tools, each call must be of one, with what it requires."""
    # Every command loads this module, and few need the file readers.
    from webapp.datasets.formats.base import BadRowError, find_storage_error
    from webapp.datasets.formats.tools import parse_tool_calls

    if len(str(value)) > MAX_REWRITE:
        raise Refused(f"The tool calls have more than {MAX_REWRITE:,} characters.")
    try:
        calls = parse_tool_calls(value, "The list of tool calls") if value and str(value).strip() else []
    except BadRowError as problem:
        raise Refused(f'{problem}. Write them as [{{"name": "…", "arguments": {{…}}}}].') from None
    if reason := find_storage_error(calls):
        raise Refused(f"A tool call {reason}.")
    tools = {tool["function"]["name"]: tool["function"] for tool in content.get("tools", [])}
    for function in (call["function"] for call in calls if tools):
        if (name := function["name"]) not in tools:
            raise Refused(f"There is no tool named {name}. This task has {', '.join(tools)}.")
        schema = tools[name].get("parameters")
        required = schema.get("required") if isinstance(schema, dict) else None
        for argument in required if isinstance(required, list) else ():
            if str(argument) not in function["arguments"]:
                raise Refused(f"The call of {name} needs the argument {argument}.")
    return calls


def parse_answer(data: object, content: Content, criteria: Sequence[Criterion] = ()) -> SubmittedRanking:
    """Check an answer that was sent about a task with this content."""
    texts = [get_answer_text(response) for response in content["responses"]]
    if not isinstance(data, dict):
        raise Refused("The answer must be a JSON object.")
    answer = SubmittedRanking(
        ranks=to_dense_ranks(_validate_indices(data.get("ranks", []), "ranks", len(texts))),
        all_bad=data.get("all_bad") is True,
        flagged=tuple(sorted(set(_validate_indices(data.get("flagged", []), "flags", len(texts))))),
        rewrite=clean_text(data.get("rewrite", ""), "rewrite", MAX_REWRITE),
        comment=clean_text(data.get("comment", ""), "comment", MAX_COMMENT),
        rewrite_calls=_parse_tool_calls(data.get("rewrite_calls"), content),
        criteria=project_criteria.validate_ratings(data.get("criteria", {}), criteria, len(texts)),
    )
    if answer.ranks and len(answer.ranks) != len(texts):
        raise Refused(f"Give each of the {len(texts)} responses a place.")
    if not (answer.ranks or answer.all_bad or answer.written):
        raise Refused("Rank the responses, mark them all bad, or write a better one.")
    if answer.written and format_answer(answer.written.message).split() in [text.split() for text in texts]:
        raise Refused("The rewrite is the same as one of the responses. Change it or remove it.")
    return answer
