"""How each family of models writes tool calls. One description serves the parser and the grammar.

In the descriptions, NAME stands for the tool's name, KEY for an argument's name and VALUE for its value.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from inference.chat import schemas
from inference.chat.schemas import Schema
from inference.messages import FunctionCall, Tool

GEMMA_QUOTE = '<|"|>'
_JSON = json.JSONDecoder(strict=False)  # Models put real line breaks in strings.
_CallSpan = tuple[int, int, list[FunctionCall]]  # start, end, and the calls between them


@dataclass(frozen=True)
class CallSyntax:
    """A turn's calls are: `begin`, then `head`, the arguments and `tail` for each, with `between`, then `end`."""

    openings: tuple[str, ...]  # any of these starts the calls
    style: Literal["json", "object", "tagged", "python", "gemma"]  # "object": JSON that also holds the name
    head: str = ""
    tail: str = ""
    begin: str = ""
    between: str = ""
    end: str = ""
    argument: str = ""  # one argument with a JSON value; for "object", the whole object around the arguments
    text_argument: str = ""  # one argument whose value is a string, written with no escapes
    argument_separator: str = ""
    head_pattern: str = ""  # where models write other heads than their template does
    after_text: bool = True  # False: an opening counts only at the start of a message

    def get_openings(self, tools: Sequence[Tool]) -> list[str]:
        names = [tool["function"]["name"] for tool in tools]
        return sorted({opening.replace("NAME", name) for opening in self.openings for name in names})

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[FunctionCall], str]:
        """The calls in a text that starts with an opening, and what is left of it, such as a malformed call."""
        calls: list[FunctionCall] = []
        gaps, position = [], 0
        for start, end, span_calls in (
            self._iter_python_calls(text) if self.style == "python" else self._iter_calls(text, tools)
        ):
            with suppress(orjson.JSONEncodeError):  # such as an integer past 64 bits, which no store could take
                calls += orjson.loads(orjson.dumps(span_calls))
                gaps.append(text[position:start])
                position = end
        if not calls:
            return [], text
        marks = [self.begin, self.between, self.end] + [opening for opening in self.openings if not self.head]
        leading_mark = re.compile("|".join(_build_pattern(mark) for mark in marks if mark.strip()))
        for i, gap in enumerate(gaps := [*gaps, text[position:]]):
            gaps[i] = gap[mark.end() :] if (mark := leading_mark.match(gap)) else gap
        return calls, "\n".join(filter(None, map(str.strip, gaps)))

    def _iter_calls(self, text: str, tools: Sequence[Tool]) -> Iterator[_CallSpan]:
        heads = re.compile(
            self.head_pattern or _build_pattern(self.head.lstrip(), indented=False) or r"(?=\{)", re.DOTALL
        )
        position = 0
        while head := heads.search(text, position):
            try:
                call, position = self._parse_call(text, head, tools)
                yield head.start(), position, [call]
            except (ValueError, RecursionError):
                if not self.head:  # The next brace would be one inside the malformed call.
                    return
                position = head.end()

    def _parse_call(self, text: str, head: re.Match[str], tools: Sequence[Tool]) -> tuple[FunctionCall, int]:
        """The call after `head`, and where it ends. Raises ValueError for a malformed one."""
        name, tails = head.groupdict().get("name"), re.compile(_build_pattern(self.tail))
        if self.style in ("json", "object"):
            body = text[head.end() :].lstrip()
            arguments, length = _JSON.raw_decode(body)
            end = len(text) - len(body) + length
            end = tail.end() if (tail := tails.match(text, end)) else end
            if self.style == "object" and isinstance(arguments, dict):
                name = arguments.get("name")
                arguments = next(
                    (arguments[key] for key in ("arguments", "parameters", "args") if key in arguments), {}
                )
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        elif self.style == "gemma":
            if not (tail := re.compile(_build_pattern(self.tail, indented=False)).search(text, head.end())):
                raise ValueError("the call has no end")
            options = {"string_delims": [[GEMMA_QUOTE, GEMMA_QUOTE]], "unquoted_keys": True}
            arguments, end = _parse_content("{" + text[head.end() : tail.start()] + "}", "json", options), tail.end()
        else:
            arguments, end = self._parse_tagged_arguments(text, head.end(), _get_parameters(tools, name))
            if not (tail := tails.match(text, end)):
                raise ValueError("the call has no end")
            end = tail.end()
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("the call needs a name and an object of arguments")
        if not self.head and not self.begin and name not in (tool["function"]["name"] for tool in tools):
            raise ValueError("with no mark around it, only a tool's name tells a call from a JSON answer")
        return FunctionCall(name=name, arguments=arguments), end

    def _parse_tagged_arguments(self, text: str, position: int, parameters: Schema) -> tuple[dict[str, Any], int]:
        as_text, as_json = (re.compile(_build_pattern(form), re.DOTALL) for form in (self.text_argument, self.argument))
        arguments = {}
        while match := as_text.match(text, position) or as_json.match(text, position):
            key, position = match["key"], match.end()
            value = re.sub(r"(?s)\A<!\[CDATA\[(.*)\]\]>\Z", r"\1", match["value"])
            if self.argument != self.text_argument:  # The form says which it is.
                arguments[key] = value if match.re is as_text else _parse_literal(value)
            else:
                arguments[key] = _parse_typed_value(value, key, parameters)
        return arguments, position

    def _iter_python_calls(self, text: str) -> Iterator[_CallSpan]:
        begin, end = (_build_pattern(mark, indented=False) for mark in (self.begin, self.end))
        for match in re.finditer(f"(?s){begin}(.*?){end}", text):
            with suppress(ValueError):
                listed = re.sub(r"\)\s*\n", "),", match[1].strip())
                yield match.start(), match.end(), _parse_content(f"[{listed}]", "python-call-list", {})


