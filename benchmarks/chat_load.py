"""Many chats at once through the page's socket, saved in SQLite. A mock model gives 300 tokens at 50 a second.

python -m benchmarks.chat_load --chats 1 20 100 200 [--open-webui VENV/bin/open-webui]
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from websockets.asyncio.client import connect

from benchmarks.chat_peer import OpenWebUI, open_webui
from tests.support.mock_endpoint import generate_markdown
from tests.support.servers import wait_until
from tests.support.site import Site, find_free_port
from webapp.runtime import child_process

TOKENS = 300


class Whetstone:
    def __init__(self, site: Site) -> None:
        self.site, self.pid = site, site.processes[0].pid

    @asynccontextmanager
    async def open_page(self, number: int) -> AsyncIterator[Callable[[int], Awaitable[dict[str, Any]]]]:
        async def run_chat(tokens: int) -> dict[str, Any]:
            """As the page does it: send, then follow to the end."""
            start_time, first = time.perf_counter(), None
            request = {"do": "send", "id": 1, "key": uuid.uuid4().hex, "model": "mock", "text": str(tokens)}
            await socket.send(json.dumps(request))
            [reply] = json.loads(await socket.recv())["writing"] or [None]
            await socket.send(json.dumps({"do": "follow", "reply": reply}))
            while True:
                frame = json.loads(await socket.recv())
                first = first or time.perf_counter() - start_time
                if "ending" in frame:
                    assert frame["ending"]["status"] == "done"
                    return {"reply": reply, "first": first}

        url = self.site.url.replace("http", "ws") + "/chat/socket/"
        async with connect(url, **self.site.get_socket_options(f"user-{number}")) as socket:
            yield run_chat

    def count_complete_replies(self, replies: list[int], text: str) -> int:
        expression = f"Message.objects.filter(pk__in={replies}, text={text!r}).count()"
        return int(self.site.run_python(f"from webapp.chat.models import Message; print({expression})"))


@contextmanager
def mock_model(rate: float) -> Iterator[str]:
    port = find_free_port()
    mock = child_process.spawn(["-m", "tests.support.mock_endpoint", "--port", str(port), "--rate", str(rate)], {})
    try:
        wait_until(lambda: psutil.Process(mock.pid).net_connections())
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        child_process.terminate(mock)


@contextmanager
def start_whetstone(mock: str, user_count: int) -> Iterator[Whetstone]:
    with tempfile.TemporaryDirectory() as directory, Site(Path(directory, "home")).serve(role="web") as site:
        site.run_python(
            "from webapp.catalog.actions import register\n"
            f"register('mock', 'endpoint', location={mock!r}, remote_name='mock', published=True)"
        )
        site.sign_in(*(f"user-{number}" for number in range(user_count)))
        site.create_http_client("user-0").get("/chat/")
        yield Whetstone(site)


async def run_concurrent_chats(server: Whetstone | OpenWebUI, count: int, tokens: int = TOKENS) -> dict[str, Any]:
    """`count` people, whose pages are open, press Enter at the same moment."""
    web = psutil.Process(server.pid)
    async with AsyncExitStack() as stack:
        pages = [await stack.enter_async_context(server.open_page(number)) for number in range(count)]
        start_time, cpu, memory = time.perf_counter(), sum(web.cpu_times()[:2]), 0
        chats = asyncio.gather(*(run_chat(tokens) for run_chat in pages), return_exceptions=True)
        while not (await asyncio.wait([chats], timeout=0.25))[0]:
            memory = max(memory, web.memory_info().rss)
        cpu, seconds = sum(web.cpu_times()[:2]) - cpu, time.perf_counter() - start_time
    done = [result for result in chats.result() if isinstance(result, dict)]
    return {"done": done, "cpu": cpu * 1000 / (count * tokens), "seconds": seconds, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, nargs="+", default=[1, 20, 100, 200])
    parser.add_argument("--open-webui", type=Path, help="its program, installed in an environment of its own")
    options = parser.parse_args()
    starters = [start_whetstone, partial(open_webui, options.open_webui)] if options.open_webui else [start_whetstone]
    print("| Server | Chats | Saved whole | CPU-s per 1,000 tokens | First token, median | All done | Memory |")
    with mock_model(50) as mock:
        for start in starters:
            with start(mock, max(options.chats)) as server:
                asyncio.run(run_concurrent_chats(server, 1, 100))  # the first reply imports the client
                for count in options.chats:
                    run = asyncio.run(run_concurrent_chats(server, count))
                    saved = server.count_complete_replies(
                        [result["reply"] for result in run["done"]], "".join(generate_markdown(TOKENS))
                    )
                    first = statistics.median(result["first"] for result in run["done"])
                    print(
                        f"| {type(server).__name__} | {count} | {saved} | {run['cpu']:.3f} | {first:.2f} s"
                        f" | {run['seconds']:.1f} s | {run['memory'] / 2**20:.0f} MB |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
