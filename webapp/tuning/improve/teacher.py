"""What Improve asks of a teacher: replies under the rules, and revisions."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evaluation.rubrics.schema import Criterion
from inference.errors import ContextFull, Refused
from inference.messages import Message, append_system_text, format_answer, make_assistant_message
from inference.protocol import Completion, Generate, ModelSpec, Sampling
from inference.wire.errors import Filtered
from training.records import Record, compute_split_point
from webapp.tuning.improve.editing import drop_unfinished_sentence, split_sentences
from webapp.tuning.improve.tools import find_required_tool, list_allowed_tools

if TYPE_CHECKING:
    from inference.client import Client

MAX_REPLY_TOKENS = 256
# Without the first sentence, a small teacher often replies that an AI cannot help.
RULES_HEADING = (
    "You work for the organization that the user is writing to. Address the user's topic directly, with the answer or "
    "the next step. Every reply of yours follows these rules:"
)
_PATTERN_TERM = re.compile("regular expression|regex", re.IGNORECASE)
_VALUE = re.compile(r"\d{4,}|\[[a-z_ ]+\](?!\()", re.IGNORECASE)


@dataclass
class Teacher:
    client: "Client"
    spec: ModelSpec
    owner: str = ""
    seed: int = 0
    token_count: int = 0  # read and written so far

    def write_replies(
        self, tasks: Sequence[tuple[Record, list[Criterion], Sequence[Record]]], attempt: int = 0
    ) -> list[Message | None]:
        """Return a reply for each (prompt, the criteria that apply to it, few-shot examples). `attempt` is 0 or 1."""
        replies = self._complete_replies([self._build_request(*task, attempt) for task in tasks])
        return [
            reply and _drop_unfit_sentences(reply, record, criteria)
            for reply, (record, criteria, _) in zip(replies, tasks, strict=True)
        ]

    def revise_replies(
        self, tasks: Sequence[tuple[Record, list[Criterion], Sequence[Record], list[Criterion]]]
    ) -> list[Message | None]:
        """Like `write_replies`, after a reply that failed the last item's criteria: those get a reminder."""
        requests = []
        for record, criteria, examples, failed in tasks:
            request = self._build_request(record, criteria, examples, attempt=1)
            assert not isinstance(request.prompt, str)
            *history, last = request.prompt
            reminder = f"{last['content']}\n\n(Rules for your reply: {' '.join(map(Criterion.describe_check, failed))})"
            requests.append(request.model_copy(update={"prompt": [*history, last | {"content": reminder}]}))
        return self._complete_replies(requests)

    def _build_request(
        self, record: Record, criteria: list[Criterion], examples: Sequence[Record], attempt: int = 0
    ) -> Generate:
        context = append_system_text(record.context, describe_rules(criteria))
        start = next((index for index, turn in enumerate(context) if turn["role"] != "system"), len(context))
        shots = [turn for example in examples for turn in (example.context[-1], example.responses[0].message)]
        seed = int(compute_split_point(record) * 2**30) + 2 * self.seed + attempt
        return self.create_request(
            [*context[:start], *shots, *context[start:]],
            Sampling(temperature=0.7, max_tokens=get_max_reply_tokens(criteria), seed=seed),
            # A small teacher that is shown a tool talks about it.
            tools=record.tools if find_required_tool(record, criteria) else list_allowed_tools(record, criteria),
            **_choose_constraint(record, criteria),
        )

    def create_request(self, messages: list[Message], sampling: Sampling, **options: Any) -> Generate:
        thinking = None if self.spec.kind == "endpoint" else False
        options |= {"thinking": thinking, "priority": "background", "owner": self.owner}
        return Generate(model=self.spec, prompt=messages, sampling=sampling, **options)

    def _complete_replies(self, requests: list[Generate]) -> list[Message | None]:
        replies: list[Message | None] = []
        for completions in self.complete(requests):
            reply = _read_reply(completions[0]) if completions else None
            replies.append(reply if reply and format_answer(reply).strip() else None)
        return replies

    def complete(self, requests: list[Generate]) -> list[list[Completion]]:
        """Return the completions of each request. One that is too long, or filtered, has none."""
        results = []
        with closing(self.client.complete_many(requests, return_refusals=True)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Refused) and not isinstance(outcome, ContextFull | Filtered):
                    raise outcome
                results.append([] if isinstance(outcome, Refused) else outcome)
        for completions in filter(None, results):
            self.token_count += completions[0].finish.prompt_tokens
            self.token_count += sum(completion.finish.completion_tokens for completion in completions)
        return results


def describe_rules(criteria: Sequence[Criterion]) -> str:
    """Return a system prompt with `criteria` as unconditional rules."""
    lines = [f"- {criterion.describe()}" for criterion in criteria if criterion.can_fail_case]
    return "\n".join([RULES_HEADING, *lines]) if lines else ""


def get_max_reply_tokens(criteria: Sequence[Criterion]) -> int:
    word_limits = [2 * criterion.max_words for criterion in criteria if criterion.max_words]
    return max(32, min(word_limits, default=MAX_REPLY_TOKENS))


def _choose_constraint(record: Record, criteria: Sequence[Criterion]) -> dict[str, Any]:
    """Return the request's options that force a tool call or a JSON schema, where a criterion asks for one."""
    if name := find_required_tool(record, criteria):
        return {"tool_choice": {"type": "function", "function": {"name": name}}}
    schemas = [criterion.json_schema for criterion in criteria if isinstance(criterion.json_schema, dict)]
    if schemas:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schemas[0]}}}
    return {}


def _read_reply(completion: Completion) -> Message:
    """The teacher's reasoning is left out, since it refers to rules that the student does not see."""
    text = completion.text.strip() if completion.finish.complete else drop_unfinished_sentence(completion.text)
    return make_assistant_message(text, tool_calls=completion.finish.tool_calls)


def _drop_unfit_sentences(reply: Message, record: Record, criteria: Sequence[Criterion]) -> Message | None:
    """Remove the sentences that discuss a pattern rule, or meet a `contains` rule with a made-up value.

    Told to include "order number", a small teacher writes "Order number: 12345." An edit then does better.
    """
    phrases = [criterion.contains.lower() for criterion in criteria if criterion.contains]
    if reply.get("tool_calls") or any(criterion.json_schema for criterion in criteria):
        return reply
    known_text = " ".join([*(turn["content"] for turn in record.context), *map(Criterion.describe, criteria)])

    has_pattern = any(criterion.regex for criterion in criteria) and not _PATTERN_TERM.search(record.prompt)

    def is_unfit(sentence: str) -> bool:
        if has_pattern and _PATTERN_TERM.search(sentence):
            return True
        has_phrase = any(phrase in sentence.lower() for phrase in phrases)
        return has_phrase and any(value not in known_text for value in _VALUE.findall(sentence))

    text = "".join(sentence for sentence in split_sentences(reply["content"]) if not is_unfit(sentence)).strip()
    return make_assistant_message(text) if text else None
