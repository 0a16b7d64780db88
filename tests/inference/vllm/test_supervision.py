"""The engine starts, watches and stops vLLM. A mock stands in for it, and a script for nvidia-smi."""

import asyncio
import json
import subprocess
import sys
from contextlib import aclosing
from types import SimpleNamespace

import psutil
import pytest
import torch

from inference import devices, vllm
from inference.client import Client
from inference.errors import Busy, Unavailable, Unsupported
from inference.llm import adapters
from inference.protocol import Describe, Generate, ModelSource, ModelSpec, Sampling
from inference.server import create_app
from inference.streams import collect
from inference.vllm.plan import GB
from tests.support.servers import serve_app, wait_until
from tests.support.vllm_parts import MOCK_COMMAND, mock_gpus, mock_mig_devices


@pytest.fixture
def engine(monkeypatch, tmp_path, tiny_model):
    record = tmp_path / "record"
    monkeypatch.setenv("VLLM_COMMAND", f"{MOCK_COMMAND} --record {record}")

    def read_records(key):
        return [entry[key] for entry in map(json.loads, record.read_text().splitlines()) if key in entry]

    spec = ModelSpec(name="tiny", kind="causal", source=ModelSource(location=str(tiny_model)), quantize="int8")
    with serve_app(create_app("secret", 100 * GB)) as url:
        client = Client([url], "secret")
        yield SimpleNamespace(client=client, spec=spec, read_records=read_records, record=record)
        client.release()


def request(spec, tokens=2, **more):
    return Generate(model=spec, prompt="Hello", sampling=Sampling(max_tokens=tokens), **more)


def attach_adapter(spec, directory, rank):
    adapters.write(
        directory, {"model.layers.0.mlp.up_proj": (torch.ones(rank, 64), torch.ones(128, rank))}, spec.source
    )
    return spec.model_copy(update={"adapter": ModelSource(location=str(directory))})


def has_exited(pids):
    return not any(p.pid in pids and p.info["status"] != "zombie" for p in psutil.process_iter(["status"]))


async def test_a_server_that_dies_fails_its_answers_and_is_started_again_with_its_adapters(engine, tmp_path):
    tuned = attach_adapter(engine.spec, tmp_path / "adapter", 4)
    with pytest.raises(Unavailable, match="broke off"):
        async for _ in engine.client.stream(request(tuned, 1000)):
            if not has_exited(pids := engine.read_records("pids")[0]):
                psutil.Process(pids[0]).kill()
                wait_until(lambda: has_exited(pids))
    await asyncio.sleep(0.1)
    assert engine.client.complete(request(tuned))[0].finish.completion_tokens == 2
    assert engine.read_records("path") == ["/v1/load_lora_adapter", "/v1/completions"] * 2


def test_a_server_that_lingers_after_its_core_has_died_is_replaced(engine):
    with pytest.raises(Unavailable, match="500"):
        engine.client.complete(request(engine.spec, 666))
    assert engine.client.complete(request(engine.spec)) and has_exited(engine.read_records("pids")[0])


async def test_a_training_job_gets_the_memory_once_the_answers_have_ended(engine, monkeypatch):
    monkeypatch.setattr("inference.model_cache.VLLM_RESTART_DELAY_SECONDS", 3)
    async with aclosing(engine.client.stream(request(engine.spec, 20))) as events:
        await anext(events)
        assert await asyncio.to_thread(engine.client.release, 1) > GB
        assert has_exited(engine.read_records("pids")[0])
        assert [event async for event in events][-1].completion_tokens == 20
    eager = asyncio.create_task(collect(engine.client.stream(request(engine.spec))))
    await asyncio.sleep(1.5)
    assert len(engine.read_records("pids")) == 1
    assert await eager and len(engine.read_records("pids")) == 2


async def test_many_streams_arrive_whole(engine):
    replies = await asyncio.gather(*(collect(engine.client.stream(request(engine.spec, 12))) for _ in range(40)))
    assert {(len(reply.text), reply.finish.completion_tokens) for [reply] in replies} == {(12, 12)}


def test_no_server_outlives_a_killed_engine(engine, tmp_path):
    program = "import sys, pathlib, inference.vllm.process as p; v = p.VllmProcess('m', {}, {}, pathlib.Path('log'))"
    parent = subprocess.Popen([sys.executable, "-c", f"{program}; input()"], stdin=subprocess.PIPE, cwd=tmp_path)
    [pids] = wait_until(lambda: engine.record.exists() and engine.read_records("pids"))
    parent.kill()
    parent.wait()
    wait_until(lambda: has_exited(pids))


