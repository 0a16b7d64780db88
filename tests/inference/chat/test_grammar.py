"""Replies drawn at random from a request's grammar are valid, in every family's syntax."""

import json
from itertools import count
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from inference.errors import Busy, Refused
from inference.llm import constraints
from inference.llm.chat_format import ChatFormat
from inference.llm.sequences import GenerationSequence
from inference.llm.text_backend import TextBackend
from inference.messages import make_assistant_message
from inference.protocol import Delta, Generate, Sampling
from inference.wire import chat as wire
from inference.wire import requests
from tests.support.fake_backend import make_spec
from tests.support.templates import FAMILIES, make_family_tokenizer, make_tool_call

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z ]+$", "maxLength": 6},
        "unit": {"$ref": "#/$defs/Unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "$defs": {"Unit": {"type": "string", "enum": ["C", "F"]}},
    "required": ["days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "forecast_all"}},
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
USER_MESSAGES = [{"role": "user", "content": "Where?"}]


@pytest.fixture(scope="module", params=FAMILIES)
def backend(request):
    return TextBackend(ChatFormat(make_family_tokenizer(request.param)), 8192)


def prepare(backend, **options):
    return backend.prepare(
        Generate(model=make_spec(), prompt=USER_MESSAGES, sampling=Sampling(max_tokens=600), **options)
    )


def sample_random_reply(prepared, seed):
    """The reply of a model that knows nothing, and the steps that it took."""
    random, vocabulary, steps = np.random.default_rng(seed), len(prepared.chat.tokenizer), 0
    sequence = GenerationSequence(
        prepared.prompt, prepared.sampling, random, prepared.stop_ids, 8192, constraint=prepared.constraint.copy()
    )
    logits = np.zeros(vocabulary, np.float32)
    logits[list(prepared.chat.control_tokens.values())] = 3
    while not sequence.done:
        sequence.consume_output(logits)
        steps += 1
    reply = prepared.create_reply_stream(0)
    *deltas, finish = [
        event for token in sequence.tokens[len(prepared.prompt) :] for event in reply.add(token)
    ] + reply.finish_at_limit()
    assert all(isinstance(delta, Delta) for delta in deltas)
    return "".join(delta.text for delta in deltas), finish, steps


def is_accepted(prepared, message):
    constraint = prepared.constraint.copy()
    for token in prepared.chat.encode_response(USER_MESSAGES, message, options=prepared.options):
        if token not in constraint.compute_allowed_tokens(len(prepared.chat.tokenizer)):
            return False
        constraint.advance(token)
    return True


@pytest.mark.parametrize("thinking", [None, False])
def test_an_answer_is_valid_and_forced_tokens_take_no_step(backend, thinking):
    prepared = prepare(backend, response_format=FORMAT, thinking=thinking)
    replies = [sample_random_reply(prepared, seed) for seed in range(4)]
    for text, finish, steps in replies:
        if finish.complete:
            jsonschema.validate(json.loads(text), SCHEMA)
            assert steps <= finish.completion_tokens - len('{"days": }')
    assert any(finish.complete for _, finish, _ in replies)


def test_a_required_call_is_valid(backend):
    prepared = prepare(backend, tools=TOOLS, tool_choice="required", thinking=False)
    replies = [sample_random_reply(prepared, seed) for seed in range(8)]
    for text, finish, _ in replies:
        if finish.complete:
            assert (text, finish.reason) == ("", "tool_calls")
            for tool_call in finish.tool_calls:
                schema = SCHEMA if tool_call["function"]["name"] == "forecast" else {"maxProperties": 0}
                jsonschema.validate(tool_call["function"]["arguments"], schema)
    assert any(finish.complete for _, finish, _ in replies)


@pytest.mark.parametrize("name", ["forecast", "forecast_all"])
def test_a_named_tool_is_called_once(backend, name):
    choice = {"type": "function", "function": {"name": name}}
    _, finish, _ = sample_random_reply(prepare(backend, tools=TOOLS, tool_choice=choice, thinking=False), 0)
    assert [tool_call["function"]["name"] for tool_call in finish.tool_calls] == [name]


def test_parameters_can_be_a_reference(backend):
    parameters = {"$ref": "#/$defs/Root", "$defs": SCHEMA["$defs"] | {"Root": SCHEMA}}
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": parameters}}]
    prepared = prepare(backend, tools=tools, tool_choice="required", parallel_tool_calls=False, thinking=False)
    [tool_call] = sample_random_reply(prepared, 0)[1].tool_calls
    jsonschema.validate(tool_call["function"]["arguments"], SCHEMA)


def test_strict_tools_leave_the_choice_to_the_model(backend):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    prepared = prepare(backend, tools=strict, thinking=True)
    assert is_accepted(prepared, make_assistant_message("It rains.", "Easy."))
    if "[TOOL_CALLS] [" not in backend.chat.template.replace("S][", "S] ["):  # These add an id, which is not asked for.
        assert is_accepted(prepared, make_assistant_message("", "I must look.", [make_tool_call("forecast", days=3)]))
    assert not is_accepted(prepared, make_assistant_message("", "I must look.", [make_tool_call("forecast", days=30)]))


@pytest.mark.parametrize("schema", [{"type": "thing"}, {"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}])
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    backend = TextBackend(ChatFormat(make_family_tokenizer("smollm2")), 8192)
    with pytest.raises(Refused, match="cannot be enforced"):
        prepare(backend, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def prepare_from_request_body(schema):
    formatted = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = json.dumps({"model": "m", "messages": USER_MESSAGES, "response_format": formatted})
    [request] = requests.read(requests.ChatBody, body).build_requests(make_spec())
    return TextBackend(ChatFormat(make_family_tokenizer("smollm2")), 8192).prepare(request)


def build_reference_chain(length, around):
    links = {str(i): around({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("depth", "around"),
    [(3, lambda link: link), (4, lambda link: {"items": link}), (5, lambda link: {"anyOf": [link, {"const": 1}]})],
)
def test_the_longest_chain_of_references_compiles_and_a_longer_one_is_refused(depth, around):
    """Some thousands of links overflow llguidance's stack."""
    length = (wire.MAX_REFERENCE_DEPTH - 1) // depth
    assert len(prepare_from_request_body(build_reference_chain(length, around)).constraint.compute_allowed_tokens(256))
    with pytest.raises(Refused, match="references can nest"):
        prepare_from_request_body(build_reference_chain(length + 1, around))


def test_the_most_optional_properties_compile_and_more_are_refused():
    properties = {str(i): {"type": "null"} for i in range(wire.MAX_SCHEMA_PROPERTIES)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    text, finish, _ = sample_random_reply(prepare_from_request_body(schema), 0)
    assert finish.complete
    jsonschema.validate(json.loads(text), schema)
    with pytest.raises(Refused, match="1,001 properties"):
        prepare_from_request_body({"allOf": [schema, {"required": ["more"]}]})


def test_a_long_constant_is_forced_a_piece_at_a_time():
    text, _, steps = sample_random_reply(prepare_from_request_body({"const": "é" * 250}), 0)
    assert (json.loads(text), steps) == ("é" * 250, 3)


def test_slow_grammars_use_up_their_owners_budget_alone(monkeypatch):
    backend = TextBackend(ChatFormat(make_family_tokenizer("smollm2")), 8192)
    with monkeypatch.context() as patch:
        patch.setattr(constraints, "time", SimpleNamespace(monotonic=lambda: 0, thread_time=count(0, 0.2).__next__))
        slow = prepare(backend, response_format=FORMAT, owner="a")
        with pytest.raises(Busy, match="too long to enforce"):
            sample_random_reply(slow, 0)
        assert len(prepare(backend, response_format=FORMAT, owner="b").constraint.compute_allowed_tokens(256))
    assert sample_random_reply(slow, 0)[1].complete
