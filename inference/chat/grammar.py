"""The grammar of a reply that must be valid JSON or a valid tool call, in llguidance's dialect of Lark.

It covers the whole reply, from the thought to the last call, in the model's own syntax.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from inference.chat.calls import CallSyntax
from inference.chat.reasoning import Prefill, ReasoningSyntax
from inference.chat.schemas import get_choices, get_definitions, is_written_as_text, resolve_reference
from inference.messages import Tool

_ANY_TEXT = r"/(?s:.*)/"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class GrammarBuilder:
    """Each method returns a Lark expression, and adds the rules that it needs. `to_lark` gives the grammar."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special = special_tokens
        spellings = sorted(special_tokens, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})").split
        self._rules: list[str] = []

    def to_lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def build_literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else _to_lark_string(part) for part in parts
        )

    def build_json(self, schema: dict[str, Any], lenient: bool = False, compact: bool = False) -> str:
        """`lenient` ignores the keywords that llguidance cannot enforce, where otherwise they are an error."""
        space = "" if compact else " "
        # With one way to write white space, all that lies between two values is forced, and no model gets lost in it.
        options = {"whitespace_flexible": False, "item_separator": "," + space, "key_separator": ":" + space}
        return self._add_rule("%json " + json.dumps(schema | {"x-guidance": options | {"lenient": lenient}}))

    def build_until(self, closing: str, text: str = _ANY_TEXT) -> str:
        """Text that matches the terminal `text`, up to and including the first `closing`."""
        plain = self._split(closing)[0]
        if plain.strip():
            return (
                self._add_rule(f"({text}) {_to_lark_string(plain)}", "[lazy]")
                + " "
                + self.build_literal(closing[len(plain) :])
            )
        return self._add_terminal(text) + " " + self.build_literal(closing[len(plain) :])

    def build_reasoning(self, syntax: ReasoningSyntax, prefill: Prefill, allowed: bool) -> str:
        if prefill == "open":
            return self.build_message_tail(syntax)
        if prefill == "closed" or not allowed:
            return ""
        space = "" if syntax.resume else '"\\n"? '
        return f"({space}{self.build_literal(syntax.open.rstrip())} {self.build_message_tail(syntax)})?"

    def build_message_tail(self, syntax: ReasoningSyntax) -> str:
        """Any text, then what closes a thought and leads on to the next part of the turn."""
        mark = syntax.close.strip()
        return self.build_until(mark) + " " + self.build_literal(syntax.close.partition(mark)[2] + syntax.resume)

    def build_calls(self, syntax: CallSyntax, tools: Sequence[Tool], parallel: bool, after_text: bool = False) -> str:
        """One call or, if `parallel`, several. With `after_text`, any text may come before them."""
        opening = syntax.openings[0] if after_text else ""

        def build_alternatives(before: str, skipped: str = "") -> str:
            return "(" + " | ".join(self._build_call(syntax, tool["function"], before, skipped) for tool in tools) + ")"

        first = (self.build_until(opening) + " " if after_text else "") + build_alternatives(syntax.begin, opening)
        return (
            f"{first} {build_alternatives(syntax.between) + '*' if parallel else ''} {self.build_literal(syntax.end)}"
        )

    def build_text(self) -> str:
        return self._add_terminal(_ANY_TEXT)

    def _build_call(self, syntax: CallSyntax, function: dict[str, Any], before: str, skipped: str) -> str:
        schema = {"type": "object"} | (function.get("parameters") or _NO_PARAMETERS)
        lenient = not function.get("strict")
        if schema.get("properties") is not None:  # A tool means the arguments that it lists.
            schema = {"additionalProperties": False} | schema
        head, tail = before + syntax.head, syntax.tail
        if syntax.style == "object":
            start, _, end = syntax.argument.partition("VALUE")
            head, tail = head + start, end + tail
        is_json_object, compact = syntax.style in ("json", "object"), '":VALUE' in syntax.argument
        arguments = (
            self.build_json(schema, lenient, compact)
            if is_json_object
            else self._build_arguments(syntax, schema, lenient)
        )
        head = head.replace("NAME", function["name"]).removeprefix(skipped)
        return self._add_rule(f"{self.build_literal(head)} {arguments} {self.build_literal(tail)}")

    def _build_arguments(self, syntax: CallSyntax, schema: dict[str, Any], lenient: bool) -> str:
        """Arguments that are written one by one, in the schema's order, with those left out that may be."""
        definitions = get_definitions(schema)
        schema = resolve_reference(schema, definitions)  # as pydantic writes a recursive model
        separator = self.build_literal(syntax.argument_separator)
        first = later = '""'  # the arguments from here on, when none or some have been written
        for key, property_schema in reversed((schema.get("properties") or {}).items()):
            argument = self._build_argument(
                syntax, key, property_schema if isinstance(property_schema, dict) else {}, definitions, lenient
            )
            optional = key not in schema.get("required", ())
            first = self._add_rule(f"{argument} {later}" + (f" | {first}" if optional else ""))
            later = self._add_rule(f"({separator} {argument}){'?' if optional else ''} {later}")
        return first

    def _build_argument(
        self, syntax: CallSyntax, key: str, schema: dict[str, Any], definitions: dict[str, Any], lenient: bool
    ) -> str:
        schema = resolve_reference(schema, definitions)
        choices = get_choices(schema)
        if not (is_written_as_text(schema) and syntax.text_argument):
            start, _, end = syntax.argument.partition("VALUE")
            value = self.build_json(schema | definitions, lenient) + " " + self.build_literal(end)
        else:
            start, _, end = syntax.text_argument.partition("VALUE")
            if choices:
                value = f"({' | '.join(_to_lark_string(str(choice)) for choice in choices)}) {self.build_literal(end)}"
            else:
                value = self.build_until(end, _build_string_terminal(schema))
        before, _, after = start.partition("KEY")
        return self._add_rule(
            f"{self.build_literal(before)} {_to_lark_string(key)} {self.build_literal(after)} {value}"
        )

    def _add_rule(self, expression: str, attributes: str = "") -> str:
        self._rules.append(f"rule_{len(self._rules)}{attributes}: {expression}")
        return f"rule_{len(self._rules) - 1}"

    def _add_terminal(self, expression: str) -> str:
        self._rules.append(f"TERMINAL_{len(self._rules)}: {expression}")
        return f"TERMINAL_{len(self._rules) - 1}"


def _to_lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _build_string_terminal(schema: dict[str, Any]) -> str:
    """A string that is written with no quotes, within the schema's lengths and pattern."""
    terminal = (
        f"/(?s:.{{{int(schema.get('minLength', 0))},{int(schema['maxLength']) if 'maxLength' in schema else ''}}})/"
    )
    if pattern := schema.get("pattern"):
        start, end = "" if pattern.startswith("^") else ".*", "" if pattern.endswith("$") else ".*"
        inner = re.sub(r"\\.|[/\n]", _escape_for_lark, pattern.removeprefix("^").removesuffix("$"))
        terminal += f" & /{start}({inner}){end}/"
    return terminal


def _escape_for_lark(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n", r"\d": "[0-9]"}.get(match[0], match[0])
