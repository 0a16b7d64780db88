"""The Responses API through the openai SDK and openai-agents, against the real engine."""

import json

import openai
import pytest
from openai.types.responses import Response

from tests.support.agent import ASK, PARAMETERS, Forecast
from webapp.api.models import StoredCompletion
from webapp.api.records import to_record
from webapp.catalog.actions import register

TOOLS = [{"type": "function", "name": "sky", "description": "Weather", "parameters": PARAMETERS}]
WEATHER = {"Oslo": "snow", "Rome": "sun"}


def answer_calls(response):
    calls = [item for item in response.output if item.type == "function_call"]
    outputs = {call.call_id: WEATHER[json.loads(call.arguments)["city"]] for call in calls}
    return [{"type": "function_call_output", "call_id": key, "output": value} for key, value in outputs.items()]


def test_a_streamed_tool_loop_continues_from_a_stored_response(agent_client):
    responses = agent_client.responses
    with responses.stream(model="agent", input=[ASK], tools=TOOLS, store=True) as stream:
        numbers = [event.sequence_number for event in stream]
        first = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    assert first.output[0].content[0].text == "Ask twice."
    assert [item.id for item in responses.retrieve(first.id).output] == [item.id for item in first.output]
    raw = responses.with_raw_response.create(
        model="agent", input=answer_calls(first), tools=TOOLS, previous_response_id=first.id
    )
    assert Response.model_validate_json(raw.text).output_text == "Both known."
    assert len(to_record(StoredCompletion.objects.get()).responses[0].tool_calls) == 2
    responses.delete(first.id)
    assert not StoredCompletion.objects.exists()


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_runs_a_tool_loop(agent_client, streamed):
    import agents

    async def get_weather(context, arguments):
        return WEATHER[json.loads(arguments)["city"]]

    tool = agents.FunctionTool("sky", "Weather", PARAMETERS, get_weather, strict_json_schema=False)
    async with openai.AsyncOpenAI(base_url=agent_client.base_url, api_key=agent_client.api_key) as client:
        agent = agents.Agent("forecaster", model=agents.OpenAIResponsesModel("agent", client), tools=[tool])
        config = agents.RunConfig(tracing_disabled=True)
        if streamed:
            result = agents.Runner.run_streamed(agent, ASK["content"], run_config=config)
            assert len([event async for event in result.stream_events()]) > 10
        else:
            result = await agents.Runner.run(agent, ASK["content"], run_config=config)
    assert result.final_output == "Both known."


def test_structured_output_and_the_token_limit(agent_client):
    responses = agent_client.responses
    parsed = responses.parse(model="agent", input="Hello", text_format=Forecast, reasoning={"effort": "none"})
    assert isinstance(parsed.output_parsed, Forecast)
    truncated = responses.create(model="agent", input="Hello", max_output_tokens=3)
    assert (truncated.status, truncated.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert truncated.usage.output_tokens == 3


def test_only_a_stored_response_of_the_same_user_can_be_continued(sdk, mock_endpoint):
    register("hosted", "endpoint", location=mock_endpoint.url, remote_name="mock", published=True)
    unstored = sdk.user.responses.create(model="hosted", input="One")
    stored = sdk.user.responses.create(model="hosted", input="One", instructions="Be brief.", store=True)
    for client, previous in (sdk.user, unstored), (sdk.other, stored):
        with pytest.raises(openai.NotFoundError, match="'store' set to true"):
            client.responses.create(model="hosted", input="Two", previous_response_id=previous.id)
    sdk.user.responses.create(model="hosted", input="Two", previous_response_id=stored.id)
    contents = [message["content"] for message in mock_endpoint.requests[-1]["messages"]]
    assert contents == ["One", "Hello from the mock.", "Two"]


def test_errors_name_the_parameter_and_end_a_stream(sdk, mock_endpoint):
    register("hosted", "endpoint", location=mock_endpoint.url, remote_name="mock", published=True)
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]
    cases = {
        "tools.0": {"tools": [{"type": "web_search"}]},
        "background": {"background": True},
        "input.0": {"input": image},
    }
    for parameter, options in cases.items():
        with pytest.raises(openai.BadRequestError, match=parameter):
            sdk.user.responses.create(**{"model": "hosted", "input": "x"} | options)
    mock_endpoint.set_script(fault="error", message="Overheated.")
    with pytest.raises(openai.APIError, match="Overheated"):
        list(sdk.user.responses.create(model="hosted", input="x", stream=True))
