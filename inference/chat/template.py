"""A model's Jinja chat template as text, with what it can express found out by rendering small conversations."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateError

from inference.chat.calls import HERMES, CallSyntax, detect_call_syntax
from inference.chat.preambles import add_content_parts_preamble, add_tools_preamble
from inference.chat.reasoning import ReasoningSyntax, detect_reasoning_syntax
from inference.errors import Refused, Unsupported
from inference.messages import Message, Tool, ToolCall, assign_call_ids, extract_reasoning, make_assistant_message

_QUESTION, _ANSWER, _REASONING = "ProbeQuestion", "ProbeAnswer", "ProbeReasoning"
_CUT = "\udfffCut"  # No text holds a lone surrogate.
_USER = Message(role="user", content=_QUESTION)
_CALL = ToolCall(type="function", function={"name": "probe_tool", "arguments": {"city": "Oslo", "days": 3}})
_PARAMETERS = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "ProbeDescription",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["city"]},
    },
}
_RENDERING_ERRORS = (TemplateError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class TemplateOptions:
    """What a template is given besides the messages."""

    tools: Sequence[Tool] = ()
    thinking: bool | None = None  # None: as the template has it
    variables: dict[str, Any] = field(default_factory=dict)


DEFAULT_OPTIONS = TemplateOptions()


class ChatTemplate:
    """`escape` is applied to everything that the template is given, so that none of it can spell a control token."""

    def __init__(self, tokenizer: Any, escape: Callable[[Any], Any]) -> None:
        self._tokenizer, self._escape = tokenizer, escape
        self.source = get_template_source(tokenizer)
        self._json_arguments = self._only_reasoning_beside_calls = self._complete_tools = False
        self.parallel_calls = True
        self.reasoning_syntax: ReasoningSyntax = detect_reasoning_syntax(self.source)
        self.has_switch = False  # for thinking
        self.calls: CallSyntax | None = None  # None: the template writes calls in a syntax that we cannot read
        if _QUESTION not in self._probe([_USER], True):
            self.source = add_content_parts_preamble(self.source)
        self._probe_tools()
        self._probe_reasoning()

    def render(self, messages: list[Message], options: TemplateOptions, generation_prompt: bool = False) -> str:
        try:
            return self._render(messages, options, generation_prompt)
        except _RENDERING_ERRORS as error:
            if len(messages) > 1 and messages[0]["role"] == "system":  # Not every template has a system role.
                first = messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
                return self.render([first, *messages[2:]], options, generation_prompt)
            cause = str(error).encode(errors="ignore").decode()[:300]
            raise Refused(f"The model's chat template does not accept this conversation: {cause}") from None

    def render_prompt(self, messages: list[Message], options: TemplateOptions) -> str:
        """The text that a reply follows. Where the template cannot switch thinking off, an empty thought does."""
        text = self.render(messages, options, generation_prompt=True)
        if options.thinking is False and self.reasons:
            prefill = self.reasoning_syntax.prefill(text)
            if prefill == "open":
                return text + self.reasoning_syntax.close
            if prefill == "none" and not self.has_switch:
                return text + self.reasoning_syntax.write("")
        return text

    def render_reply(
        self, context: list[Message], prompt: str, reply: Message, options: TemplateOptions, complete: bool
    ) -> str:
        """The text after `prompt` that the template writes for `reply`, with all that it writes after that.

        Unless `complete`, it ends where the reply's text does: in the answer or, if there is none yet, in the
        reasoning.
        """
        reasoning, calls = reply.get("reasoning_content", ""), reply.get("tool_calls", [])
        if len(calls) > 1 and not self.parallel_calls:
            raise Unsupported("The model's chat template can write only one tool call in a turn.")
        ends_in_reasoning = not complete and reasoning and not reply["content"] and not calls
        if ends_in_reasoning:
            reply = make_assistant_message(_ANSWER, reasoning := reasoning + _CUT)
        elif not complete and not calls:
            reply = reply | {"content": reply["content"] + _CUT}
        prefill, rendered = self.reasoning_syntax.prefill(prompt), self.render([*context, reply], options)
        text = rendered[len(prompt) :]
        has_reasoning = self.reasoning_syntax.close.strip() in text and self._escape(reasoning).strip() in text
        if not rendered.startswith(prompt) or ((reasoning or prefill == "open") and not has_reasoning):
            # The template leaves out the thought, or writes a finished turn otherwise than it opens one.
            reasoning_block = self._escape(reasoning) + self.reasoning_syntax.close + self.reasoning_syntax.resume
            before = {
                "open": reasoning_block,
                "closed": "",
                "none": self.reasoning_syntax.open + reasoning_block if reasoning else "",
            }[prefill]
            answer = self._render_answer(make_assistant_message(reply["content"], "", calls), options)
            text = "" if ends_in_reasoning and not before else before + answer
        return text.partition(_CUT)[0]

    def probe_turn_endings(self) -> tuple[str, str, str]:
        """What follows an answer that is last, an answer that the user replies to, and a call that gets its result."""
        answer, result = make_assistant_message(_ANSWER), Message(role="tool", content=_QUESTION)
        last = self._probe([_USER, answer]).partition(_ANSWER)[2].removesuffix(self._header or _CUT)
        replied_to = self._probe([_USER, answer, _USER]).partition(_ANSWER)[2].partition(_QUESTION)[0]
        called = self._probe([_USER, make_assistant_message("", "", [_CALL]), result], tools=[_TOOL])
        return last, replied_to, called.rpartition(_QUESTION)[0].rpartition("Oslo")[2]

    def _render_answer(self, reply: Message, options: TemplateOptions) -> str:
        """How a reply with no reasoning is written, after any thought."""
        turn = self.render([_USER, reply], replace(options, thinking=None, variables={})).partition(_QUESTION)[2]
        return self.reasoning_syntax.strip_empty_block(turn.removeprefix(self._header))

    def _probe(self, messages: list[Message], generation_prompt: bool = False, **options: Any) -> str:
        """Empty where the template fails."""
        try:
            return self._render(messages, TemplateOptions(**options), generation_prompt)
        except _RENDERING_ERRORS:
            return ""

    def _probe_tools(self) -> None:
        def render_turn(*calls: ToolCall, content: str = "", reasoning: str = "") -> str:
            messages = [_USER, make_assistant_message(content, reasoning, calls)]
            return self._probe(messages, tools=[_TOOL]).partition(_QUESTION)[2]

        self._json_arguments = "Oslo" not in render_turn(_CALL)  # DeepSeek's templates take arguments as a string.
        writes_calls = "Oslo" in render_turn(_CALL)
        self._json_arguments &= writes_calls
        lists_tools = "ProbeDescription" in self._probe([_USER], True, tools=[_TOOL])
        self.has_tools = writes_calls or lists_tools
        bare = {"type": "function", "function": {"name": "probe_tool"}}
        self._complete_tools = not self._probe([_USER], True, tools=[bare])
        self.calls = detect_call_syntax(render_turn(_CALL), _CALL["function"]) if writes_calls else HERMES
        if writes_calls:
            self._only_reasoning_beside_calls = not render_turn(_CALL, content=_ANSWER, reasoning=_REASONING)
            self.parallel_calls = render_turn(_CALL, _CALL).count("Oslo") == 2
        system_role = _ANSWER in self._probe([Message(role="system", content=_ANSWER), _USER], True)
        self.source = add_tools_preamble(
            self.source, add_calls=not writes_calls, add_definitions=not lists_tools, system_role=system_role
        )

    def _probe_reasoning(self) -> None:
        default, on, off = (self._probe([_USER], True, thinking=value) for value in (None, True, False))
        self.has_switch = on != off
        self.thinks_by_default = default != off or not self.has_switch
        # Whether the default prompt asks for reasoning, so that an answer without any follows the thinking-off prompt.
        self.expects_reasoning = default != off or self.reasoning_syntax.prefill(default) == "open"
        reasoning_block = self._probe([_USER, make_assistant_message(_ANSWER, _REASONING)], thinking=True)
        self.reasons = (
            self.has_switch or _REASONING in reasoning_block or self.reasoning_syntax.close.strip() in self.source
        )
        self.reasons |= self.reasoning_syntax.prefill(on) == "open"
        if on.endswith(
            self.reasoning_syntax.open.strip()
        ):  # A template that puts no line break here has none at the close.
            self.reasoning_syntax = replace(
                self.reasoning_syntax,
                open=self.reasoning_syntax.open.strip(),
                close=self.reasoning_syntax.close.strip(),
            )
        self.reasoning_syntax = self.reasoning_syntax.match_spacing(reasoning_block, _REASONING)
        marks = "|".join(re.escape(mark.strip()) for mark in (self.reasoning_syntax.open, self.reasoning_syntax.close))
        self._header = default.partition(_QUESTION)[2]  # from a user's text to the assistant's
        if self.reasoning_syntax.prefill(self._header) != "none":
            self._header = re.sub(rf"(({marks})\s*)+\Z", "", self._header)

    def _render(self, messages: list[Message], options: TemplateOptions, generation_prompt: bool) -> str:
        variables = dict(options.variables)
        if options.thinking is not None:
            variables |= {"enable_thinking": options.thinking, "thinking": options.thinking}
        return self._tokenizer.apply_chat_template(
            self._escape(self._convert_messages(messages)),
            tools=self._escape([_fill_tool_defaults(tool) if self._complete_tools else tool for tool in options.tools])
            or None,
            chat_template=self.source,
            add_generation_prompt=generation_prompt,
            tokenize=False,
            **self._escape(variables),
        )

    def check_variables(self, variables: dict[str, Any]) -> None:
        """A caller's variables must not replace the template, the conversation or a special token."""
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        for name in variables:
            if name in reserved or name.endswith(("_token", "_tokens")) or name == "self" or not name.isidentifier():
                raise Refused(f"'chat_template_kwargs' cannot set {name[:100]!r}.")

    def _convert_messages(self, messages: list[Message]) -> list[Any]:
        """The conversation in the form that this template can write."""
        messages = assign_call_ids([extract_reasoning(message) for message in messages])
        if not self.parallel_calls:
            messages = _split_parallel_calls(messages)
        adapted: list[Any] = []
        for message in messages:
            converted: dict[str, Any] = dict(message)
            if call_id := message.get("tool_call_id"):
                converted["tool_call_id"] = self._convert_call_id(call_id)
            if calls := message.get("tool_calls"):
                converted["tool_calls"] = [self._convert_call(call) for call in calls]
                if self._only_reasoning_beside_calls and message["content"] and message.get("reasoning_content"):
                    converted |= {
                        "content": "",
                        "reasoning_content": f"{converted['reasoning_content']}\n\n{converted['content']}",
                    }
            adapted.append(converted)
        return adapted

    def _convert_call(self, call: ToolCall) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        written = json.dumps(arguments, ensure_ascii=False) if self._json_arguments else arguments
        return {
            "type": "function",
            "function": {"name": name, "arguments": written},
            "id": self._convert_call_id(call["id"]),
        }

    def _convert_call_id(self, call_id: str) -> str:
        """Mistral's templates refuse any id that is not nine characters long."""
        return re.sub("[^0-9A-Za-z]", "", call_id)[-9:].rjust(9, "0") if "[TOOL_CALLS]" in self.source else call_id


def get_template_source(tokenizer: Any) -> str:
    """The tokenizer's template. One that it keeps apart for tool use becomes a branch."""
    if not isinstance(templates := tokenizer.chat_template, dict):
        return templates or ""
    default, tools = (tokenizer.get_chat_template(tools=tools).removesuffix("\n") for tools in (None, [_TOOL]))
    return default if default == tools else "{% if tools %}" + tools + "{% else %}" + default + "{% endif %}"


def _fill_tool_defaults(tool: Tool) -> Tool:
    """A description and parameters are optional in a request, but several templates fail without them."""
    function = tool["function"]
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | {key: value for key, value in missing.items() if key not in function}}


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Parallel calls as a series of turns, each followed by its result."""
    series: list[Message] = []
    pending_calls: dict[str, ToolCall] = {}
    for message in messages:
        if len(calls := message.get("tool_calls", [])) > 1:
            pending_calls, turn = {call["id"]: call for call in calls}, message
            continue
        if call := pending_calls.pop(message.get("tool_call_id", ""), None):
            series.append(turn | {"tool_calls": [call]})
            turn = make_assistant_message("")
        series.append(message)
    return series
