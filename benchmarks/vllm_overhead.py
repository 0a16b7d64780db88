"""Tokens a second through the engine, beside the same vLLM server called directly, at 1 and at 64 streams.

It starts vLLM as the engine does: with VLLM_COMMAND, or the installed `vllm` where there is a GPU. Without one,
VLLM_COMMAND="python tests/support/vllm_mock.py --step 0.008" is a stand-in that writes at a GPU's pace.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from itertools import count

import aiohttp
import orjson
import psutil

from inference import vllm
from inference.client import Client
from inference.llm.loading import load_format
from inference.protocol import Describe, Generate, ModelSource, ModelSpec, Sampling
from inference.streams import collect
from tests.support.requirements import SMALL_MODEL
from tests.support.servers import wait_until
from tests.support.site import find_free_port
from tests.support.vllm_parts import find_vllm_server
from webapp.runtime import child_process

Call = Callable[[str, int], Awaitable[int]]  # streams a reply of that many tokens, and says how many came
SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
NUMBERS = count(1000)  # Every prompt differs, so neither side gains from the prefix cache.


async def measure_tokens_per_second(call: Call, streams: int, tokens: int) -> float:
    began = time.perf_counter()
    written = await asyncio.gather(*(call(f"Story {next(NUMBERS)}:", tokens) for _ in range(streams)))
    assert written == [tokens] * streams, written
    return sum(written) / (time.perf_counter() - began)


async def measure(client: Client, spec: ModelSpec, engine: psutil.Process, tokens: list[int], rounds: int) -> None:
    chat, (url, environment) = load_format(spec.source), find_vllm_server()
    never_stop = dict.fromkeys(chat.stop_ids, -100.0)

    async def call_engine(prompt: str, length: int) -> int:
        request = Generate(
            model=spec, prompt=prompt, sampling=Sampling(max_tokens=length, logit_bias=never_stop, **SAMPLING)
        )
        [reply] = await collect(client.stream(request))
        return reply.finish.completion_tokens

    async def call_vllm(prompt: str, length: int) -> int:
        body = {"model": "base", "prompt": prompt, "max_tokens": length, "logit_bias": never_stop, **SAMPLING}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            chunks = [orjson.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")]
        return chunks[-1]["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {environment['VLLM_API_KEY']}"}) as session:
        for streams, length in zip((1, 64), tokens, strict=True):
            speeds: dict[Call, list[float]] = {call_vllm: [], call_engine: []}
            await measure_tokens_per_second(call_engine, streams, 2)
            before = sum(engine.cpu_times()[:2])
            for turn in range(rounds):
                for call in (call_engine, call_vllm) if turn % 2 else (call_vllm, call_engine):
                    speeds[call].append(await measure_tokens_per_second(call, streams, length))
            cost = (sum(engine.cpu_times()[:2]) - before) / (rounds * streams * length)
            direct_rate, engine_rate = statistics.median(speeds[call_vllm]), statistics.median(speeds[call_engine])
            print(
                f"{streams} streams: {direct_rate:,.1f} tokens/s direct, {engine_rate:,.1f} through the engine "
                f"({engine_rate / direct_rate:.0%}), which spends {cost * 1000:.2f} CPU-ms on a token",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="a name on the Hub, or a directory")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, nargs=2, default=[128, 128], help="of a reply, at 1 and at 64 streams")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not vllm.get_command():
        sys.exit("Set VLLM_COMMAND, or install vllm on a machine with a GPU.")
    spec = ModelSpec(name="model", kind="causal", source=ModelSource(location=options.model), dtype=options.dtype)
    port = find_free_port()
    client = Client([f"http://127.0.0.1:{port}"], "benchmark")
    with tempfile.TemporaryDirectory() as home:
        settings = {"WHETSTONE_HOME": home, "ENGINE_SECRET": "benchmark"}
        engine = child_process.spawn(["-m", "webapp", "engine", "--port", str(port)], settings)
        try:
            wait_until(lambda: not client.get_status()[0]["error"])
            began = time.perf_counter()
            print(f"{client.query(Describe(model=spec)).serving_path}, ready in {time.perf_counter() - began:.0f} s")
            asyncio.run(measure(client, spec, psutil.Process(engine.pid), options.tokens, options.rounds))
        finally:
            client.release()
            engine.terminate()
            engine.wait()


if __name__ == "__main__":
    main()
