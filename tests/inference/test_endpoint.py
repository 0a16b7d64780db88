"""The client against another server that misbehaves."""

import asyncio
import json
import traceback
from contextlib import aclosing

import pytest
from starlette.responses import Response

from inference import endpoint
from inference.client import Client
from inference.endpoint import quirks
from inference.errors import Busy, ContextFull, NotFound, Refused, Unavailable, Unsupported
from inference.protocol import Delta, Describe, Finish, Generate, ModelSource, Sampling, Score, Token
from inference.transport import Filtered
from tests.support.mock_endpoint import MockEndpoint, make_error_response
from tests.support.servers import wait_until

client = Client([], "")
HELLO = [{"role": "user", "content": "Hello there"}]


@pytest.fixture
def mock():
    quirks.get_quirks.cache_clear()  # A port may be used again.
    with MockEndpoint(key="sk-very-secret") as mock:
        yield mock


@pytest.mark.parametrize("prompt", [HELLO, "Hello there"])
def test_text_tokens_and_usage(mock, prompt):
    mock.set_script(text="One two three")
    [answer] = client.complete(
        Generate(model=mock.to_spec(), prompt=prompt, logprobs=2, sampling=Sampling(max_tokens=2))
    )
    assert answer.text == "One two"
    assert answer.tokens[1] == Token(" two", -0.5, [(" two", -0.5), (" other0", -2.0)])
    assert answer.finish == Finish(0, "length", 2, 2)


def test_a_server_that_only_says_done(mock):
    mock.set_script(text="One two", terse=True)
    assert client.complete(Generate(model=mock.to_spec(), prompt=HELLO))[0].finish == Finish(0, "stop", 0, 2)


def test_only_standard_parameters_are_sent_by_default(mock):
    client.complete(Generate(model=mock.to_spec(), prompt=HELLO, truncate=True))
    expected = {"model", "messages", "max_tokens", "stream", "stream_options"}
    assert set(mock.requests[0]) == expected


