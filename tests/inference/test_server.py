"""The client against the engine's server, over real sockets."""

import asyncio
import math
import socket
from contextlib import aclosing

import httpx
import pytest

from inference import client as client_module
from inference import model_cache, server
from inference.client import Client
from inference.errors import Busy, ContextFull, NotFound, Refused, Unavailable, Unsupported
from inference.protocol import (
    Continuation,
    Delta,
    Describe,
    Finish,
    Generate,
    ModelSource,
    RewardRequest,
    Sampling,
    Score,
    Token,
)
from inference.streams import collect
from inference.wire.replies import ChunkReader
from tests.support import fake_backend
from tests.support.fake_backend import log, make_spec, proceed
from tests.support.servers import serve_app, wait_until


@pytest.fixture
def url():
    log.clear()
    proceed.clear()
    with serve_app(server.create_app("secret", 100 * 2**20, fake_backend.BACKENDS)) as url:
        yield url
        proceed.set()


@pytest.fixture
def engine(url):
    return Client([url], "secret")


@pytest.fixture
def dead_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def get_cached_models(engine):
    return {model["name"]: model["requests"] for model in engine.get_status()[0]["models"]}


@pytest.mark.parametrize("chat", [True, False])
def test_a_request_and_its_events_cross_the_wire_unchanged(engine, chat):
    request = Generate(
        model=make_spec(adapter=ModelSource(location="a", files={"f": "u"}), quantize="int8"),
        prompt=[{"role": "system", "content": ""}, {"role": "assistant", "content": "é 🙂 c"}] if chat else "é 🙂 c",
        sampling=Sampling(temperature=0, top_k=3, top_p=0.5, repetition_penalty=1.2, seed=0, max_tokens=2, stop=("x",)),
        n=2,
        logprobs=3,
        continue_last=chat,
        truncate=True,
        priority="background",
    )
    first, second = engine.complete(request)
    assert [seen.model_dump() for what, seen in log if what == "generate"] == [request.model_dump()]
    assert first.text == second.text == " é 🙂"
    assert second.tokens[1] == Token(" 🙂", -0.25, [(" 🙂", -0.25), ("?", -3.0), ("?", -math.inf)], 3)
    assert second.finish == Finish(1, "length", 7, 2, 2)


def test_a_tool_crosses_the_wire_with_its_keys_in_order(engine):
    tools = [{"function": {"parameters": {"b": 1, "a": 2}, "return": {}, "name": "f"}, "type": "function"}]
    engine.complete(Generate(model=make_spec(), prompt=[{"role": "user", "content": "a"}], tools=tools))
    assert [str(seen.tools) for what, seen in log if what == "generate"] == [str(tools)]


def test_queries_give_typed_replies_with_infinities(engine):
    assert engine.query(Describe(model=make_spec())).context_length == 64
    long = "x\n" * 500_000
    [scored] = engine.query(Score(model=make_spec(), items=[Continuation(text=long)]))
    assert scored.logprob == -math.inf
    assert scored.tokens == [Token(long, -math.inf, [("a", -1.0)])]
    with pytest.raises(Unsupported, match="rate"):
        engine.query(RewardRequest(model=make_spec(), items=[]))


def test_refusals_keep_their_kind_and_words(engine):
    with pytest.raises(ContextFull, match=r"^The context is full\.$"):
        engine.complete(Generate(model=make_spec(), prompt="full"))
    with pytest.raises(NotFound, match="no such model"):
        engine.query(Describe(model=make_spec("missing")))
    with pytest.raises(Unavailable, match="out of order"):
        engine.complete(Generate(model=make_spec(), prompt="a crash"))
    assert get_cached_models(engine) == {"model": 0}


def test_only_health_is_open_without_the_secret(url):
    assert httpx.get(url + "/healthz").status_code == 200
    assert httpx.get(url + "/v1/status").status_code == 401
    with pytest.raises(Unavailable, match="shared secret"):
        Client([url], "wrong").query(Describe(model=make_spec()))
    assert not log


def test_an_answer_that_is_not_streamed(url):
    body = {"model": "m", "prompt": ["a b", "c"], "n": 2, "whetstone": {"model": make_spec().model_dump()}}
    answer = httpx.post(url + "/v1/completions", json=body, headers={"Authorization": "Bearer secret"}).json()
    assert [choice["text"] for choice in answer["choices"]] == [" a b", " a b", " c", " c"]
    assert answer["usage"] == {"prompt_tokens": 14, "completion_tokens": 6, "total_tokens": 20}


async def test_closing_a_stream_cancels_it_in_the_engine(engine):
    async with aclosing(engine.stream(Generate(model=make_spec(), prompt="a wait"))) as events:
        assert (await anext(events)).text == " a"
    await asyncio.to_thread(wait_until, lambda: ("cancel", "model") in log)


async def test_a_slow_first_token_is_not_a_lost_connection(url, monkeypatch):
    monkeypatch.setattr(server, "PING_SECONDS", 0.02)
    monkeypatch.setattr(client_module, "ENGINE_TIMEOUT_SECONDS", 2)
    asyncio.get_running_loop().call_later(2.3, proceed.set)
    [completion] = await collect(Client([url], "secret").stream(Generate(model=make_spec(), prompt="wait")))
    assert completion.text == " wait"


