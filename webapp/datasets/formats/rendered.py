"""Text to which a chat template has already been applied, read back into turns.

Training applies the model's own template. Left in, these markers would be templated again and learned as characters.
"""

import re
from dataclasses import dataclass
from typing import Any, TypeGuard

from inference.chat.calls import HERMES
from webapp.datasets.formats.base import BadRowError, Fields, format_value

_ROLES = {"chatbot": "assistant", "model": "assistant", "inst": "user", "/inst": "assistant", "system_prompt": "system"}
_BOS = re.compile(
    r"\s*(?:<s>|<bos>|<BOS_TOKEN>|<\|(?:begin_of_text|startoftext)\|>|<｜begin▁of▁sentence｜>|\[gMASK\]\s*<sop>"
    r"|\[MODEL_SETTINGS\][^\[]*\[/MODEL_SETTINGS\])*"
)
_END_TOKEN = (
    r"</s>|<s>|<eos>|<end_of_turn>|<turn\|>|<｜end▁of▁sentence｜>|\[/SYSTEM_PROMPT\]"
    r"|<\|(?:im_end|eot_id|eom_id|eot|end|return|endoftext|end_of_text|END_RESPONSE|END_OF_TURN_TOKEN)\|>"
)
_ENDING = re.compile(rf"(?:(?:{_END_TOKEN})\s*){{1,4}}\Z")
_CONTROL_TOKEN = re.compile(r"<\|[\w/]+\|>|<｜[^<>｜]+｜>|\[(?:TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]")
_EMPTY_REASONING = re.compile(r"\A(?:(?:<think>\s*)?</think>|<\|channel>thought\s*<channel\|>|<think>\s*\Z)")
# What a template writes of its own into the system turn, and would write again.
_PREAMBLE = re.compile(
    r"\ACutting Knowledge Date: .*\nToday Date: .*|\[MODEL_SETTINGS\].*\[/MODEL_SETTINGS\]|\A# Instructions\n\n"
    r"|\AYou are ChatGPT, (?s:.*)Channel must be included for every message\."
)
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>", re.DOTALL)
_TOOL_RESPONSE = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)


@dataclass(frozen=True)
class _Family:
    header: re.Pattern[str]  # begins a turn, and has the group `role`
    has_bare_system: bool = False  # the system prompt follows BOS with no header


_FAMILIES = (
    _Family(re.compile(r"<\|im_start\|>(?P<role>[a-z]+)(?:<\|im_sep\|>)?")),  # ChatML: Qwen, SmolLM, Phi-4
    _Family(re.compile(r"<\|(?:start_header_id|header_start)\|>(?P<role>\w+)<\|(?:end_header_id|header_end)\|>")),
    _Family(re.compile(r"(?:<start_of_turn>|<\|turn>)(?P<role>[a-z]+)")),  # Gemma
    _Family(re.compile(r"\[(?P<role>/?INST|SYSTEM_PROMPT)\]")),  # Mistral, Llama 2
    _Family(re.compile(r"<\|(?P<role>system|user|assistant|observation)\|>")),  # Zephyr, Phi-3, GLM, Tülu
    _Family(re.compile(r"<｜(?P<role>System|User|Assistant)｜>"), has_bare_system=True),  # DeepSeek
    _Family(re.compile(r"<\|start_of_role\|>(?P<role>\w+)<\|end_of_role\|>")),  # Granite
    _Family(re.compile(r"<\|START_OF_TURN_TOKEN\|><\|(?P<role>[A-Z]+)_TOKEN\|>(?:<\|START_RESPONSE\|>)?")),  # Cohere
    _Family(re.compile(r"<\|start\|>(?P<role>[a-z]+)(?:<\|channel\|>(?P<channel>\w+))?(?:<\|message\|>)?")),  # gpt-oss
)
_OPENERS = ("<", "[")


def is_rendered(value: Any) -> TypeGuard[str]:
    """Whether `value` is text that begins with a turn's header. A text that only mentions one is not."""
    return isinstance(value, str) and value[:20].lstrip().startswith(_OPENERS) and _detect_family(value) is not None


def _detect_family(text: str) -> _Family | None:
    body = _strip_bos(text)
    for family in _FAMILIES:
        if family.header.match(body) or (family.has_bare_system and body != text and family.header.search(body)):
            return family
    return None


def _strip_bos(text: str) -> str:
    return _BOS.sub("", text, count=1).lstrip()


def parse_rendered(text: str, what: str) -> list[Fields]:
    """Return the messages of `text`, for which `is_rendered` holds. An empty last turn is a generation prompt."""
    family = _detect_family(text)
    if family is None:
        raise BadRowError(f"{what} has no chat template applied, unlike the rest of the file")
    body = _strip_bos(text)
    headers = list(family.header.finditer(body))
    messages = _build_messages("system", body[: headers[0].start()], what)
    reasoning = ""
    for header, end in zip(headers, [*(header.start() for header in headers[1:]), len(body)], strict=True):
        role = header["role"].lower()
        turns = _build_messages(_ROLES.get(role, role), body[header.end() : end], what)
        if turns and header.groupdict().get("channel") == "analysis":
            reasoning = turns[0]["content"]
        elif turns:
            messages += [turn | {"reasoning_content": reasoning} for turn in turns]
            reasoning = ""
    return messages


def _build_messages(role: str, text: str, what: str) -> list[Fields]:
    """Return the messages that one rendered turn stands for: none if it is empty."""
    if role in ("system", "developer"):
        text = _PREAMBLE.sub("", text.strip())
    content = _ENDING.sub("", text).strip()
    if role == "assistant":
        content = _EMPTY_REASONING.sub("", content).strip()
    if token := _CONTROL_TOKEN.search(content):
        raise BadRowError(f"{what} has a chat template applied, whose token {format_value(token[0])} cannot be read")
    if role == "user" and (system := _LLAMA_2_SYSTEM.match(content)):
        return _build_messages("system", system[1], what) + _build_messages("user", content[system.end() :], what)
    if role == "user" and content.startswith("<tool_response>"):
        return [{"role": "tool", "content": result.strip()} for result in _TOOL_RESPONSE.findall(content)]
    if role == "assistant" and (start := content.find("<tool_call>")) >= 0:
        calls, remainder = HERMES.read(content[start:], [])
        if remainder:
            raise BadRowError(f"{what} has a chat template applied, with a tool call that cannot be read")
        return [{"role": role, "content": content[:start].rstrip(), "tool_calls": calls}]
    return [{"role": role, "content": content}] if content else []


def parse_rendered_answer(prompt: str, answer: str, what: str) -> list[Fields]:
    """Return the messages that `answer` adds to the rendered `prompt`, with or without a generation prompt."""
    context = parse_rendered(prompt, "the prompt")
    if answer.startswith(prompt):  # Some files repeat the prompt in each answer.
        answer = answer.removeprefix(prompt)
    messages = parse_rendered(prompt + _BOS.sub("", answer, count=1) if is_rendered(answer) else prompt + answer, what)
    if messages[: len(context)] == context:
        return messages[len(context) :]
    return _build_messages("assistant", answer, what)  # Neither of the two has the assistant's header.