def test_tools_reasoning_and_formats_pass_through_in_both_directions(mock):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    call = {"type": "function", "id": "c1", "function": {"name": "f", "arguments": {"a": 1}}}
    fragments = [{"id": "c2", "function": {"name": "f", "arguments": '{"a"'}}, {"function": {"arguments": ": 2}"}}]
    deltas = [{"reasoning": "Hmm."}, *({"tool_calls": [{"index": 0, **fragment}]} for fragment in fragments)]
    choices = [*({"index": 0, "delta": delta} for delta in deltas), {"index": 0, "finish_reason": "tool_calls"}]
    frames = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices) + "data: [DONE]\n\n"
    mock.set_script(refuse=lambda body: Response(frames, media_type="text/event-stream"))
    called = {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]}
    prompt = [*HELLO, called, {"role": "tool", "tool_call_id": "c1", "content": "2"}]
    options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low"}
    options |= {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"style": "terse"}}
    [answer] = client.complete(Generate(model=mock.to_spec(), prompt=prompt, **options))

    [sent] = mock.requests
    assert options.items() <= sent.items() and sent["messages"][1]["reasoning_content"] == "Ask."
    assert json.loads(sent["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
    assert (answer.reasoning, answer.finish.reason) == ("Hmm.", "tool_calls")
    assert answer.finish.tool_calls == [call | {"id": "c2", "function": {"name": "f", "arguments": {"a": 2}}}]


def test_a_server_that_was_down_is_still_recognized_later(mock):
    mock.owner, model_quirks = "openai", quirks.Quirks()
    server = endpoint.get_server(mock.to_spec())
    with MockEndpoint() as gone:
        down = endpoint.get_server(gone.to_spec())
    with pytest.raises(Unavailable):
        asyncio.run(model_quirks.detect_vendor(down))
    assert asyncio.run(model_quirks.detect_vendor(server)) == "openai"


def test_each_sample_is_a_request_with_its_own_seed(mock):
    mock.set_script(text=lambda body: f"seed {body['seed']}")
    answers = client.complete(Generate(model=mock.to_spec(), prompt=HELLO, n=3, sampling=Sampling(seed=5)))
    assert [answer.text for answer in answers] == ["seed 5", "seed 6", "seed 7"]


@pytest.mark.parametrize("priority", ["chat", "background"])
@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        ({"text": "Four.", "reasoning": "Two and two."}, "Two and two.", "Four."),
        ({"text": list("<think>\nTwo and two make four.\n</think>\n\nFour.")}, "Two and two make four.", "Four."),
        ({"text": list("<think>\n\n</think>\n\nFour.")}, "", "Four."),
        ({"text": list("<think>Never ending thought")}, "Never ending thought", ""),
        ({"text": list("<b>Four</b> is <think>")}, "", "<b>Four</b> is <think>"),
        ({"text": list(" <")}, "", " <"),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(mock, priority, script, reasoning, text):
    mock.set_script(**script)
    [answer] = client.complete(Generate(model=mock.to_spec(), prompt=HELLO, priority=priority))
    assert (answer.reasoning, answer.text) == (reasoning, text)


def test_a_job_also_finds_a_thought_that_the_servers_template_opened(mock):
    mock.set_script(text="Hmm.\n</think>\n\nParis")
    [answer] = client.complete(Generate(model=mock.to_spec(), prompt=HELLO, priority="background"))
    assert (answer.reasoning, answer.text) == ("Hmm.", "Paris")


def as_a_reasoning_model(body):
    if "max_tokens" in body:
        return make_error_response(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return make_error_response(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    for name in "stop", "chat_template_kwargs", "continue_final_message", "add_generation_prompt", "tools":
        if name in body:
            return make_error_response(400, f"Unknown parameter: '{name}'.")


def test_what_a_server_refuses_is_left_out_and_stop_strings_still_work(mock):
    mock.set_script(text="One two three", refuse=as_a_reasoning_model)
    request = Generate(
        model=mock.to_spec(), prompt=HELLO, thinking=False, sampling=Sampling(temperature=0, stop=["o t"])
    )
    assert client.complete(request)[0].text == "One tw"
    mock.requests.clear()
    assert client.complete(request)[0].finish.reason == "stop"
    assert [body["max_completion_tokens"] for body in mock.requests] == [512]
    with pytest.raises(Refused, match="'tools'"):
        client.complete(request.model_copy(update={"tools": [{"type": "function", "function": {"name": "f"}}]}))


@pytest.mark.parametrize("owner", ["system", "someone else"])
def test_a_server_that_cannot_continue_a_reply_is_asked_to_in_words(mock, owner):
    mock.owner = owner
    mock.set_script(refuse=as_a_reasoning_model)
    begun = [*HELLO, {"role": "assistant", "content": "One"}]
    client.complete(Generate(model=mock.to_spec(), prompt=begun, continue_last=True))
    assert mock.requests[-1]["messages"] == [*begun, {"role": "user", "content": quirks.CONTINUE_PROMPT}]
    assert any("continue_final_message" in body for body in mock.requests) == (owner != "system")


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 4110 tokens.",
        "max_tokens=5000 cannot be greater than max_model_len=4096.",
    ],
)
def test_a_reply_limit_beyond_the_context_is_no_reason_to_fail_or_drop_turns(mock, message):
    mock.set_script(refuse=lambda body: body.get("max_tokens") and make_error_response(400, message))
    turns = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    [answer] = client.complete(Generate(model=mock.to_spec(), prompt=turns, truncate=True))
    assert (answer.text, answer.finish.dropped_messages) == ("Hello from the mock.", 0)


def test_a_text_gets_the_room_that_the_context_has_left(mock):
    too_long = make_error_response(400, "max_tokens=512 cannot be greater than max_model_len=5.")
    mock.listed = {"max_model_len": 5}
    mock.set_script(refuse=lambda body: body["max_tokens"] > 3 and too_long)
    assert client.complete(Generate(model=mock.to_spec(), prompt="Two words"))[0].text == "Hello from the"


@pytest.mark.parametrize("header", ["0", "Mon, 01 Jan 2001 00:00:00 GMT"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_says(mock, header):
    def make_rate_limiter(seconds, times):
        return lambda body: (
            len(mock.requests) <= times and make_error_response(429, "Slow", None, {"Retry-After": seconds})
        )

    mock.set_script(refuse=make_rate_limiter(header, 2))
    assert client.complete(Generate(model=mock.to_spec(), prompt=HELLO, priority="background"))[0].text
    mock.set_script(refuse=make_rate_limiter("60", 9))
    with pytest.raises(Busy) as caught:  # A person is not kept waiting that long.
        client.complete(Generate(model=mock.to_spec(), prompt=HELLO))
    assert (caught.value.retry_after, len(mock.requests)) == (60, 4)


def test_a_filtered_prompt_or_answer_fails_alone(mock):
    mock.set_script("prompt", refuse=lambda body: make_error_response(400, "Filtered.", "content_filter"))
    mock.set_script("answer", finish_reason="content_filter")
    requests = [Generate(model=mock.to_spec(name), prompt=HELLO) for name in ("prompt", "answer", "mock")]
    assert list(map(type, client.complete_many(requests, return_refusals=True))) == [Filtered, Filtered, list]


def test_a_prompt_that_was_cut_in_silence_is_no_answer(mock):
    mock.set_script(context=300)
    assert client.complete(Generate(model=mock.to_spec(), prompt="word " * 300))
    with pytest.raises(ContextFull, match="only 300 tokens"):
        client.complete(Generate(model=mock.to_spec(), prompt="word " * 500))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("drop", "broke off"),
        ("end", "broke off"),
        ("error", "The mock refuses"),
        ("garbage", "not in OpenAI's format"),
        ("stall", "sent nothing for 2 seconds"),
    ],
)
async def test_a_broken_stream_keeps_its_text_and_says_why(mock, monkeypatch, fault, words):
    if fault == "stall":
        monkeypatch.setattr(endpoint, "READ_TIMEOUT_SECONDS", 2)
    mock.set_script(text="a b c d", fault=fault)
    seen = []
    with pytest.raises(Unavailable, match=f"The server of mock.*{words}"):
        async for event in client.stream(Generate(model=mock.to_spec(), prompt=HELLO)):
            seen.append(event)
    assert seen == [Delta(0, "a"), Delta(0, " b")]


@pytest.mark.parametrize(("status", "kind"), [(429, Busy), (500, Unavailable), (401, Unavailable), (302, Unavailable)])
def test_refusals_never_repeat_the_key(mock, status, kind):
    mock.set_script(status=status, message=f"Not with {mock.key}")
    with pytest.raises(kind, match="The server of mock") as caught:
        client.complete(Generate(model=mock.to_spec(), prompt=HELLO))
    assert mock.key not in "".join(traceback.format_exception(caught.value))


def test_a_long_conversation_loses_its_oldest_turns_only_when_allowed(mock):
    mock.set_script(max_messages=4)
    turns = [{"role": ("user", "assistant")[i % 2], "content": str(i)} for i in range(9)]
    request = Generate(model=mock.to_spec(), prompt=[{"role": "system", "content": "s"}, *turns])
    with pytest.raises(ContextFull):
        client.complete(request)
    [answer] = client.complete(request.model_copy(update={"truncate": True}))
    assert answer.finish.dropped_messages == 6
    assert [message["content"] for message in mock.requests[-1]["messages"]] == ["s", "6", "7", "8"]


async def test_closing_the_stream_hangs_up_on_every_sample(mock):
    mock.set_script(hold_after=1)
    async with aclosing(client.stream(Generate(model=mock.to_spec(), prompt=HELLO, n=2))) as events:
        assert {(await anext(events)).index, (await anext(events)).index} == {0, 1}
    await asyncio.to_thread(wait_until, lambda: mock.cancelled == 2)


def test_describe_finds_the_name_and_whether_tokens_are_reported(mock):
    bare = ModelSource(location=mock.url.removesuffix("/v1"))
    unnamed = mock.to_spec().model_copy(update={"name": "ours", "remote_name": "", "source": bare})
    info = client.query(Describe(model=unnamed))
    assert (info.remote_name, info.logprobs) == ("mock", True)
    mock.set_script("plain", logprobs=False)
    assert not client.query(Describe(model=mock.to_spec("plain"))).logprobs
    with pytest.raises(NotFound, match="It offers: mock, plain"):
        client.query(Describe(model=unnamed))
    with pytest.raises(Unsupported, match="another server"):
        client.query(Score(model=mock.to_spec(), items=[]))
