"""Anthropic's Messages API through the anthropic SDK, against the real engine."""

import anthropic
import pytest

from tests.support.agent import ASK, HELLO, PARAMETERS, Forecast
from webapp.catalog.actions import register

TOOLS = [{"name": "sky", "description": "Weather", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
WEATHER = {"Oslo": "snow", "Rome": "sun"}


@pytest.fixture
def client(agent_client, web):
    with anthropic.Anthropic(base_url=web, api_key=agent_client.api_key, max_retries=0) as client:
        yield client


def test_a_streamed_tool_loop_with_thinking(client):
    request = {"model": "agent", "max_tokens": 500, "tools": TOOLS}
    with client.messages.stream(**request, messages=[ASK]) as stream:
        first = stream.get_final_message()
    thinking, *calls = first.content
    assert (first.stop_reason, thinking.thinking) == ("tool_use", "Ask twice.")
    counted = client.messages.count_tokens(model="agent", tools=TOOLS, messages=[ASK])
    assert first.usage.input_tokens == counted.input_tokens > 0
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER[call.input["city"]]} for call in calls
    ]
    history = [ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    raw = client.messages.with_raw_response.create(**request, messages=history)
    second = anthropic.types.Message.model_validate(raw.json())
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Both known.")


def test_structured_output_a_forced_tool_and_the_token_limit(client):
    request = {"model": "agent", "max_tokens": 500, "messages": [HELLO], "thinking": {"type": "disabled"}}
    output_config = {"format": {"type": "json_schema", "schema": Forecast.model_json_schema()}}
    assert Forecast.model_validate_json(client.messages.create(**request, output_config=output_config).content[0].text)
    forced = client.messages.create(**request, tools=TOOLS, tool_choice={"type": "tool", "name": "sky"})
    assert [block.name for block in forced.content] == ["sky"]
    assert client.messages.create(model="agent", max_tokens=2, messages=[HELLO]).stop_reason == "max_tokens"


def test_the_system_prompt_and_stop_sequences_reach_the_model(client, mock_endpoint):
    register("hosted", "endpoint", location=mock_endpoint.url, remote_name="mock", published=True)
    system = [{"type": "text", "text": "Be brief."}]
    reply = client.messages.create(
        model="hosted", max_tokens=9, system=system, messages=[HELLO], stop_sequences=[" the"]
    )
    assert (reply.model, reply.content[0].text) == ("hosted", "Hello from")
    assert mock_endpoint.requests[-1]["messages"] == [{"role": "system", "content": "Be brief."}, HELLO]


def test_errors_have_anthropics_shape(client, mock_endpoint):
    register("hosted", "endpoint", location=mock_endpoint.url, remote_name="mock", published=True)
    request = {"model": "hosted", "max_tokens": 9, "messages": [HELLO]}
    image = {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "x"}}]}
    cases = [
        ("authentication_error", client.with_options(api_key="wk-wrong"), {}),
        ("not_found_error", client, {"model": "absent"}),
        ("invalid_request_error", client, {"messages": [image]}),
        ("invalid_request_error", client, {"tool_choice": {"type": "any"}}),
    ]
    for error_type, sender, change in cases:
        with pytest.raises(anthropic.APIStatusError) as raised:
            sender.messages.create(**request | change)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", error_type)
    mock_endpoint.set_script(fault="error", message="Overheated.")
    with pytest.raises(anthropic.APIStatusError, match="Overheated"):
        list(client.messages.create(**request, stream=True))
