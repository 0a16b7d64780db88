"""Relaying to a mock model through a deployment, beside calling the mock directly and beside LiteLLM's proxy.

The load generator, the mock and the proxy share the machine's cores. Both proxies check a key and have a fallback.
LiteLLM runs without a database, so it keeps no usage; Whetstone counts every request.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import httpx

from tests.support.servers import wait_until
from tests.support.site import Site, find_free_port
from webapp.runtime import child_process

LITELLM_KEY = "sk-benchmark"
SET_UP = """
from webapp.accounts import keys, models
from webapp.catalog import actions, revisions
from webapp.catalog.models import Deployment
from webapp.serving.models import KeyLimit
first, second = (actions.register(name, "endpoint", location={url!r}, remote_name="mock") for name in ("a", "b"))
deployment = Deployment.objects.create(name="mock")
with revisions.lock_deployment(deployment):
    revisions.activate(deployment, revisions.add_revision(deployment, model=first, fallback=second))
print(keys.create(models.User.objects.create(username="user"), "benchmark"))
KeyLimit.objects.create(key=models.ApiKey.objects.get(), requests_per_minute=10**6)
"""


async def send_requests(url: str, key: str, stream: bool, concurrency: int, seconds: float) -> list[float]:
    """Return the duration of each request that `concurrency` callers complete in `seconds`."""
    body = {"model": "mock", "messages": [{"role": "user", "content": "Hello"}], "stream": stream}
    durations: list[float] = []

    async def call_repeatedly(session: aiohttp.ClientSession, deadline: float) -> None:
        while (started := time.perf_counter()) < deadline:
            async with session.post(f"{url}/chat/completions", json=body, raise_for_status=True) as response:
                assert b"whetstone" in await response.read()
            durations.append(time.perf_counter() - started)

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
        deadline = time.perf_counter() + seconds
        await asyncio.gather(*(call_repeatedly(session, deadline) for _ in range(concurrency)))
    return durations


def measure(name: str, url: str, key: str, seconds: float) -> None:
    for stream in False, True:
        asyncio.run(send_requests(url, key, stream, 4, 0.5))
        median = statistics.median(asyncio.run(send_requests(url, key, stream, 1, seconds)))
        started = time.perf_counter()
        rate = len(asyncio.run(send_requests(url, key, stream, 32, seconds))) / (time.perf_counter() - started)
        mode = "streamed" if stream else "not streamed"
        print(f"{name:22} {mode:13} median {1000 * median:6.2f} ms, {rate:6.0f} requests/s", flush=True)


def is_up(url: str) -> bool:
    try:
        return httpx.get(url).status_code < 500
    except httpx.TransportError:
        return False


@contextmanager
def serve_litellm(program: str, mock_url: str, directory: Path, worker_count: int) -> Iterator[str]:
    parameters = {"model": "openai/mock", "api_base": mock_url, "api_key": "none"}
    config = {
        "model_list": [{"model_name": name, "litellm_params": parameters} for name in ("mock", "spare")],
        "router_settings": {"fallbacks": [{"mock": ["spare"]}]},
        "general_settings": {"master_key": LITELLM_KEY},
    }
    (directory / "litellm.yaml").write_text(json.dumps(config))
    port = find_free_port()
    line = [program, "--config", directory / "litellm.yaml", "--host", "127.0.0.1", "--port", port]
    line += ["--num_workers", worker_count, "--telemetry", "False"]
    settings = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    environment = os.environ | settings | {"PYTHONPATH": ""}
    with subprocess.Popen(list(map(str, line)), env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_up(f"http://127.0.0.1:{port}/health/liveliness"), 180)
            time.sleep(3 * (worker_count - 1))  # for the other workers
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", help="the path of its program, in a virtual environment of its own")
    parser.add_argument("--litellm-workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=10, help="in each answer")
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    options = parser.parse_args()
    port = find_free_port()
    mock_url = f"http://127.0.0.1:{port}/v1"
    with tempfile.TemporaryDirectory() as directory, Site(Path(directory) / "home") as site:
        key = site.run_python(SET_UP.format(url=mock_url))
        site.serve(role="web")
        line = ["-m", "tests.support.mock_endpoint", "--port", port, "--tokens", options.tokens, "--rate", 0]
        site.processes.append(child_process.spawn(list(map(str, line)), {}))
        wait_until(lambda: is_up(f"{mock_url}/models"))
        measure("The mock", mock_url, "none", options.seconds)
        measure("Whetstone", f"{site.url}/v1", key, options.seconds)
        for worker_count in options.litellm_workers if options.litellm else ():
            with serve_litellm(options.litellm, mock_url, Path(directory), worker_count) as url:
                measure(f"LiteLLM, {worker_count} worker(s)", url, LITELLM_KEY, options.seconds)


if __name__ == "__main__":
    main()
