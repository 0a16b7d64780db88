"""What the client and the API add to a streamed token, from a mock model that gives 50 tokens a second."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx
import openai
import psutil

from inference.client import Client
from inference.protocol import Generate, ModelSource, ModelSpec
from inference.streams import collect
from tests.support.servers import wait_until
from tests.support.site import Site, find_free_port
from webapp.runtime import child_process

Call = Callable[[int], Awaitable[int]]  # asks for that many tokens, and says how many came


def make_whetstone_call(url: str, key: str = "") -> Call:
    model = ModelSpec(name="mock", kind="endpoint", source=ModelSource(location=url), api_key=key)

    async def call(tokens: int) -> int:
        request = Generate(model=model, prompt=[{"role": "user", "content": str(tokens)}])
        [answer] = await collect(Client([], "").stream(request))
        return len(answer.text.split())

    return call


def make_openai_call(client: openai.AsyncOpenAI) -> Call:
    async def call(tokens: int) -> int:
        messages = [{"role": "user", "content": str(tokens)}]
        stream = await client.chat.completions.create(model="mock", messages=messages, stream=True)
        return len("".join([choice.delta.content or "" async for chunk in stream for choice in chunk.choices]).split())

    return call


async def measure_cpu_cost(call: Call, process: psutil.Process, streams: int, tokens: int) -> str:
    await call(2)
    before = sum(process.cpu_times()[:2])
    counts = await asyncio.gather(*(call(tokens) for _ in range(streams)))
    seconds = sum(process.cpu_times()[:2]) - before
    return f"{1000 * seconds / sum(counts):.3f} CPU-s per 1,000 tokens, {counts.count(tokens)} of {streams} whole"


async def measure_latency(call: Call) -> float:
    durations = []
    for _ in range(30):
        start = time.perf_counter()
        await call(1)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


async def measure(mock: str, site: Site, key: str, tokens: int) -> None:
    here, web = psutil.Process(), psutil.Process(site.processes[0].pid)
    direct, api = make_whetstone_call(mock), make_whetstone_call(site.url + "/v1", key)
    print("Our client:", await measure_cpu_cost(direct, here, 20, tokens))
    async with openai.AsyncOpenAI(base_url=mock, api_key="none", http_client=openai.DefaultAioHttpClient()) as peer:
        print("The openai client on aiohttp:", await measure_cpu_cost(make_openai_call(peer), here, 20, tokens))
    for streams in 20, 200:
        print("The web process behind the API:", await measure_cpu_cost(api, web, streams, tokens))
    print(
        f"One token: {await measure_latency(direct):.1f} ms direct, {await measure_latency(api):.1f} ms through the API"
    )
    print(f"Web process: {web.memory_info().rss / 2**20:.0f} MB")


def is_reachable(url: str) -> bool:
    try:
        return httpx.get(url + "/models").is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=150)
    tokens = parser.parse_args().tokens
    port = find_free_port()
    mock = f"http://127.0.0.1:{port}/v1"
    with tempfile.TemporaryDirectory() as directory, Site(Path(directory) / "home") as site:
        key = site.run_python(f"""
from webapp.accounts import keys, models
from webapp.catalog.actions import register
register("mock", "endpoint", location={mock!r}, published=True)
print(keys.create(models.User.objects.create(username="user"), "benchmark"))
""")
        site.serve(role="web")
        site.processes.append(child_process.spawn(["-m", "tests.support.mock_endpoint", "--port", str(port)], {}))
        wait_until(lambda: is_reachable(mock))
        asyncio.run(measure(mock, site, key, tokens))
