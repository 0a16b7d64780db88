"""Requests to mocks that answer as Anthropic's and Google's OpenAI-compatible APIs are reported to."""

import json

import pytest
from starlette.responses import JSONResponse, Response

from inference.client import Client
from inference.endpoint import quirks
from inference.errors import ContextFull, Refused, Unavailable
from inference.protocol import Describe, Generate, Sampling
from inference.wire import requests
from inference.wire.chat import write_message
from inference.wire.errors import Filtered
from tests.support.mock_endpoint import MockEndpoint, make_error_response

client = Client([], "")
HELLO = [{"role": "user", "content": "Hello"}]
SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}


@pytest.fixture
def mock():
    quirks.get_quirks.cache_clear()  # A port may be used again.
    with MockEndpoint(key="sk-secret") as mock:
        yield mock


def complete(mock, prompt=HELLO, priority="chat", **sampling):
    request = Generate(model=mock.to_spec(), prompt=prompt, priority=priority, sampling=Sampling(**sampling))
    [completion] = client.complete(request)
    return completion


def make_stream(*deltas):
    choices = [*({"index": 0, "delta": delta} for delta in deltas), {"index": 0, "finish_reason": "stop"}]
    frames = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    return Response(frames + "data: [DONE]\n\n", media_type="text/event-stream")


def make_gemini_error(message):
    return JSONResponse([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}], 400)


def make_call_delta(city, **fields):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"tool_calls": [{"index": 0, "type": "function", "function": function, **fields}]}


@pytest.mark.parametrize("message", ["`temperature` is deprecated for this model.", "Invalid argument."])
def test_a_model_that_rejects_temperature_is_added_and_answers(mock, message):
    mock.set_script(refuse=lambda body: "temperature" in body and make_error_response(400, message))
    client.query(Describe(model=mock.to_spec()))
    assert len(mock.requests) == 1
    assert complete(mock, temperature=0).text and complete(mock, temperature=0).text
    assert ["temperature" in body for body in mock.requests] == [False, True, False, False]


def test_temperature_is_kept_when_it_cannot_go_with_top_p(mock):
    error = make_error_response(400, "`temperature` and `top_p` cannot both be specified for this model.")
    mock.set_script(refuse=lambda body: {"temperature", "top_p"} <= set(body) and error)
    complete(mock, temperature=0.2, top_p=0.9)
    assert mock.requests[-1]["temperature"] == 0.2 and "top_p" not in mock.requests[-1]


def test_a_rejected_value_or_an_unrelated_error_does_not_change_later_requests(mock):
    mock.set_script(refuse=lambda body: body.get("temperature", 0) > 1 and make_error_response(400, "temperature > 1"))
    complete(mock, temperature=1.5)
    mock.set_script(status=400, message="Please stop sending that seed.")
    with pytest.raises(Refused, match="Please stop"):
        complete(mock, temperature=0.5, seed=1, stop=["x"])
    mock.set_script()
    complete(mock, temperature=0.5, seed=1, stop=["x"])
    assert {"temperature": 0.5, "seed": 1, "stop": ["x"]}.items() <= mock.requests[-1].items()


@pytest.mark.parametrize("ids", [("a", "b"), ("", "")])
def test_parallel_calls_with_one_index_stay_apart_and_their_signature_returns(mock, ids):
    deltas = make_call_delta("Oslo", id=ids[0], extra_content=SIGNATURE), make_call_delta("Lima", id=ids[1])
    mock.set_script(refuse=lambda body: make_stream(*deltas))
    message = complete(mock).message
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [{"city": "Oslo"}, {"city": "Lima"}]

    # A client of our API gets the message as JSON, and sends it back.
    results = [{"role": "tool", "content": "Rain"}] * 2
    raw_body = json.dumps({"model": "mock", "messages": [*HELLO, write_message(message), *results]}).encode()
    [second_turn] = requests.read(requests.ChatBody, raw_body).build_requests(mock.to_spec())
    client.complete(second_turn)
    assert [call.get("extra_content") for call in mock.requests[-1]["messages"][1]["tool_calls"]] == [SIGNATURE, None]


def test_another_models_call_gets_the_placeholder_signature(mock):
    error = make_gemini_error("Function call is missing a thought_signature in functionCall parts.")
    mock.set_script(refuse=lambda body: "extra_content" not in body["messages"][1]["tool_calls"][0] and error)
    call = {"type": "function", "function": {"name": "weather", "arguments": {}}}
    prompt = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    assert complete(mock, prompt).text


def test_a_refusal_is_an_error_of_that_prompt_and_not_an_empty_answer(mock):
    mock.set_script(refuse=lambda body: make_stream({"refusal": "I cannot"}, {"refusal": " help."}))
    with pytest.raises(Filtered, match="I cannot help"):
        complete(mock)


@pytest.mark.parametrize(
    "response",
    [
        make_gemini_error("The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."),
        make_error_response(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        make_error_response(400, "input length and `max_tokens` exceed context limit: 199000 + 4096 > 200000"),
        make_error_response(413, "Request exceeds the maximum allowed number of bytes."),
    ],
)
def test_context_errors_are_recognized(mock, response):
    mock.set_script(refuse=lambda body: response)
    with pytest.raises(ContextFull, match=r"could not answer: [\w ]"):
        complete(mock)


def test_a_403_gives_the_servers_reason_without_the_key(mock):
    mock.set_script(status=403, message="Key sk-secret has no access to this region.")
    with pytest.raises(Unavailable, match=r"forbidden\. Key \[key\] has no access to this region"):
        complete(mock)


@pytest.mark.parametrize("status", [500, 502, 529])
def test_server_errors_are_retried_a_limited_number_of_times(mock, status):
    mock.set_script(refuse=lambda body: len(mock.requests) <= 4 and make_error_response(status, "Overloaded"))
    assert complete(mock, priority="background").text
    mock.requests.clear()
    with pytest.raises(Unavailable, match="Overloaded"):
        complete(mock, priority="chat")
    assert len(mock.requests) == 3
