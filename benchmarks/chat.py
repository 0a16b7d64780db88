"""Long replies and many conversations, against a real web process.

python -m benchmarks.chat long                        # cost per token of short and long replies, also in Chromium
python -m benchmarks.chat fill DIR    --text BOOK     # 100,000 conversations; not timed
python -m benchmarks.chat pages DIR                   # pages and searches on those, and the size of script and style
python -m benchmarks.chat burdens                     # awkward replies, and another person's wait during an import

`fill` and `pages` take --database-url for PostgreSQL.
"""

import argparse
import asyncio
import gzip
import json
import random
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from benchmarks.chat_load import TOKENS, mock_model, run_concurrent_chats, start_whetstone
from tests.support.mock_endpoint import generate_markdown
from tests.support.site import Site

FRAME_TOKENS = 4  # what one frame carries at 50 tokens a second
SHAPES = {
    "prose": ("", "".join(generate_markdown(50)) + "\n\n"),
    "one paragraph": ("", "A **whetstone** keeps an edge sharp when it is used with `care` and patience. "),
    "one code block": ("```python\n", 'total = add(total, weights["edge"] * 2)  # once more\n'),
    "one list": ("", "- A **whetstone** keeps an edge sharp with patience.\n"),
    "one table": ("| Stone | Grit | Use |\n|---|---|---|\n", "| Water stone | 1000 | a kitchen knife |\n"),
}


def render_frames(shape: str, tokens: int) -> tuple[list[Any], float]:
    """The patches of a reply whose tokens have four characters, and the CPU-seconds that they took."""
    from webapp.replies.markdown.incremental import IncrementalRenderer

    head, part = SHAPES[shape]
    text, step = (head + part * tokens)[: 4 * tokens], 4 * FRAME_TOKENS
    start_time, renderer = time.process_time(), IncrementalRenderer()
    patches = [renderer.update(text[:end]) for end in range(step, len(text), step)]
    patches.append(renderer.finish({"role": "assistant", "content": text}))
    return patches, time.process_time() - start_time


REPLAY = """async (frames) => {
  const { applyPatches } = await import("/static/replies/markdown.js");
  const root = Object.assign(document.createElement("div"), { className: "markdown" });
  const scroller = document.getElementById("scroller");
  document.getElementById("thread").replaceChildren(root);
  const began = performance.now();
  for (const patches of frames) {
    applyPatches(root, patches);
    scroller.scrollTop = scroller.scrollHeight;  // which lays the page out
  }
  return (performance.now() - began) / 1000;
}"""


def measure_long_replies(options: argparse.Namespace) -> None:
    from playwright.sync_api import sync_playwright

    with mock_model(500) as mock, start_whetstone(mock, 10) as server:
        site = server.site
        asyncio.run(run_concurrent_chats(server, 1, 10))
        for tokens in TOKENS, 2000:
            run = asyncio.run(run_concurrent_chats(server, 10, tokens))
            print(f"The whole web process, {len(run['done'])} replies of {tokens} tokens: {run['cpu'] * 1000:.0f} µs")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.context.add_cookies(
                [{"name": k, "value": v, "url": site.url} for k, v in site.get_cookies("user-0").items()]
            )
            page.goto(f"{site.url}/chat/")
            print("| µs a token | Server, 300 | Server, 4,000 | Chromium, 300 | Chromium, 4,000 |")
            for shape in SHAPES:
                server, browser = [], []
                for tokens, repeats in (TOKENS, 5), (4000, 2):
                    runs = [render_frames(shape, tokens) for _ in range(repeats)]
                    server.append(min(seconds for _, seconds in runs) / tokens)
                    browser.append(min(page.evaluate(REPLAY, patches) for patches, _ in runs) / tokens)
                print(f"| {shape} |", " | ".join(f"{seconds * 1e6:.0f}" for seconds in server + browser), "|")