async def test_250_streams_are_open_at_once_and_load_the_model_once(engine):
    streams = [engine.stream(Generate(model=make_spec(), prompt=f"a wait {i}")) for i in range(250)]
    await asyncio.gather(*map(anext, streams))
    proceed.set()
    answers = await asyncio.gather(*map(collect, streams))
    assert [completion.text for [completion] in answers] == [f" wait {i}" for i in range(250)]
    assert log.count(("load", "model")) == 1


def test_many_requests_come_back_in_order_and_leaving_cancels_the_rest(engine):
    answers = engine.complete_many(Generate(model=make_spec(), prompt=f"{i} " * (20 - i)) for i in range(20))
    assert [completion.text.split()[0] for [completion] in answers] == [str(i) for i in range(20)]
    answers = engine.complete_many([Generate(model=make_spec(), prompt=prompt) for prompt in ["a", "wait", "wait"]])
    next(answers)
    wait_until(lambda: get_cached_models(engine) == {"model": 2})
    answers.close()
    wait_until(lambda: log.count(("cancel", "model")) == 2)


def test_one_refusal_among_many_requests_can_stand_in_for_its_answer(engine):
    requests = [Generate(model=make_spec(), prompt=prompt, n=64, priority="chat") for prompt in ["a", "full", "b"]]
    first, refusal, last = engine.complete_many(requests, return_refusals=True)
    assert (first[63].text, type(refusal), last[0].text) == (" a", ContextFull, " b")
    with pytest.raises(ContextFull):
        list(engine.complete_many(requests))


def test_a_dead_engine_gives_one_clear_message(dead_url):
    engine = Client([dead_url], "secret")
    with pytest.raises(Unavailable, match="The engine cannot be reached"):
        engine.complete(Generate(model=make_spec(), prompt="a"))
    assert "cannot be reached" in engine.get_status()[0]["error"]
    assert engine.release(1) == 0


def test_models_spread_over_engines_and_fail_over(url, dead_url):
    both = Client([url, dead_url], "secret")
    specs = [make_spec(f"m{i}") for i in range(60)]
    assert {both.rank_engines(candidate)[0] for candidate in specs} == {url, dead_url}
    model = next(candidate for candidate in specs if both.rank_engines(candidate)[0] == dead_url)
    tuned = model.model_copy(update={"name": "tuned", "adapter": ModelSource(location="adapter")})
    assert Client([dead_url, url], "secret").rank_engines(tuned) == [dead_url, url]
    assert both.complete(Generate(model=model, prompt="a"))[0].text == " a"
    assert both.rank_engines(model) == [url, dead_url]


def test_the_longest_idle_model_is_evicted(engine):
    for name in "abac":
        engine.query(Describe(model=make_spec(name, 40)))
    assert log == [("load", "a"), ("load", "b"), ("close", "b"), ("load", "c")]
    assert engine.release(1) == 40 * 2**20
    assert list(get_cached_models(engine)) == ["c"]


def test_a_model_over_the_budget_is_refused_with_the_numbers(engine):
    with pytest.raises(Refused, match="needs about 101 MB of memory, and the engine has 100 MB"):
        engine.query(Describe(model=make_spec("large", 101)))
    assert get_cached_models(engine) == {}


async def test_a_model_in_use_is_waited_for_and_never_evicted(engine, monkeypatch):
    events = engine.stream(Generate(model=make_spec("a", 60), prompt="x wait"))
    await anext(events)
    with monkeypatch.context() as patch, pytest.raises(Busy, match="hold 60 MB of the engine's 100 MB"):
        patch.setattr(model_cache, "MEMORY_WAIT_SECONDS", 0.05)
        await engine.query_async(Describe(model=make_spec("b", 60)))
    waiting = asyncio.create_task(engine.query_async(Describe(model=make_spec("b", 60))))
    await asyncio.to_thread(wait_until, lambda: "b" in get_cached_models(engine))
    proceed.set()
    assert (await collect(events))[0].text == " wait"
    await waiting
    assert list(get_cached_models(engine)) == ["b"]


async def test_an_abandoned_query_holds_its_model_until_its_thread_ends(engine):
    query_task = asyncio.create_task(engine.query_async(Score(model=make_spec(), items=[Continuation(text="block")])))
    await asyncio.to_thread(wait_until, lambda: ("score", "model") in log)
    query_task.cancel()
    await asyncio.sleep(0.1)
    assert engine.release() == 0
    proceed.set()
    wait_until(engine.release)


async def test_one_owners_queries_leave_threads_for_others_and_stop_when_their_caller_leaves(engine):
    def score(text, owner):
        return engine.query_async(Score(model=make_spec(), items=[Continuation(text=text)], owner=owner))

    many = [asyncio.create_task(score("wait", "a")) for _ in range(server.QUERY_THREADS + 1)]
    await asyncio.to_thread(wait_until, lambda: log.count(("score", "model")) == server.QUERIES_PER_OWNER)
    assert await score("now", "b")
    for task in many:
        task.cancel()
    await asyncio.to_thread(wait_until, lambda: get_cached_models(engine) == {"model": 0})


@pytest.mark.parametrize("count", [-1, 2**63, 1e300, "7", None, [3]])
def test_another_servers_absurd_numbers_are_dropped(count):
    reader = ChunkReader()
    choice = {"index": count, "delta": {"content": "Hi"}, "finish_reason": "stop"}
    events = reader.read({"choices": [choice], "usage": {"prompt_tokens": count, "completion_tokens": count}})
    assert events + reader.finalize() == [Delta(0, "Hi"), Finish(0, "stop", 0, 1)]
