"""The streaming parser, on replies that are cut into tokens anywhere, and on calls that are awkward or malformed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.chat.calls import HERMES, SYNTAXES
from inference.chat.parser import ReplyParser
from inference.llm.chat_format import ChatFormat
from inference.llm.text_backend import TextBackend
from inference.messages import make_assistant_message
from inference.protocol import Generate, Token
from inference.streams import Collector
from tests.support.fake_backend import make_spec
from tests.support.templates import FAMILIES, make_family_tokenizer, make_tool, make_tool_call

USER_MESSAGES = [{"role": "user", "content": "Where?"}]
TOOLS = [make_tool("save", text={"type": "string"}, data={"type": "object"})]
CALL = '<tool_call>\n{"name": "save", "arguments": {"text": "a"}}\n</tool_call>'


def parse_chunks(chunks, **options):
    parser = ReplyParser(calls=HERMES, tools=TOOLS, **options)
    parts = [parser.feed(Token(chunk, 0.0)) for chunk in chunks] + [parser.finish()]
    answer = "".join(token.text for part in parts for token in part.answer)
    return "".join(part.reasoning for part in parts), answer, [entry["function"] for entry in parser.tool_calls]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "<tool_call>", CALL, "\n", " ", "a"])), st.data())
def test_the_result_does_not_depend_on_where_tokens_end(words, data):
    text = "".join(words)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    assert parse_chunks(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == parse_chunks([text])


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "calls"),
    [
        ("<think>\nhmm\n</think>\n\nParis.", "hmm", "Paris.", 0),
        ("<think>\nnever ends", "never ends", "", 0),
        ("Write <think> and </think>.", "", "Write <think> and </think>.", 0),
        (f"<think>I could {CALL}</think>No.", f"I could {CALL}", "No.", 0),
        (f"One moment.\n{CALL}\n{CALL}", "", "One moment.", 2),
        (f"Cut off: {CALL[:30]}", "", f"Cut off: {CALL[:30]}", 0),
        (f"{CALL}\n<tool_call>{{oops}}</tool_call>", "", "<tool_call>{oops}</tool_call>", 1),
    ],
)
def test_what_is_no_thought_and_no_call_stays_in_the_answer(text, reasoning, answer, calls):
    assert parse_chunks(text) == (reasoning, answer, [{"name": "save", "arguments": {"text": "a"}}] * calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_that_is_streamed_token_by_token_arrives_whole(family):
    backend = TextBackend(ChatFormat(make_family_tokenizer(family)), 8192)
    prepared = backend.prepare(Generate(model=make_spec(), prompt=USER_MESSAGES, tools=TOOLS, thinking=True))
    arguments = [{"text": text} for text in ("007", "true", 'if a < b:\n    print("é 🙂", {1: [2]})', "it's C:\\new")]
    arguments.append({"text": "a", "data": {"on": True, "list": [1.5, "x"]}})
    replies = [make_assistant_message("", "I must save.", [make_tool_call("save", **entry)]) for entry in arguments]
    for message in [make_assistant_message("Paris 🙂 is < Rome.", "Hmm,\n\nFrance."), *replies]:
        reply, collector = prepared.create_reply_stream(0), Collector()
        for token in backend.chat.encode_response(USER_MESSAGES, message, options=prepared.options):
            for event in reply.add(token):
                collector.add(event)
        [completion] = collector.get_completions()
        assert (completion.reasoning, completion.text.strip()) == (message["reasoning_content"], message["content"])
        functions = [entry["function"] for entry in completion.finish.tool_calls]
        assert functions == [entry["function"] for entry in message.get("tool_calls", ())]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Zip"}, "75001", "75001"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "75001", "75001"),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, "75001", "75001"),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, '"75001"', "75001"),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, "null", None),
        ({"enum": ["3", "4"]}, "4", "4"),
        ({"enum": [3, 4]}, "4", 4),
        ({"const": "true"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"$ref": "#/$defs/Loop"}, "4", 4),
    ],
)
def test_the_schema_gives_a_tagged_argument_its_type(schema, text, expected):
    definitions = {"Zip": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tools = [{"function": {"name": "mail", "parameters": {"$defs": definitions, "properties": {"to": schema}}}}]
    for syntax in SYNTAXES:
        if syntax.style == "tagged" and syntax.argument == syntax.text_argument:
            argument = syntax.argument.replace("KEY", "to").replace("VALUE", text)
            [call], _ = syntax.read(syntax.head.replace("NAME", "mail") + argument + syntax.tail, tools)
            assert call["arguments"] == {"to": expected}
