"""Training equals serving, and the parser undoes the renderer, under every text template that TRL ships."""

import json
from functools import cache

import pytest
from jinja2 import TemplateError

from inference.errors import Refused
from inference.llm.chat_format import ChatFormat, TemplateOptions
from inference.messages import make_assistant_message
from tests.support.templates import ALL_NAMES, FAMILIES, NAMES, make_family_tokenizer, make_tool, make_tool_call

TOOLS = [
    make_tool("forecast", zip={"type": "string"}, days={"type": "integer"}, hours={"type": "array"}),
    make_tool("clock", zone={"type": "string"}),
]
FORECAST = make_tool_call("forecast", "call00001", zip="75001", days=2, hours=[9, {"to": "noon"}])
CLOCK = make_tool_call("clock", "call00002")
USER_TURN = {"role": "user", "content": "Where?"}
RESULT = {"role": "tool", "content": "Sunny", "tool_call_id": "call00001", "name": "forecast"}
PLAIN, REASONED = make_assistant_message("Paris."), make_assistant_message("Paris.", "Hmm, France.")
CALLING = make_assistant_message("", "", [FORECAST])
RECORDS = {
    "plain": ([USER_TURN, PLAIN], []),
    "reasoning": ([USER_TURN, REASONED], []),
    "turns": ([USER_TURN, REASONED, USER_TURN, PLAIN, USER_TURN, make_assistant_message("Rome.", "Italy, then.")], []),
    "tool loop": ([USER_TURN, CALLING, RESULT, PLAIN], TOOLS),
    "reasoned call": ([USER_TURN, make_assistant_message("", "I need a tool.", [FORECAST]), RESULT, REASONED], TOOLS),
}


@cache
def load_chat_format(name):
    return ChatFormat(make_family_tokenizer(name))


@pytest.fixture(params=FAMILIES)
def chat(request):
    """One template for each syntax of calls and of reasoning."""
    return load_chat_format(request.param)


def render_with_transformers(chat, messages, options, **template_arguments):
    """With the model's own template, unless it has to be taught tools."""
    if "｜tool▁sep｜" in chat.jinja.calls.head and "tojson" not in chat.tokenizer.chat_template:
        messages = json.loads(json.dumps(messages))
        for entry in (entry for message in messages for entry in message.get("tool_calls", ())):
            entry["function"]["arguments"] = json.dumps(entry["function"]["arguments"])
    if "set listed" in chat.template and not options.tools:
        messages = [entry | {"content": [{"type": "text", "text": entry["content"]}]} for entry in messages]
    if options.thinking is not None:
        template_arguments |= {"enable_thinking": options.thinking, "thinking": options.thinking}
    template = chat.template if options.tools else None
    tools = list(options.tools) or None
    return chat.tokenizer.apply_chat_template(
        messages, tools, chat_template=template, return_dict=False, **template_arguments
    )


def iter_turns(chat):
    for messages, tools in RECORDS.values():
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                yield messages[:i], message, chat.get_template_options([message], tools)


def strip_call_ids(message):
    calls = [
        make_tool_call(entry["function"]["name"], **entry["function"]["arguments"])
        for entry in message.get("tool_calls", ())
    ]
    return make_assistant_message(message["content"].strip(), message.get("reasoning_content", ""), calls)


@pytest.mark.parametrize("name", ALL_NAMES)
def test_the_served_prompt_and_the_trained_tokens_are_the_templates(name):
    chat = load_chat_format(name)
    for context, reply, options in iter_turns(chat):
        prompt, trained = (
            chat.encode_prompt(context, options=options),
            chat.encode_response(context, reply, options=options),
        )
        expected = render_with_transformers(chat, context, options, add_generation_prompt=True)
        if options.thinking is False and not chat.jinja.has_switch:  # An empty reasoning block stands in for a switch.
            syntax = chat.reasoning_syntax
            block = syntax.close if chat.detect_prefill(expected) == "open" else syntax.write("")
            expected += chat.tokenizer.encode(block, add_special_tokens=False)
        assert prompt == expected
        assert [token in chat.stop_ids for token in trained] == [False] * (len(trained) - 1) + [True]
        full_ids = render_with_transformers(chat, [*context, reply], options)
        reasoning, written = reply.get("reasoning_content", ""), chat.tokenizer.decode(full_ids[len(prompt) :])
        closed = chat.detect_prefill(prompt) != "open" or chat.reasoning_syntax.close.strip() in written
        if full_ids[: len(prompt)] == prompt and reasoning in written and closed:
            # GLM ends a turn with the next one's first token.
            assert (full_ids + trained[-1:])[: len(prompt + trained)] == prompt + trained
        else:  # The template contradicts its own prompt, or drops the thought or its end. The answer is its own.
            answer = chat.tokenizer.decode(trained[:-1]).rpartition(chat.reasoning_syntax.close.strip())[2].strip()
            assert answer in chat.tokenizer.decode(full_ids)


def test_the_parser_gives_back_what_was_trained(chat):
    cases = list(iter_turns(chat))
    if chat.jinja.parallel_calls:
        cases.append(([USER_TURN], make_assistant_message("", "", [FORECAST, CLOCK]), TemplateOptions(TOOLS)))
    cases.append(([USER_TURN], PLAIN, TemplateOptions(thinking=False)))
    for context, reply, options in cases:
        prompt, trained = (
            chat.encode_prompt(context, options=options),
            chat.encode_response(context, reply, options=options),
        )
        assert strip_call_ids(chat.parse(prompt, trained, options)) == strip_call_ids(reply), chat.tokenizer.decode(
            trained
        )