def write_conversations(book: str, count: int) -> None:
    """Runs inside the site. One person owns them all, which is the worst case for the list and for search."""
    from django.db import connection, transaction

    from webapp.accounts.models import User
    from webapp.chat.models import Conversation, Message

    words, rng, owner = Path(book).read_text("utf-8-sig").split(), random.Random(0), User.objects.get(username="user")

    def sample_words(length: int) -> str:
        start = rng.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    message = 0
    for first in range(1, count + 1, 5000):
        conversations, messages = [], []
        for pk in range(first, min(first + 5000, count + 1)):
            for turn in range(1000 if pk == count else 2):
                message += 1
                text = (
                    f"{sample_words(60)}\n\n- **{sample_words(2)}** {sample_words(20)}"
                    if turn % 2
                    else sample_words(15)
                )
                fields = {"role": "assistant" if turn % 2 else "user", "parent_id": message - 1 if turn else None}
                messages.append(Message(pk=message, conversation_id=pk, owner=owner, text=text, **fields))
            conversations.append(Conversation(pk=pk, owner=owner, title=sample_words(5)[:100], leaf=message))
        with transaction.atomic():
            Conversation.objects.bulk_create(conversations)
            Message.objects.bulk_create(messages)
    if connection.vendor == "postgresql":
        connection.cursor().execute("VACUUM ANALYZE")


def fill(options: argparse.Namespace) -> None:
    site = Site(options.directory, DATABASE_URL=options.database_url)
    site.sign_in("user", "other")
    site.run_python(
        f"from benchmarks import chat; chat.write_conversations({str(options.text)!r}, {options.conversations})"
    )


def measure_pages(options: argparse.Namespace) -> None:
    with Site(options.directory, DATABASE_URL=options.database_url).serve(role="web") as site:
        browser = site.create_http_client("user")
        newest = re.search(r'href="(/chat/\d+/)"', browser.get("/chat/").text)[1]
        queries = ["the", "holmes", "carbuncle", "the of and", "red league", "sher", "zzzz", "中文"]
        for path in ["/chat/", "/chat/7/", newest, "/chat/list/?start=4000", *(f"/chat/list/?q={q}" for q in queries)]:
            times = [browser.get(path).raise_for_status().elapsed.total_seconds() * 1000 for _ in range(7)]
            print(f"| {path} | first {times[0]:.0f} ms | median {statistics.median(times):.0f} ms |")

        waiting, assets = re.findall(r'"(/static/[^"]+\.(?:js|css))"', browser.get("/chat/").text), {}
        for path in waiting:
            if path not in assets:
                assets[path] = browser.get(path).raise_for_status().content
                waiting += [urljoin(path, name) for name in re.findall(r'from "(\.[^"]+)"', assets[path].decode())]
        packed = sum(len(gzip.compress(content)) for content in assets.values())
        print(f"Script and style: {sum(map(len, assets.values())) / 1000:.0f} KB, {packed / 1000:.0f} KB gzipped")


def measure_worst_cases(options: argparse.Namespace) -> None:
    from webapp.replies.markdown.render import render

    wide = "|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "b\n" * 250 + "\n"
    for name, part in {"wide tables": wide, "open images": "![", "lazy quotes": "> " * 19 + "a\n" * 500}.items():
        for size in 9_000, 90_000:
            start_time = time.process_time()
            render(part * (size // len(part)))
            print(f"{name}, {size:,} characters: {time.process_time() - start_time:.2f} CPU-s")

    turns = [{"role": role, "content": "".join(generate_markdown(80))} for role in ("user", "assistant") * 3]
    chats = [{"timestamp": second, "messages": turns} for second in range(1, 5000)]
    export = json.dumps([*chats, {"messages": turns * 1600}])
    with tempfile.TemporaryDirectory() as directory, Site(Path(directory) / "home").serve() as site:
        site.sign_in("user", "other")
        importer, other = site.create_http_client("user"), site.create_http_client("other")
        chat, waits = other.post("/chat/settings/").headers["HX-Redirect"], []
        start_time = time.monotonic()
        importer.post("/chat/transfer/", files={"file": ("chats.json", export)})
        while "Imported 5,000" not in importer.get("/chat/transfer/", headers={"HX-Request": "true"}).text:
            waits.append(other.post(f"{chat}rename/", data={"title": len(waits)}).elapsed.total_seconds() * 1000)
            time.sleep(0.1)
        print(f"4,999 chats of 6 messages and one of 9,600 imported in {time.monotonic() - start_time:.1f} s")
        print(
            f"Another person's write meanwhile: median {statistics.median(waits):.0f} ms, slowest {max(waits):.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    functions = {"long": measure_long_replies, "fill": fill, "pages": measure_pages, "burdens": measure_worst_cases}
    parsers = {function: commands.add_parser(name) for name, function in functions.items()}
    for function, command in parsers.items():
        command.set_defaults(function=function)
    for function in fill, measure_pages:
        parsers[function].add_argument("directory", type=Path)
        parsers[function].add_argument("--database-url", default="")
    parsers[fill].add_argument("--text", type=Path, required=True)
    parsers[fill].add_argument("--conversations", type=int, default=100_000)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
