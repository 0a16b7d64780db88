"""The official client against the real web application and engine server, with a backend that repeats its prompt."""

from types import SimpleNamespace

import httpx
import openai
import pytest

from inference.server import create_app
from tests.support import fake_backend
from tests.support.fake_backend import log, proceed
from tests.support.servers import serve_app, wait_until
from webapp.accounts import keys
from webapp.api import actions, callers, streaming
from webapp.catalog.actions import register

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(scope="module")
def servers():
    from webapp.asgi import application

    with serve_app(create_app("secret", 2**30, fake_backend.BACKENDS)) as engine, serve_app(application) as web:
        yield SimpleNamespace(engine=engine, web=web + "/v1")


@pytest.fixture
def api(servers, users, settings):
    settings.ENGINE_URLS, settings.ENGINE_SECRET = [servers.engine], "secret"
    register("parrot", "causal", location="parrot:1", published=True)
    log.clear()
    proceed.clear()
    with openai.OpenAI(base_url=servers.web, api_key=keys.create(users.user, "test"), max_retries=0) as client:
        yield client
    proceed.set()


def send_chat(api, text="a b c", model="parrot", **more):
    return api.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **more)


def get_last_request():
    return [request for what, request in log if what == "generate"][-1]


def test_models_lists_what_the_key_may_use(api, users):
    register("team/model", "causal", location="t:1", published=True)
    register("draft", "causal", location="d:1")
    register("old", "causal", location="o:1", published=True, archived=True)
    register("scorer", "reward", location="s:1", published=True)
    assert [model.id for model in api.models.list()] == ["parrot", "team/model"]
    assert api.models.retrieve("team/model").object == "model"
    with pytest.raises(openai.NotFoundError) as caught:
        send_chat(api, model="draft")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="does not write"):
        send_chat(api, model="scorer")
    assert send_chat(api.with_options(api_key=keys.create(users.admin, "test")), model="draft").model == "draft"


def test_a_chat_completion(api):
    answer = send_chat(api, "é b c", n=2, max_completion_tokens=2, seed=7, stop="x", logprobs=True, top_logprobs=3)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert [(choice.index, choice.message.content, choice.finish_reason) for choice in answer.choices] == [
        (0, " é b", "length"),
        (1, " é b", "length"),
    ]
    assert answer.usage.to_dict() == {"prompt_tokens": 7, "completion_tokens": 4, "total_tokens": 11}
    token = answer.choices[0].logprobs.content[0]
    assert (token.token, bytes(token.bytes).decode()) == (" é", " é")
    assert [other.logprob for other in token.top_logprobs] == [-0.25, -3, -9999]
    assert (
        get_last_request().sampling.seed,
        get_last_request().sampling.stop,
        get_last_request().sampling.apply_defaults().temperature,
    ) == (7, ("x",), 1)


def test_a_streamed_chat_completion(api):
    *chunks, last = send_chat(api, stream=True, n=2, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert len({chunk.id for chunk in chunks}) == 1
    for index in 0, 1:
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert [choice.delta.role for choice in choices] == ["assistant", None, None, None]
        assert [choice.delta.content for choice in choices] == [" a", " b", " c", None]
        assert choices[-1].finish_reason == "stop"


def test_a_reply_can_be_sent_back_as_the_stream_helper_built_it(api):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    with api.chat.completions.stream(model="parrot", messages=messages) as stream:
        reply = stream.get_final_completion().choices[0].message
    api.chat.completions.create(model="parrot", messages=[*messages, reply.model_dump()])
    assert get_last_request().prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": " a b"},
    ]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions(api):
    answer = api.completions.create(model="parrot", prompt=["a bb", "c"], n=2, logprobs=3)
    assert [choice.text for choice in answer.choices] == [" a bb", " a bb", " c", " c"]
    assert answer.choices[0].logprobs.to_dict() == {
        "tokens": [" a", " bb"],
        "token_logprobs": [-0.25, -0.25],
        "top_logprobs": [{" a": -0.25, "?": -3}, {" bb": -0.25, "?": -3}],
        "text_offset": [0, 2],
    }
    assert answer.usage.prompt_tokens == 14
    stream = api.completions.create(model="parrot", prompt="a b", stream=True, logprobs=0)
    chunks = [chunk.choices[0] for chunk in stream]
    assert [(choice.text, choice.finish_reason) for choice in chunks] == [(" a", None), (" b", None), ("", "stop")]
    assert chunks[1].logprobs.text_offset == [2]


def test_parameters_that_would_change_the_answer_are_refused(api):
    refused = {
        "functions": [{"name": "f"}],
        "modalities": ["audio"],
        "top_logprobs": 2,
        "unheard_of": 1,
        "whetstone": {"model": fake_backend.make_spec().model_dump()},
    }
    for name, value in refused.items():
        with pytest.raises(openai.BadRequestError) as caught:
            send_chat(api, extra_body={name: value})
        assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")
    assert not log
    harmless = {"frequency_penalty": 0.0, "tools": [], "response_format": {"type": "text"}, "user": "u", "stop": None}
    assert send_chat(api, extra_body=harmless).choices[0].message.content == " a b c"


