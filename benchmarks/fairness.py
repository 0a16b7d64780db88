"""How long one person waits for a first token while another asks the API for as much as it allows."""

import argparse
import asyncio
import io
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from benchmarks.structured import MODEL, iter_passages, serve_model

Body = dict[str, Any]


def build_chat_body(text: str, **options: Any) -> Body:
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "stream": True} | options


def build_loads(source: Iterator[str]) -> dict[str, list[Body]]:
    """What the other person keeps in flight. Each request is sent again when it ends."""
    story, long = "Write a very long story.", " ".join(islice(source, 150))
    fields = {f"field_{i}": {"type": "string", "maxLength": i + 1} for i in range(1000)}
    turns = [{"role": ("user", "assistant")[i % 2], "content": "Yes."} for i in range(7999)]

    def build_schema_body(schema: Body) -> Body:
        return build_chat_body(story, response_format={"type": "json_schema", "json_schema": {"schema": schema}})

    slow = {"anyOf": [{"type": "string", "pattern": "^a{1000000000}$"}, {"const": ["a b " * 20_000]}]}
    return {
        "nothing": [],
        "n=64": [build_chat_body(story, n=64)],
        "4 requests with n=64, top_logprobs=20": [build_chat_body(story, n=64, logprobs=True, top_logprobs=20)] * 4,
        "256 prompts of 6,000 tokens": [build_chat_body(f"{i} {long}") for i in range(256)],
        "8 prompts of 9 MB": [build_chat_body((long * 400)[:9_000_000])] * 8,
        "32 conversations of 7,999 messages": [build_chat_body("") | {"messages": turns}] * 32,
        "64 schemas of 1,000 properties": [build_schema_body({"type": "object", "properties": fields})] * 64,
        "4 requests with n=64 and a slow schema": [build_schema_body(slow) | {"n": 64}] * 4,
    }


async def send_repeatedly(session: aiohttp.ClientSession, url: str, body: bytes, statuses: Counter[int]) -> None:
    while True:
        with suppress(aiohttp.ClientError):
            async with session.post(url, data=io.BytesIO(body)) as response:
                statuses[response.status] += 1
                async for _ in response.content.iter_any():
                    pass


async def measure_first_token(session: aiohttp.ClientSession, url: str, body: Body, status: int = 200) -> float:
    raw, start = orjson.dumps(body), time.perf_counter()
    async with session.post(url, data=io.BytesIO(raw)) as response:
        assert response.status == status, await response.text()
        async for line in response.content:
            if not line.startswith(b":") and line.strip():
                break
    return time.perf_counter() - start


async def measure(url: str, keys: list[str], source: Iterator[str], seconds: float, only: str) -> None:
    def open_session(key: str) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"}, connector=aiohttp.TCPConnector(limit=0)
        )

    async with open_session(keys[0]) as user_session:
        await measure_first_token(user_session, url, build_chat_body("Hello", max_tokens=1))
        for size in 3_000_000, 9_800_000:
            text = (" ".join(islice(source, 100)).encode("ascii", "ignore").decode().replace('"', "") * 800)[:size]
            print(
                f"Refusing a prompt of {size / 1e6:g} MB: "
                f"{await measure_first_token(user_session, url, build_chat_body(text), 400):.2f} s"
            )
        # Each load comes from a new person, so that no rate limit carries over.
        for (name, bodies), key in zip(build_loads(source).items(), keys[1:], strict=False):
            if not re.search(only, name):
                continue
            async with open_session(key) as other:
                statuses: Counter[int] = Counter()
                tasks = [
                    asyncio.create_task(send_repeatedly(other, url, orjson.dumps(body), statuses)) for body in bodies
                ]
                # Steps are slowest deep in a long prompt, which takes a while to reach.
                waits, end = [], time.perf_counter() + (5 * seconds if "6,000" in name else seconds if bodies else 1)
                while time.perf_counter() < end:
                    await asyncio.sleep(0.2)
                    waits.append(
                        await measure_first_token(user_session, url, build_chat_body(next(source), max_tokens=1))
                    )
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            await measure_first_token(
                user_session, url, build_chat_body("Hello", max_tokens=1)
            )  # until the load has drained
            summary = f"median {statistics.median(waits):.2f} s, slowest {max(waits):.2f} s of {len(waits)}"
            print(f"Beside {name}: {summary}. The other's HTTP statuses: {dict(statuses)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or an absolute path")
    parser.add_argument("book", type=Path)
    parser.add_argument("--home", type=Path, help="keeps the quantized model between runs")
    parser.add_argument("--seconds", type=float, default=5, help="of each load")
    parser.add_argument("--only", default="", help="the loads whose name matches this pattern")
    options = parser.parse_args()
    with serve_model(options.home, options.model, user_count=10) as (url, keys):
        asyncio.run(
            measure(url + "/chat/completions", keys, iter_passages(options.book), options.seconds, options.only)
        )