def _build_pattern(form: str, indented: bool = True) -> str:
    """A regular expression for a description. White space is optional, but a value keeps all except its own line.

    A pattern to search with is not `indented`, since leading white space would make the search quadratic.
    """
    pattern = ""
    for part in re.split(r"(NAME|KEY|\n?VALUE\n?|\s+)", form):
        if part == "NAME":
            pattern += r"(?P=name)" if "<name>" in pattern else r"(?P<name>[\w.:-]+)(?![\w.:-])"
        elif part == "KEY":
            pattern += r'(?P<key>[^<>"\n]+)'
        elif "VALUE" in part:
            pattern += part.replace("\n", r"\n?").replace("VALUE", "(?P<value>.*?)")
        else:
            pattern += r"\s*" if part.isspace() else re.escape(part).replace("><", r">\s*<")
    return rf"\s*{pattern}" if pattern and indented else pattern


def _parse_content(text: str, parser: str, options: dict[str, Any]) -> Any:
    from inference.transformers_internals import parse_content  # It imports torch, which the web process must not.

    return parse_content(text, parser, options)


def _get_parameters(tools: Sequence[Tool], name: str | None) -> Schema:
    parameters = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    return parameters if isinstance(parameters, dict) else {}


def _parse_typed_value(text: str, key: str, parameters: Schema) -> Any:
    """Parse the argument `key`. The string "7" and the number 7 are written alike, so the tool's schema decides."""
    definitions = schemas.get_definitions(parameters)
    properties = schemas.resolve_reference(parameters, definitions).get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    types, value = schemas.collect_json_types(schema, definitions), _parse_literal(text)
    if "string" not in types or not isinstance(schema, dict):
        return value
    if isinstance(value, str):  # Quotation marks belong to the text, unless the grammar wrote it as JSON.
        return text if schemas.is_written_as_text(schemas.resolve_reference(schema, definitions)) else value
    types |= {"integer"} if "number" in types else set()
    return value if type(value) in map(schemas.PYTHON_TYPES.get, types) else text