def test_bad_bodies_name_their_fault(api, servers):
    start = b'{"model": "parrot", "messages": [{"role": "user", "content": "a"}], '
    faults = {
        b"": "JSON",
        b"[]": "one JSON object",
        b"[" * 100_000: "JSON",
        b"\xff": "JSON",
        b'{"messages": [{"role": "user", "content": "a"}]}': "'model'",
        b'{"model": "parrot", "messages": []}': "'messages'",
        b'{"model": "parrot", "messages": [{"role": "robot", "content": "a"}]}': "'messages.0.role'",
        b'{"model": "parrot", "messages": [{"role": "user", "content": null}]}': "'messages.0.content'",
        b'{"model": "parrot", "messages": [{"role": "user", "content": "\\ud800"}]}': "JSON",
        b'{"model": "parrot", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}': "only text",
        start + b'"temperature": NaN}': "'temperature'",
        start + b'"n": 65}': "'n'",
        start + b'"max_tokens": 0}': "'max_tokens'",
        start + b'"seed": 1e40}': "'seed'",
    }
    with httpx.Client(base_url=servers.web, headers={"Authorization": f"Bearer {api.api_key}"}, timeout=60) as http:
        for body, words in faults.items():
            response = http.post("/chat/completions", content=body)
            assert response.status_code == 400, body[:100]
            assert words in response.json()["error"]["message"]
        assert http.get("/completions").status_code == 405
        assert http.post("/moderations").json()["error"]["type"] == "invalid_request_error"


def test_a_refusal_has_its_status_before_the_first_token_and_is_an_event_after(api):
    with pytest.raises(openai.BadRequestError) as caught:
        send_chat(api, "full", stream=True)
    assert caught.value.code == "context_length_exceeded"
    stream = send_chat(api, "a crash", stream=True)
    assert next(stream).choices[0].delta.content == " a"
    with pytest.raises(openai.APIError, match="out of order"):
        next(stream)


def test_a_stream_pings_while_the_first_token_is_slow(api, monkeypatch):
    monkeypatch.setattr(streaming, "PING_SECONDS", 0.01)
    stream = send_chat(api, "wait", stream=True)
    assert stream.response.headers["X-Accel-Buffering"] == "no"
    proceed.set()
    assert [chunk.choices[0].delta.content for chunk in stream] == [" wait", None]


def test_hanging_up_cancels_the_model_and_frees_the_slot(api, monkeypatch):
    monkeypatch.setattr(actions.SAMPLES, "limit", 2)
    with send_chat(api, "a wait", stream=True, n=2) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError, match="at most 2 answers"):
            send_chat(api)
    wait_until(lambda: ("cancel", "parrot") in log and not any(actions.SAMPLES.used.values()))
    with pytest.raises(openai.APITimeoutError):
        send_chat(api, "wait", timeout=0.3)
    wait_until(lambda: not any(actions.SAMPLES.used.values()))


def test_one_persons_unfinished_requests_hold_a_bounded_number_of_bytes(api, users, monkeypatch):
    monkeypatch.setattr(actions.BODY_BYTES, "limit", 1500)
    with send_chat(api, "a wait " + "x" * 1000, stream=True):
        with pytest.raises(openai.RateLimitError, match="over 1,500 bytes"):
            send_chat(api, "x" * 1000)
        send_chat(api.with_options(api_key=keys.create(users.other, "test")), "x" * 1000)
    wait_until(lambda: not any(actions.BODY_BYTES.used.values()))


def test_a_client_that_stops_reading_gives_up_its_slots(api, monkeypatch):
    monkeypatch.setattr(streaming, "STALL_SECONDS", 0.2)
    with send_chat(api, ("x" * 5000 + " ") * 60 + "wait", stream=True, n=64) as stream:
        wait_until(lambda: ("cancel", "parrot") in log and not any(actions.SAMPLES.used.values()))
        with pytest.raises(openai.APIError, match="was not read"):
            list(stream)


def test_log_probabilities_that_are_not_streamed_are_bounded(api, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="Stream it") as caught:
        send_chat(api, n=64, logprobs=True, top_logprobs=20)
    assert (caught.value.param, log) == ("top_logprobs", [])
    assert list(send_chat(api, n=64, logprobs=True, top_logprobs=20, stream=True))
    monkeypatch.setattr(actions.LOGPROBS, "limit", 4)
    with send_chat(api, "a b c wait", logprobs=True, max_tokens=4, stream=True, store=True):
        wait_until(lambda: sum(actions.LOGPROBS.used.values()) == 3)
        with pytest.raises(openai.RateLimitError, match="hold over 4"):
            send_chat(api, logprobs=True, max_tokens=3)
    wait_until(lambda: not any(actions.LOGPROBS.used.values()))


