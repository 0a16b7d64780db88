"""Ollama's Modelfile. Ollama runs Go templates and not a model's own Jinja one, so we derive the first from the second.

Conversations are rendered with markers for their contents, and the text between the markers becomes the Go template.
"""

import json
import re
from functools import partial
from typing import Any

from jinja2 import TemplateError

from inference.export.gguf_vocabulary import should_add_bos
from inference.llm.chat_format import ChatFormat

PARAMETERS = {"repetition_penalty": "repeat_penalty"}  # where Ollama's name differs from ours
# Ollama's own defaults would penalize repetition and truncate the distribution, which the model was not tuned for.
NEUTRAL_SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}

_MARK = "QXZ"
_ARGUMENTS = {"mark": _MARK}
_TOOL = {"type": "function", "function": {"name": _MARK, "description": "", "parameters": {"type": "object"}}}
_MARKERS = re.compile("|".join(re.escape(text) for text in (json.dumps(_TOOL), json.dumps(_ARGUMENTS), _MARK)))
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": _MARK} for role in ("system", "user", "assistant"))
_RESULT = {"role": "tool", "content": _MARK}
_CALL = {"type": "function", "function": {"name": _MARK, "arguments": _ARGUMENTS}}
_FIND_FIRST_ROLE = (
    '{{ $first := "" }}{{ range .Messages }}'
    '{{ if and (not $first) (ne .Role "system") }}{{ $first = .Role }}{{ end }}{{ end }}'
)


def render_modelfile(file_name: str, chat: ChatFormat, system_prompt: str = "") -> str:
    sampling = NEUTRAL_SAMPLING | chat.sampling_defaults
    lines = [f"FROM ./{file_name}"]
    if chat.has_template:
        lines.append(f'TEMPLATE """{build_go_template(chat)}"""')
    if system_prompt:  # A Modelfile has no escapes, so no quotation marks may be taken for the closing ones.
        safe = re.sub(r'"(?=""|"?\Z)', "”", system_prompt)
        lines.append(f'SYSTEM """{safe}"""')
    lines += [f"PARAMETER {PARAMETERS.get(name, name)} {value}" for name, value in sampling.items()]
    return "\n".join(lines) + "\n"


def build_go_template(chat: ChatFormat) -> str:
    """Each message is written after the text that the model's template puts between it and the message before."""
    render = partial(_render_separators, chat)
    start, to_answer, to_user, to_reply = render(_USER, _ANSWER, _USER, count=3) or ["", "\n", "\n", "\n"]
    answer, result = "{{ .Content }}", ""
    before = {"user": {"assistant": to_user}, "assistant": {"user": to_answer}}  # role -> what came last -> text
    prompts = {"user": _render_generation_prompt(to_reply, render(_USER, count=1, enable_thinking=False))}

    calling = {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]}
    loop = render(_USER, calling, _RESULT, _RESULT, _ANSWER, _USER, count=9)
    after_result = render(_USER, calling, _RESULT, count=6)
    has_tools = bool(loop and after_result and _build_tools_head(chat, [_USER]))
    if has_tools:
        opening = _render_if("not $i", _escape_text(loop[1].removeprefix(to_answer)), _escape_text(loop[3]))
        call = opening + "{{ .Function.Name }}" + _escape_text(loop[2]) + "{{ .Function.Arguments }}"
        answer += _render_if(".ToolCalls", "{{ range $i, $call := .ToolCalls }}" + call + "{{ end }}")
        before["tool"] = {"assistant": loop[5], "tool": loop[6]}
        before["assistant"]["tool"] = loop[7]
        without_thinking = render(_USER, calling, _RESULT, count=6, enable_thinking=False)
        prompts["tool"] = _render_generation_prompt(after_result[-1], without_thinking)
        result = "{{ .Content }}"

    if around_reasoning := render(_USER, _ANSWER | {"reasoning_content": _MARK}, count=3, prompt=False):
        # Ollama finds the tags that enclose the reasoning by looking at the text on both sides of `.Thinking`.
        opening, closing = _escape_text(around_reasoning[1].removeprefix(to_answer)), _escape_text(around_reasoning[2])
        answer = _render_if("and .Thinking .ToolCalls", opening + "{{ .Thinking }}" + closing) + answer

    # Where the model's template refuses a conversation that no user opens, an empty user turn opens it.
    user_head = _build_head(chat, [_USER], has_tools) or _build_plain_head([start], [start, "\n\n"])
    assistant_head = _build_head(chat, [_ANSWER, _USER], has_tools) or user_head + _escape_text(to_answer)
    system_only_head = _build_head(chat, [], has_tools) or user_head + _escape_text(to_reply)
    head = _render_if('eq $first "assistant"', assistant_head, _render_if("$first", user_head, system_only_head))

    bodies = {"user": "{{ .Content }}", "assistant": answer, "tool": result}
    messages = "".join(
        _render_if(
            f'eq .Role "{role}"',
            _render_by_last_role({last: _escape_text(text) for last, text in texts.items()})
            + bodies[role]
            + f'{{{{ $last = "{role}" }}}}',
        )
        for role, texts in before.items()
    )
    return (
        _FIND_FIRST_ROLE
        + head
        + '{{ $last := "" }}{{ range .Messages }}'
        + messages
        + "{{ end }}"
        + _render_by_last_role(prompts)
    )