def test_an_adapter_of_a_higher_rank_restarts_it_with_room(engine, tmp_path):
    for spec in (
        engine.spec,
        attach_adapter(engine.spec, tmp_path / "a", 64),
        attach_adapter(engine.spec, tmp_path / "b", 80),
    ):
        engine.client.query(Describe(model=spec))
    first, second = engine.read_records("arguments")
    assert "--max-lora-rank 64" in first and "--max-lora-rank 128" in second


def test_a_restart_for_a_higher_rank_that_fails_leaves_the_base_up_and_is_not_repeated(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_COMMAND", f"{MOCK_COMMAND} --record {engine.record} --max-rank 64")
    assert engine.client.complete(request(engine.spec))
    tuned = attach_adapter(engine.spec, tmp_path / "adapter", 80)
    for _ in range(2):
        with pytest.raises(Unavailable, match="No memory for that rank"):
            engine.client.complete(request(tuned))
        assert engine.client.complete(request(engine.spec))
    assert len(engine.read_records("pids")) == 2


def test_a_mig_device_is_found_and_planned_with_its_own_memory(engine, monkeypatch, tmp_path):
    mock_mig_devices(monkeypatch, tmp_path)
    assert [(gpu.uuid, gpu.total_bytes >> 20) for gpu in devices.list_gpus()] == [("MIG-aa", 40192), ("MIG-bb", 9728)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb")
    assert devices.get_memory_budget(for_vllm=True) == pytest.approx(0.9 * 9728 * 2**20)
    engine.client.query(Describe(model=engine.spec))
    [arguments] = engine.read_records("arguments")
    assert engine.read_records("gpus") == ["MIG-bb"] and "--gpu-memory-utilization 0.3" in arguments


def test_a_failed_start_says_why_and_a_family_without_lora_serves_its_base(engine, monkeypatch, tmp_path):
    command = f"{MOCK_COMMAND} --record {engine.record} --fail"
    monkeypatch.setenv("VLLM_COMMAND", f"{command} 'No such head size'")
    with pytest.raises(Unavailable, match="did not start for tiny: ValueError: No such head size"):
        engine.client.complete(request(engine.spec))
    monkeypatch.setenv("VLLM_COMMAND", str(tmp_path / "absent"))
    with pytest.raises(Unavailable, match="absent cannot be run"):
        engine.client.complete(request(engine.spec))
    monkeypatch.setenv("VLLM_COMMAND", f"{command} 'GPT2 does not support LoRA yet.'")
    assert engine.client.complete(request(engine.spec))
    with pytest.raises(Unsupported, match="no LoRA"):
        engine.client.complete(request(attach_adapter(engine.spec, tmp_path / "a", 4)))


def test_chat_goes_before_jobs_and_owners_take_turns_and_share_no_cache(engine):
    engine.client.complete(request(engine.spec, 30, n=3, owner="1"))
    engine.client.complete(request(engine.spec, owner="job:1", priority="background"))
    *chat, job = engine.read_records("body")
    assert sorted(body["priority"] for body in chat) == [0, 1, 2] and job["priority"] > 1000
    assert len({body["cache_salt"] for body in chat}) == 1 and job["cache_salt"] != chat[0]["cache_salt"]


def test_it_takes_the_freest_gpu_and_none_that_is_full(engine, monkeypatch, tmp_path):
    mock_gpus(monkeypatch, tmp_path, 2, 1)
    with pytest.raises(Busy, match="A training job or another model"):
        engine.client.query(Describe(model=engine.spec))
    mock_gpus(monkeypatch, tmp_path, 2, 70)
    assert engine.client.query(Describe(model=engine.spec)).serving_path == "vLLM on a GPU, with 16-bit weights"
    assert (
        engine.read_records("gpus") == ["1"] and "--gpu-memory-utilization 0.03" in engine.read_records("arguments")[0]
    )
    assert devices.get_memory_budget(for_vllm=True) == 144 * GB
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1a,0")
    assert [gpu.index for gpu in devices.list_gpus()] == [1, 0]
    for change in {"quantize": "nf4"}, {"dtype": "float32"}, {"kind": "gguf"}:
        assert not vllm.can_serve(engine.spec.model_copy(update=change))
