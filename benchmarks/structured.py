"""JSON under a schema, through /v1: against our own free text, and against llama.cpp's server with the same schema.

Each request asks for a record from another passage of a book. All decoding is greedy, and every answer is validated.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema

from tests.support.llama_cpp_server import find_free_port, run_server_process
from tests.support.site import Site

MODEL = "measured"
_SHORT_TEXT = {"type": "string", "maxLength": 40}
_FIELDS = {
    "main_character": _SHORT_TEXT,
    "location": _SHORT_TEXT,
    "time_of_day": {"enum": ["morning", "afternoon", "evening", "night", "unknown"]},
    "mood": {"enum": ["calm", "tense", "cheerful", "gloomy"]},
    "contains_dialogue": {"type": "boolean"},
    "number_of_people": {"type": "integer", "minimum": 0, "maximum": 9},
    "keywords": {"type": "array", "items": _SHORT_TEXT, "minItems": 2, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "scene", "schema": SCHEMA}}}


@contextmanager
def serve_model(home: Path | None, model: str, user_count: int = 1) -> Iterator[tuple[str, list[str]]]:
    """Whetstone with the model in int8. Gives the URL of /v1, and a key for each of some people."""
    with tempfile.TemporaryDirectory() as directory, Site(home or Path(directory) / "home") as site:
        keys = site.run_python(f"""
from webapp.accounts import keys, models
for i in range({user_count}):
    print(keys.create(models.User.objects.get_or_create(username=f"person-{{i}}")[0], "benchmark"))
from webapp.catalog.models import LanguageModel
print(LanguageModel.objects.filter(name={MODEL!r}).exists())
""").split()
        site.serve()
        if keys.pop() == "False":
            site.run_command("model", "add", MODEL, model, "--quantize", "int8")
        yield site.url + "/v1", keys


def iter_passages(book: Path) -> Iterator[str]:
    words = book.read_text("utf-8-sig").split()[2000:]
    return (" ".join(words[start : start + 30]) for start in range(0, len(words), 30))


async def measure(
    url: str, key: str, texts: list[str], concurrency: int, options: dict[str, Any]
) -> tuple[float, float]:
    """Answers a second, and tokens a second, from the first request to the last answer."""
    slots = asyncio.Semaphore(concurrency)

    async def send_request(session: aiohttp.ClientSession, text: str) -> int:
        messages = [{"role": "user", "content": f"Describe this scene in detail.\n\n{text}"}]
        body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 400} | options
        async with slots, session.post(url + "/chat/completions", json=body, raise_for_status=True) as response:
            answer = await response.json()
        if "response_format" in options:
            jsonschema.validate(json.loads(answer["choices"][0]["message"]["content"]), SCHEMA)
        return answer["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
        start = time.perf_counter()
        tokens = await asyncio.gather(*(send_request(session, text) for text in texts))
        seconds = time.perf_counter() - start
    return len(texts) / seconds, sum(tokens) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or an absolute path")
    parser.add_argument("--gguf", type=Path, help="the same model in q8_0; without it, llama.cpp is left out")
    parser.add_argument("book", type=Path)
    parser.add_argument("--server", default="llama-server", help="llama.cpp's server, built for this processor")
    parser.add_argument("--home", type=Path, help="keeps the quantized model between runs")
    parser.add_argument("--answers", type=int, default=4, help="one at a time; twice as many are asked at once")
    options = parser.parse_args()
    source, count = iter_passages(options.book), options.answers
    warm_up = [next(source)]
    loads = {1: [next(source) for _ in range(count)], 2 * count: [next(source) for _ in range(2 * count)]}

    def report(name: str, url: str, key: str, request_options: dict[str, Any]) -> dict[int, float]:
        asyncio.run(measure(url, key, warm_up, 1, request_options))
        rates = {}
        for concurrency, texts in loads.items():
            prompts = (
                texts if request_options is AS_JSON else [next(source) for _ in texts]
            )  # so that no prompt is cached
            rates[concurrency], tokens = asyncio.run(measure(url, key, prompts, concurrency, request_options))
            print(
                f"{name:32} {concurrency:2} at once: {rates[concurrency]:5.2f} answers/s {tokens:6.1f} tokens/s",
                flush=True,
            )
        return rates

    with serve_model(options.home, options.model) as (url, [key]):
        whetstone_rates = report("Whetstone, JSON", url, key, AS_JSON)
        report("Whetstone, free text", url, key, {"max_tokens": 64})
    if not options.gguf:
        return
    peers = []
    for flash in "on", "off":
        port = find_free_port()
        line = [options.server, "-m", options.gguf, "--port", port, "-t", os.cpu_count(), "-fa", flash]
        line += ["-np", 2 * count, "-c", 1024 * count]
        with (
            tempfile.TemporaryDirectory() as directory,
            run_server_process(line, port, "/health", Path(directory) / "log") as url,
        ):
            peers.append(report(f"llama.cpp, flash attention {flash}", url + "/v1", "none", AS_JSON))
    for concurrency, rate in whetstone_rates.items():
        print(f"{concurrency} at once: {rate / max(peer[concurrency] for peer in peers):.2f} times llama.cpp's best")


if __name__ == "__main__":
    main()