def _render_separators(
    chat: ChatFormat, *messages: dict[str, Any], count: int, prompt: bool = True, **options: Any
) -> list[str]:
    """Return the texts around the `count` markers in `messages`, or none if the template cannot render them."""
    try:
        text = chat.tokenizer.apply_chat_template(
            list(messages), chat_template=chat.template, tokenize=False, add_generation_prompt=prompt, **options
        )
    except (TemplateError, TypeError, ValueError, IndexError):
        return []
    separators = _MARKERS.split(text.removeprefix(chat.tokenizer.bos_token) if should_add_bos(chat) else text)
    return separators if len(separators) == count + 1 else []


def _build_head(chat: ChatFormat, turns: list[dict[str, Any]], has_tools: bool) -> str:
    """Return the Go template of all that comes before the content of the first of `turns`, or "" if there is none."""
    with_system = _render_separators(chat, _SYSTEM, *turns, count=1 + len(turns))
    without_system = _render_separators(chat, *turns, count=len(turns)) if turns else [""]
    if not without_system or not (with_system or turns == [_USER]):
        return ""
    head = _build_plain_head(without_system, with_system or [without_system[0], "\n\n"])
    tools_head = _build_tools_head(chat, turns) if has_tools else ""
    return _render_if(".Tools", tools_head, head) if tools_head else head


def _build_plain_head(without_system: list[str], with_system: list[str]) -> str:
    system_head = _escape_text(with_system[0]) + "{{ .System }}" + _escape_text(with_system[1])
    return _render_if(".System", system_head, _escape_text(without_system[0]))


def _build_tools_head(chat: ChatFormat, turns: list[dict[str, Any]]) -> str:
    tools = [_TOOL, _TOOL]
    with_system = _render_separators(chat, _SYSTEM, *turns, tools=tools, count=3 + len(turns))
    without_system = _render_separators(chat, *turns, tools=tools, count=2 + len(turns)) if turns else [""] * 3
    if not (with_system and without_system):
        return ""
    system_head = _escape_text(with_system[0]) + "{{ .System }}" + _render_tools(with_system[1:])
    return _render_if(".System", system_head, _render_tools(without_system))


def _render_generation_prompt(default_prompt: str, without_thinking: list[str]) -> str:
    if not without_thinking or without_thinking[-1] == default_prompt:
        return _escape_text(default_prompt)
    return _render_if(
        "and $.IsThinkSet (not $.Think)", _escape_text(without_thinking[-1]), _escape_text(default_prompt)
    )


def _render_tools(separators: list[str]) -> str:
    tool_template = _render_if("$i", _escape_text(separators[1])) + "{{ json $tool }}"
    return (
        _escape_text(separators[0])
        + "{{ range $i, $tool := .Tools }}"
        + tool_template
        + "{{ end }}"
        + _escape_text(separators[2])
    )


def _render_by_last_role(templates: dict[str, str]) -> str:
    return "".join(_render_if(f'eq $last "{role}"', template) for role, template in templates.items())


def _render_if(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{{{ if {condition} }}}}{then}{'{{ else }}' * bool(otherwise)}{otherwise}{{{{ end }}}}"


def _escape_text(text: str) -> str:
    """As literal text of a Go template, inside a Modelfile's triple quotes."""
    return re.sub(r'\{(?=\{|\Z)|"(?="")', lambda match: f'{{{{ "\\x{ord(match[0]):x}" }}}}', text)
