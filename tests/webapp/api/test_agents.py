"""The openai SDK and LangChain, against the real engine and a tiny model that has learned Qwen3's format by heart."""

import base64
import json

import numpy as np
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from tests.support.agent import ASK, HELLO, TOOLS, Forecast
from tests.support.templates import make_family_tokenizer
from webapp.catalog.actions import register

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def api(agent_client):
    return agent_client


@pytest.fixture
def langchain(api, agent_servers):
    return ChatOpenAI(model="agent", base_url=agent_servers.web, api_key=api.api_key, max_retries=0)


def create(api, *messages, **options):
    """With no sampling values, so that the model's own make it greedy."""
    return api.chat.completions.create(model="agent", messages=messages, **options).choices[0]


def test_a_streamed_tool_loop_with_parallel_calls_and_the_thought_apart(api):
    messages, reasons = [ASK], []
    while "stop" not in reasons:
        with api.chat.completions.stream(model="agent", messages=messages, tools=TOOLS) as stream:
            [choice] = stream.get_final_completion().choices
        reasons.append(choice.finish_reason)
        messages.append(choice.message)
        for item in choice.message.tool_calls or ():
            weather = {"Oslo": "snow", "Rome": "sun"}[json.loads(item.function.arguments)["city"]]
            messages.append({"role": "tool", "tool_call_id": item.id, "content": weather})
        assert len(reasons) <= 2
    assert reasons == ["tool_calls", "stop"]
    assert (messages[1].reasoning_content, len({item.id for item in messages[1].tool_calls})) == ("Ask twice.", 2)
    assert (messages[-1].reasoning_content, messages[-1].content) == ("Enough.", "Both known.")


def test_the_choice_of_tools_is_obeyed(api):
    item = create(api, ASK, tools=TOOLS, parallel_tool_calls=False).message
    assert (item.content, len(item.tool_calls)) == (None, 1)
    assert create(api, ASK, tools=TOOLS, tool_choice="none", max_tokens=60).message.tool_calls is None
    named = {"type": "function", "function": {"name": "sky"}}
    [forced] = create(api, HELLO, tools=TOOLS, tool_choice=named, reasoning_effort="none").message.tool_calls
    assert json.loads(forced.function.arguments)["city"] in ("Oslo", "Rome")


def test_stop_strings_and_log_probabilities_are_about_the_answer(api):
    choice = create(api, HELLO, stop=["greeting", "!"], logprobs=True)
    assert (choice.message.reasoning_content, choice.message.content) == ("A greeting.", "Hi")
    assert [token.token for token in choice.logprobs.content] == ["H", "i"]


def test_a_thought_that_was_cut_off_can_be_continued(api):
    cut = create(api, HELLO, max_tokens=4)
    assert (cut.finish_reason, cut.message.content, cut.message.reasoning_content) == ("length", "", "A ")
    continuation = create(api, HELLO, cut.message, extra_body={"continue_final_message": True}).message
    assert (continuation.reasoning_content, continuation.content) == ("greeting.", "Hi!")


def test_template_variables_switch_thinking_off_but_cannot_replace_the_template(api):
    parameters = {"model": "agent", "messages": [HELLO], "max_tokens": 1}
    on, off = (
        api.chat.completions.create(**parameters, extra_body={"chat_template_kwargs": {"enable_thinking": value}}).usage
        for value in (True, False)
    )
    assert off.prompt_tokens - on.prompt_tokens == len(make_family_tokenizer("qwen3").encode("<think>\n\n</think>\n\n"))
    for name in "chat_template", "messages", "tokenize", "bos_token":
        with pytest.raises(openai.BadRequestError, match=f"cannot set '{name}'"):
            create(api, HELLO, extra_body={"chat_template_kwargs": {name: "{{ 1 }}"}})


def test_structured_output_follows_the_thought(api):
    parameters = {"model": "agent", "messages": [HELLO], "response_format": Forecast, "seed": 1}
    message = api.chat.completions.parse(**parameters).choices[0].message
    assert (message.reasoning_content, type(message.parsed)) == ("A greeting.", Forecast)
    wild = {"n": 8, "temperature": 5, "reasoning_effort": "none", "extra_body": {"top_k": 0}}
    forced, computed = (
        api.chat.completions.parse(**parameters, **wild, logprobs=item).choices for item in (False, True)
    )
    assert len({choice.message.content for choice in forced}) > 1
    assert [choice.message.parsed for choice in forced] == [choice.message.parsed for choice in computed]
    begun = create(api, HELLO, response_format={"type": "json_object"}, max_tokens=30, reasoning_effort="none")
    assert begun.message.content.startswith("{")


def test_logit_bias_names_the_models_tokens(api):
    [x] = make_family_tokenizer("qwen3").encode("x")
    assert create(api, HELLO, logit_bias={x: 100}, max_tokens=3).message.content == "xxx"
    with pytest.raises(openai.BadRequestError, match="token 99999"):
        create(api, HELLO, logit_bias={99999: 1})


def test_langchain_binds_tools_and_gets_structured_output(langchain):
    agent, question = langchain.bind_tools(TOOLS), HumanMessage(ASK["content"])
    reply = agent.invoke([question])
    assert [item["args"] for item in reply.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [ToolMessage("sun", tool_call_id=item["id"]) for item in reply.tool_calls]
    assert agent.invoke([question, reply, *results], max_tokens=1).response_metadata["finish_reason"] == "length"
    direct = langchain.model_copy(update={"reasoning_effort": "none"})
    for method in "json_schema", "function_calling":
        assert isinstance(direct.with_structured_output(Forecast, method=method).invoke("Hello"), Forecast)


def test_embeddings(api, agent_servers):
    answer = api.embeddings.create(model="bert", input=["the cat", "a dog sat", "the cat"])
    vectors = np.array([item.embedding for item in answer.data])
    assert (vectors.shape, answer.usage.prompt_tokens) == ((3, 32), 13)
    assert vectors[0] @ vectors[2] == pytest.approx(1) != vectors[0] @ vectors[1]
    packed = api.embeddings.create(model="bert", input="the cat", encoding_format="base64").data[0].embedding
    assert np.frombuffer(base64.b64decode(packed), "<f4") == pytest.approx(vectors[0], abs=1e-5)
    langchain_embeddings = OpenAIEmbeddings(
        model="bert", base_url=agent_servers.web, api_key=api.api_key, check_embedding_ctx_length=False
    )
    assert langchain_embeddings.embed_query("the cat") == pytest.approx(vectors[0], abs=1e-5)
    register("remote", "endpoint", published=True, location=agent_servers.web, remote_name="bert", api_key=api.api_key)
    assert api.embeddings.create(model="remote", input="the cat").data[0].embedding == pytest.approx(
        vectors[0], abs=1e-5
    )
    faults = [
        ({"model": "agent"}, "no embeddings"),
        ({"input": [[1]]}, "not token ids"),
        ({"dimensions": 8}, "have 32"),
    ]
    for options, words in [*faults, ({"input": "cat " * 99}, "reads 40 at most")]:
        with pytest.raises(openai.BadRequestError, match=words):
            api.embeddings.create(**{"model": "bert", "input": "a"} | options)