def _parse_literal(text: str) -> Any:
    """Templates write values as JSON or as Python does. Anything else is a string."""
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    if text.lstrip().startswith(("[", "{", "True", "False", "None")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
    return text


def _make_tagged_syntax(opening: str, head: str, argument: str, tail: str, **extra_fields: Any) -> CallSyntax:
    extra_fields.setdefault("text_argument", argument)
    return CallSyntax((opening,), "tagged", head, tail, argument=argument, **extra_fields)


_OBJECT = '{"name": "NAME", "arguments": VALUE}'
_DEEPSEEK_BEGIN, _DEEPSEEK_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DSML = '<｜DSML｜ parameter name="KEY" string="{}">VALUE</｜DSML｜ parameter>\n'
_KEYWORDS: dict[str, Any] = {"head": "NAME(", "tail": ")", "argument": "KEY=VALUE", "argument_separator": ", "}

# Qwen2.5, Qwen3, SmolLM3 and many more. It is also what a template with no tool calls of its own is given.
HERMES = CallSyntax(("<tool_call>",), "object", "<tool_call>\n", "\n</tool_call>", between="\n", argument=_OBJECT)
SYNTAXES = (
    HERMES,
    _make_tagged_syntax(  # Qwen3.5, Qwen3-Coder, Nemotron 3, LFM3
        "<tool_call>",
        "<tool_call>\n<function=NAME>\n",
        "<parameter=KEY>\nVALUE\n</parameter>\n",
        "</function>\n</tool_call>",
        between="\n",
    ),
    _make_tagged_syntax(  # GLM-4.5, Laguna
        "<tool_call>",
        "<tool_call>NAME\n",
        "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
        "</tool_call>",
        between="\n",
    ),
    _make_tagged_syntax(  # GLM-4.7 and later
        "<tool_call>", "<tool_call>NAME", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", "</tool_call>"
    ),
    _make_tagged_syntax(  # MiniCPM
        "<function name=", '<function name="NAME">', '<param name="KEY">VALUE</param>', "</function>", between="\n"
    ),
    _make_tagged_syntax(  # DeepSeek-V4
        "<｜DSML｜ calls>",
        '<｜DSML｜ invoke name="NAME">\n',
        _DSML.format("false"),
        "</｜DSML｜ invoke>\n",
        text_argument=_DSML.format("true"),
        begin="<｜DSML｜ calls>\n",
        end="</｜DSML｜ calls>",
    ),
    _make_tagged_syntax(  # Muse
        " to=NAME<|message|>",
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n',
        '<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        "</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        after_text=False,
    ),
    CallSyntax(  # gpt-oss
        (" to=functions.", "<|channel|>commentary to=functions."),
        "json",
        " to=functions.NAME<|channel|>commentary json<|message|>",
        head_pattern=r"(<\|channel\|>commentary\s*)?to=functions\.(?P<name>[\w.:-]+).*?<\|message\|>",
        after_text=False,
    ),
    CallSyntax(  # Inkling
        ("NAME<|content_invoke_tool_json|>",),
        "object",
        "NAME<|content_invoke_tool_json|>",
        "<|end_message|>",
        between="<|message_model|>",
        argument='{"name":"NAME","args":VALUE}',
        after_text=False,
    ),
    CallSyntax(  # DeepSeek-V3 and R1
        (_DEEPSEEK_BEGIN,),
        "json",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        "\n```<｜tool▁call▁end｜>",
        _DEEPSEEK_BEGIN,
        "\n",
        _DEEPSEEK_END,
    ),
    CallSyntax(  # DeepSeek-V3.1
        (_DEEPSEEK_BEGIN,),
        "json",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        _DEEPSEEK_BEGIN,
        end=_DEEPSEEK_END,
    ),
    CallSyntax(  # Gemma 4
        ("<|tool_call>",),
        "gemma",
        "<|tool_call>call:NAME{",
        "}<tool_call|>",
        argument="KEY:VALUE",
        text_argument=f"KEY:{GEMMA_QUOTE}VALUE{GEMMA_QUOTE}",
        argument_separator=",",
    ),
    CallSyntax(  # LFM2
        ("<|tool_call_start|>",),
        "python",
        begin="<|tool_call_start|>[",
        between=", ",
        end="]<|tool_call_end|>",
        **_KEYWORDS,
    ),
    CallSyntax(  # OLMo 3
        ("<function_calls>",), "python", begin="<function_calls>", between="\n", end="</function_calls>", **_KEYWORDS
    ),
    CallSyntax(("[TOOL_CALLS]",), "json", "[TOOL_CALLS]NAME[ARGS]"),  # Mistral, from Small 3.2 on
    CallSyntax(("[TOOL_CALLS]",), "object", begin="[TOOL_CALLS] [", between=", ", end="]", argument=_OBJECT),  # 7B v0.3
    CallSyntax(("[TOOL_CALLS]",), "object", begin="[TOOL_CALLS][", between=", ", end="]", argument=_OBJECT),  # Nemo
    CallSyntax(  # Llama 3
        ('{"name"', "<|python_tag|>"), "object", argument='{"name": "NAME", "parameters": VALUE}', after_text=False
    ),
)


def detect_call_syntax(rendered: str, call: FunctionCall) -> CallSyntax | None:
    """The syntax in which a template wrote `call`."""
    tools = [{"type": "function", "function": {"name": call["name"]}}]
    for syntax in SYNTAXES:
        start = rendered.find((syntax.begin + syntax.head or syntax.openings[0]).replace("NAME", call["name"]))
        if start >= 0 and syntax.read(rendered[start:], tools)[0] == [call]:
            return syntax
    return None