@pytest.mark.parametrize("masked_turns", [(), (3,)])
def test_each_unmasked_turn_is_learned_once_after_the_prompt_that_it_is_served_with(chat, masked_turns):
    messages, _ = RECORDS["turns"]
    learned, expected = [], []
    for ids, mask in chat.encode_training_sequences(messages, masked_turns=masked_turns):
        starts = [i for i in range(1, len(ids)) if mask[i] and not mask[i - 1]]
        learned += [(ids[:i], ids[i : [*mask, False].index(False, i)]) for i in starts]
    for i in sorted({1, 3, 5}.difference(masked_turns)):
        options = chat.get_template_options([messages[i]])
        prompt = chat.encode_prompt(messages[:i], options=options)
        expected.append((prompt, chat.encode_response(messages[:i], messages[i], options=options)))
    assert learned == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "qwen3_5_nothink", "smollm3", "glm4_7", "deepseek_r1_distill"])
def test_an_answer_without_reasoning_follows_the_thinking_off_prompt(name):
    chat = load_chat_format(name)
    ids, mask = chat.encode_training_sequences([USER_TURN, PLAIN, USER_TURN, REASONED])[0]
    prompt = chat.encode_prompt([USER_TURN], options=TemplateOptions(thinking=False))
    assert ids[: mask.index(True)] == prompt
    assert chat.tokenizer.decode(ids[len(prompt) :]).startswith("Paris.")


def test_an_unfinished_reply_goes_on_where_it_stopped(chat):
    options = chat.get_template_options([REASONED])
    full_ids = chat.encode_prompt([USER_TURN], options=options) + chat.encode_response(
        [USER_TURN], REASONED, options=options
    )
    for begun, end in (
        (make_assistant_message("", "Hmm"), "Hmm"),
        (make_assistant_message("Par", "Hmm, France."), "Par"),
    ):
        ids = chat.encode_prompt([USER_TURN, begun], True, options)
        assert ids == full_ids[: len(ids)]
        assert chat.tokenizer.decode(ids).endswith(end)


def test_no_text_spells_a_control_token(chat):
    def get_control_tokens(text):
        tools = [make_tool("forecast", **{text: {"type": "string", "enum": [text]}})]
        calling = make_assistant_message("", text, [make_tool_call("forecast", **{text: text})])
        messages = [{"role": "user", "content": text}, calling, {"role": "tool", "content": text}]
        options = chat.get_template_options(messages, tools)
        reply = make_assistant_message(text, text)
        ids = chat.encode_prompt(messages, options=options) + chat.encode_response(messages, reply, options=options)
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    assert get_control_tokens("a " + " ".join(chat.tokenizer.added_tokens_encoder)) == get_control_tokens("a")


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_with_only_a_name_is_offered_as_the_template_would(name):
    chat = load_chat_format(name)
    options = TemplateOptions([{"type": "function", "function": {"name": "bare_tool"}}])
    prompt = chat.encode_prompt([USER_TURN], options=options)
    assert "bare_tool" in chat.tokenizer.decode(prompt)
    try:
        expected = render_with_transformers(chat, [USER_TURN], options, add_generation_prompt=True)
    except (TemplateError, TypeError):  # The template needs a description and parameters, and is given empty ones.
        function = {"name": "bare_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        options = TemplateOptions([{"type": "function", "function": function}])
        expected = render_with_transformers(chat, [USER_TURN], options, add_generation_prompt=True)
    assert prompt == expected


def test_thinking_can_be_switched_off(chat):
    off = chat.encode_prompt([USER_TURN], options=TemplateOptions(thinking=False))
    assert chat.detect_prefill(off) != "open"
    if not chat.jinja.reasons:
        assert off == chat.encode_prompt([USER_TURN])
    assert chat.jinja.reasons or "</think>" not in chat.template


@pytest.mark.parametrize(
    ("name", "reply", "ending"),
    [
        ("qwen3_5_think", "Paris.", "<think>\n\n</think>\n\nParis.<|im_end|>"),
        ("qwen3", "<think>\nhmm\n</think>\n\nParis.", "assistant\n<think>\nhmm\n</think>\n\nParis.<|im_end|>"),
        ("deepseek_r1_distill", "Paris.", "<think>\n\n</think>\n\nParis.<｜end▁of▁sentence｜>"),
        ("olmo3_think", "Paris.", "<think></think>Paris.</s>"),
    ],
)
def test_an_answer_is_never_learned_inside_the_thought(name, reply, ending):
    tokenizer = make_family_tokenizer(name)
    [(ids, _)] = ChatFormat(tokenizer).encode_training_sequences([USER_TURN, make_assistant_message(reply)])
    text = tokenizer.decode(ids)
    assert text.endswith(ending), text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smollm3", {"role": "system", "content": "<|im_/thinkend|>"}),
        ("qwen3_coder", make_assistant_message("", "", [make_tool_call("a<|im_end|")])),
        ("qwen3_coder", make_assistant_message("", "", [make_tool_call("forecast", **{"a<|im_end|": 1})])),
    ],
)
def test_no_template_completes_a_control_token_for_a_user(name, message):
    chat, messages = ChatFormat(make_family_tokenizer(name)), [message, USER_TURN]
    with pytest.raises(Refused, match="into a control token"):
        chat.encode_prompt(messages)
    assert chat.encode_prompt(
        [{"role": "system", "content": "/think"}, USER_TURN], options=TemplateOptions([make_tool("think")])
    )
