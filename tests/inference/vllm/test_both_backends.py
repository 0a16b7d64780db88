"""One suite for our own engine and for a real vLLM, checked against plain transformers.

vLLM takes a minute to start, so one server does everything. Its base model is a merged export, and its adapter is an
exported one.
"""

import asyncio
import json
from contextlib import aclosing
from types import SimpleNamespace

import httpx
import jsonschema
import pytest
import torch

from inference.client import Client
from inference.errors import ContextFull, Unsupported
from inference.export import checkpoints
from inference.llm import adapters, loading
from inference.ngram.queries import Complete
from inference.protocol import Continuation, Describe, Generate, ModelSource, ModelSpec, Sampling, Score
from inference.server import create_app
from inference.vllm import backend
from inference.vllm.supervisor import Supervisor
from tests.support.servers import serve_app, wait_until
from tests.support.tuning import make_instructions, make_loop, train
from tests.support.vllm_parts import ANSWER, CONTEXT, QUESTION, find_vllm_server, get_real_command, get_tuned_model
from training.data.packing import Pack
from training.records import Record, Response

OTHER_ANSWER = "An owl, by day."
SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "owl"]}, "naps": {"type": "boolean"}},
    "required": ["pet", "naps"],
    "additionalProperties": False,
}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    checkpoints.write_merged(get_tuned_model(tmp_path_factory), directory / "merged")
    base = ModelSpec(name="merged", kind="causal", source=ModelSource(location=str(directory / "merged")))
    options = {"epochs": 40, "learning_rate": 3e-3, "held_out": 0, "max_new_tokens": 1}
    done = train("sft", base, [Record(QUESTION, [Response(OTHER_ANSWER)])], directory, **options)
    tuned = base.model_copy(update={"adapter": ModelSource(location=str(done.directory))})
    checkpoints.write_adapter(tuned, directory / "adapter", base.source.location)
    return base, base.model_copy(update={"adapter": ModelSource(location=str(directory / "adapter"))})