def test_a_request_names_its_owner_and_gets_the_models_system_prompt(api, users):
    register("pirate", "causal", location="parrot:1", published=True, system_prompt="Arr.")
    send_chat(api, model="pirate")
    assert (get_last_request().owner, get_last_request().prompt[0]) == (
        str(users.user.pk),
        {"role": "system", "content": "Arr."},
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a"}]
    api.chat.completions.create(model="pirate", messages=messages)
    assert get_last_request().prompt == messages


def test_schemas_and_tools_past_their_limits_are_refused(api):
    def build_format(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}

    def build_tools(*names):
        return [{"type": "function", "function": {"name": name}} for name in names]

    deep = {}
    for _ in range(70):
        deep = {"items": deep}
    faults = [
        (build_format(deep), "more than 64 levels"),
        (build_format({"enum": list(range(30_000))}), "limit is 100,000"),
        ({"tools": build_tools(*map(str, range(129)))}, "at most 128"),
        ({"tools": [{"type": "function", "function": {"name": "f", "description": "a" * 10**6}}]}, "1,000,000"),
        ({"tools": build_tools("f", "f")}, "same name"),
        ({"tools": build_tools("a b")}, "tools.0.function.name"),
        ({"tool_choice": "required"}, "'tools' is empty"),
        ({"tools": build_tools("f"), "tool_choice": build_tools("g")[0]}, "not among"),
    ]
    for options, words in faults:
        with pytest.raises(openai.BadRequestError, match=words):
            send_chat(api, **options)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":' * 300 + "1" + "}" * 300}}
    with pytest.raises(openai.BadRequestError, match="more than 64 levels"):
        api.chat.completions.create(model="parrot", messages=[{"role": "assistant", "tool_calls": [call]}])
    assert not log


def test_what_agents_ask_for_passes_through_to_another_server(api, mock_endpoint):
    register("remote", "endpoint", published=True, location=mock_endpoint.url, remote_name="mock")
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    parameters = {
        "messages": [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "call_1", "name": "f"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": True}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "object"}}},
        "reasoning_effort": "low",
        "logit_bias": {"5": 10},
        "frequency_penalty": 0.5,
        "presence_penalty": -1,
    }
    more = {"min_p": 0.1, "chat_template_kwargs": {"enable_thinking": False, "style": "dry"}}
    api.chat.completions.create(model="remote", **parameters, extra_body=more)
    assert {name: mock_endpoint.requests[-1][name] for name in parameters | more} == parameters | more


def test_only_a_live_key_of_a_live_account_is_let_in(api, servers, users, signed_in):
    session = {name: cookie.value for name, cookie in signed_in(users.admin).cookies.items()}
    assert httpx.get(servers.web + "/models", cookies=session, timeout=60).status_code == 401
    disabled = api.with_options(api_key=keys.create(users.other, "test"))
    users.other.is_active = False
    users.other.save()
    users.user.api_keys.all().delete()
    for client in api, disabled:
        with pytest.raises(openai.AuthenticationError) as caught:
            send_chat(client)
        assert caught.value.code == "invalid_api_key"


def test_the_rate_limit_is_stated_and_is_per_person(api, users, monkeypatch):
    monkeypatch.setattr(callers, "REQUESTS_PER_MINUTE", 2)
    assert api.models.with_raw_response.list().headers["X-RateLimit-Remaining-Requests"] == "1"
    send_chat(api)
    with pytest.raises(openai.RateLimitError) as caught:
        send_chat(api.with_options(api_key=keys.create(users.user, "second")))
    assert 0 < int(caught.value.response.headers["Retry-After"]) <= 60
    send_chat(api.with_options(api_key=keys.create(users.other, "test")))


def test_another_server_behind_the_api(api, mock_endpoint):
    fields = {"location": mock_endpoint.url, "remote_name": "mock", "info": {"logprobs": False}}
    register("remote", "endpoint", published=True, **fields)
    answer = send_chat(api, model="remote", n=2)
    assert (answer.model, [choice.message.content for choice in answer.choices]) == (
        "remote",
        ["Hello from the mock."] * 2,
    )
    with pytest.raises(openai.BadRequestError, match="no log-probabilities"):
        send_chat(api, model="remote", logprobs=True)
    mock_endpoint.set_script(status=429)
    with pytest.raises(openai.RateLimitError, match="is busy"):
        send_chat(api, model="remote", stream=True)


def test_a_dead_engine_is_a_503(api, settings):
    with serve_app(create_app("secret", 1)) as gone:
        settings.ENGINE_URLS = [gone]
    with pytest.raises(openai.InternalServerError, match="The engine cannot be reached") as caught:
        send_chat(api)
    assert caught.value.status_code == 503