@pytest.fixture(scope="module", params=["own", "vllm"])
def engine(request, models, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, serve_app(create_app("secret", 2**36)) as url:
        patch.setenv("WHETSTONE_HOME", str(tmp_path_factory.mktemp("home")))  # vLLM's log stays there.
        if request.param == "vllm":
            patch.setenv("VLLM_COMMAND", get_real_command())
        else:
            patch.setattr("inference.vllm.get_command", list)
        supervisors = []
        patch.setattr(backend, "Supervisor", lambda *a: supervisors.append(Supervisor(*a)) or supervisors[-1])
        client = Client([url], "secret")
        info = client.query(Describe(model=models[0]))
        yield SimpleNamespace(
            client=client, base=models[0], tuned=models[1], info=info, name=request.param, supervisors=supervisors
        )
        client.release()


def write(engine, spec=None, prompt=QUESTION, sampling=None, **more):
    settings = Sampling(**{"temperature": 0, "max_tokens": 40} | (sampling or {}))
    return engine.client.complete(Generate(model=spec or engine.base, prompt=prompt, sampling=settings, **more))


def read_metric(name):
    lines = httpx.get(find_vllm_server()[0] + "/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


@torch.no_grad()
def compute_reference_logprobs(spec, ids):
    """The log-probabilities that follow each of the ids."""
    return checkpoints.load_merged(spec).float()(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_the_base_and_an_adapter_answer_side_by_side_as_they_were_taught(engine):
    assert engine.info.serving_path.startswith("vLLM") == (engine.name == "vllm")
    requests = [
        Generate(model=m, prompt=QUESTION, sampling=Sampling(temperature=0)) for m in (engine.base, engine.tuned)
    ]
    answers = [completion for [completion] in engine.client.complete_many(requests * 2)]
    assert [completion.text for completion in answers] == [ANSWER, OTHER_ANSWER] * 2
    prompt = loading.load_format(engine.base.source).encode_prompt(QUESTION)
    finish = answers[0].finish
    assert (finish.reason, finish.prompt_tokens, finish.completion_tokens) == ("stop", len(prompt), len(ANSWER) + 1)


def test_scores_and_the_token_view_equal_transformers(engine):
    chat, text = loading.load_format(engine.base.source), " über the mat"
    ids, count = chat.encode_text("The cat" + text), len(text.encode())
    for spec in engine.base, engine.tuned:
        expected = compute_reference_logprobs(spec, ids[:-1])[range(-count, 0), ids[-count:]]
        [scored] = engine.client.query(
            Score(model=spec, items=[Continuation(context="The cat", text=text)], logprobs=3)
        )
        assert [token.logprob for token in scored.tokens] == pytest.approx(expected.tolist(), abs=0.25)
        assert "".join(token.text for token in scored.tokens) == text and not scored.greedy
        assert {len(token.top) for token in scored.tokens} == {3}
    items = [Continuation(context=QUESTION, text=ANSWER), Continuation(text="ab " * CONTEXT)]
    taught, long = engine.client.query(Score(model=engine.base, items=items))
    assert taught.greedy and long.length == 3 * CONTEXT


def test_choices_are_scored_as_transformers_does_and_share_their_prompt(engine):
    chat, context = loading.load_format(engine.base.source), "The cat naps. " * 20 + "Who naps? T"
    choices = ["h", "x", "he", "hx"]
    cached_before = engine.name == "vllm" and read_metric("prefix_cache_hits_total")
    results = engine.client.query(
        Score(model=engine.tuned, items=[Continuation(context=context, text=c) for c in choices])
    )
    for choice, scored in zip(choices, results, strict=True):
        ids = chat.encode_text(context + choice)
        rows, targets = compute_reference_logprobs(engine.tuned, ids[:-1])[-len(choice) :], ids[-len(choice) :]
        assert scored.logprob == pytest.approx(rows[range(len(choice)), targets].sum().item(), abs=0.25)
        assert scored.greedy == (rows.argmax(-1).tolist() == targets)
    if engine.name == "vllm":
        wait_until(lambda: read_metric("prefix_cache_hits_total") - cached_before >= 256, 20)


def test_an_adapter_that_vllm_would_load_in_part_is_refused(engine, tmp_path):
    if engine.name != "vllm":
        return
    factors = torch.ones(4, 128), torch.ones(128, 4)
    # A name whose last part is a known module passes vLLM's own check.
    adapters.write(
        tmp_path, {f"model.layers.0.{name}.o_proj": factors for name in ("self_attn", "other")}, engine.base.source
    )
    with pytest.raises(Unsupported, match=r"skip 1 of the adapter's modules, such as model\.layers\.0\.other"):
        write(engine, engine.base.model_copy(update={"adapter": ModelSource(location=str(tmp_path))}))
    assert write(engine)[0].text == ANSWER


def test_words_are_suggested_and_written_tokens_carry_their_probabilities(engine):
    suggested = engine.client.query(Complete(model=engine.base, text="The ", prefix="c"))
    assert suggested.guesses and all(g.word[0] in "cC" and 0 < g.probability <= 1 for g in suggested.guesses)
    [answer] = write(engine, logprobs=2)
    assert "".join(token.text for token in answer.tokens) == ANSWER
    assert all(len(token.top) == 2 and token.top[0] == (token.text, token.logprob) for token in answer.tokens)


def test_limits_stop_strings_and_continuing(engine):
    [cut], [stopped] = write(engine, sampling={"max_tokens": 3}), write(engine, sampling={"stop": ["t n"]})
    assert [(completion.text, completion.finish.reason) for completion in (cut, stopped)] == [
        ("The", "length"),
        ("The ca", "stop"),
    ]
    begun = [*QUESTION, {"role": "assistant", "content": "The cat"}]
    assert write(engine, prompt=begun, continue_last=True)[0].text == " naps."
    [full] = write(engine, prompt="x" * (CONTEXT - 2), sampling={"max_tokens": 4096, "logit_bias": {90: 100}})
    assert (len(full.text), full.finish.reason) == (2, "length")
    with pytest.raises(ContextFull):
        write(engine, prompt="x" * CONTEXT)


def test_seeded_samples_differ_from_each_other_and_repeat(engine):
    sampling = {"temperature": 3, "seed": 7, "max_tokens": 6, "top_k": 50, "min_p": 0.01, "presence_penalty": 0.5}
    first, again = ([completion.text for completion in write(engine, sampling=sampling, n=3)] for _ in "12")
    assert first == again and len(set(first)) == 3


def test_json_and_forced_tool_calls_are_valid(engine):
    sampling = {"temperature": 1, "seed": 1, "max_tokens": 150}
    for answer in write(engine, sampling=sampling, response_format=RESPONSE_FORMAT, n=2):
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    [answer] = write(engine, sampling=sampling, tools=[tool], tool_choice="required", parallel_tool_calls=False)
    [call] = answer.finish.tool_calls
    jsonschema.validate(call["function"]["arguments"], SCHEMA)


async def test_hanging_up_ends_the_work(engine):
    endless = Sampling(max_tokens=CONTEXT, logit_bias={90: 100})
    async with aclosing(engine.client.stream(Generate(model=engine.base, prompt="x", sampling=endless))) as events:
        await anext(events)
    await asyncio.to_thread(wait_until, lambda: not engine.client.get_status()[0]["models"][0]["requests"])
    if engine.name == "vllm":
        written = wait_until(lambda: not read_metric("num_requests_running") and read_metric("generation_tokens_total"))
        assert write(engine, sampling={"max_tokens": 1}) and read_metric("generation_tokens_total") - written < 100


def test_vllm_needs_its_key_and_works_as_an_endpoint_with_the_exported_template(engine):
    if engine.name != "vllm":
        return
    url, environment = find_vllm_server()
    assert httpx.get(f"{url}/v1/models").status_code == 401 and environment["VLLM_NO_USAGE_STATS"] == "1"
    source, key = ModelSource(location=url), environment["VLLM_API_KEY"]
    endpoint = ModelSpec(name="far", kind="endpoint", source=source, remote_name="base", api_key=key)
    assert engine.client.query(Describe(model=endpoint)).context_length == CONTEXT
    for limit in CONTEXT - 5, 4096:
        assert write(engine, endpoint, sampling={"max_tokens": limit})[0].text == ANSWER
    endless = {"max_tokens": 4096, "logit_bias": {90: 100}}
    assert len(write(engine, endpoint, "x" * (CONTEXT - 30), endless)[0].text) == 30
    begun = [*QUESTION, {"role": "assistant", "content": "The cat"}]
    assert write(engine, endpoint, begun, continue_last=True)[0].text == " naps."
    # vLLM's own grammar allows any amount of white space, which so small a model would write for ever.
    blanks = dict.fromkeys(loading.load_format(engine.base.source).encode_text(" \t\r\n"), -100)
    [shaped] = write(
        engine, endpoint, sampling={"max_tokens": 150, "logit_bias": blanks}, response_format=RESPONSE_FORMAT
    )
    jsonschema.validate(json.loads(shaped.text), SCHEMA)
    long = [{"role": "user", "content": "x" * CONTEXT}, {"role": "assistant", "content": "y"}, *QUESTION]
    with pytest.raises(ContextFull):
        write(engine, endpoint, long)
    assert write(engine, endpoint, long, truncate=True)[0].finish.dropped_messages == 2


def test_grpo_samples_through_vllm_with_each_steps_adapter(engine, tmp_path, monkeypatch):
    if engine.name != "vllm":
        return
    running = engine.supervisors[0]  # Starting another server would take a minute.
    monkeypatch.setattr("inference.vllm.rollout.Supervisor", lambda *_, **__: running)
    monkeypatch.setattr(running, "stop", lambda: None)
    options = {"reward": lambda cases: [float(i % 2) for i in range(len(cases))], "max_new_tokens": 6, "samples": 4}
    loop, examples = make_loop("grpo", engine.base, make_instructions(2), tmp_path, **options)
    method = loop.method
    method.student.enable_vllm_rollouts(training_bytes=0)
    for step in range(2):
        rollouts = method.prepare(examples, step)
        pack = Pack(rollouts, method.student.device)
        sampled = [value for e in rollouts for sample in e.extra["samples"] for value in sample.token_logprobs]
        assert method.student.compute_logprobs(pack).tolist() == pytest.approx(sampled, abs=0.25)
        with method.student.switch_to_reference() as reference:
            assert reference.compute_logprobs(pack).tolist() != pytest.approx(sampled, abs=0.25)
        assert loop.run_step(examples, step, 1e-2)["gradient_norm"] > 0
    assert not any("rollout-adapter" in identity for identity in running._adapter_names)
