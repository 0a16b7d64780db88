"""How much longer a reply takes while a training job runs on the same machine, and how fast that job is.

python -m benchmarks.beside_training HOME INSTRUCTIONS [--model HUB_NAME]

The first run on a home only adds the model and the dataset.
"""

import argparse
import secrets
import statistics
import time
from pathlib import Path

import httpx
import psutil

from tests.support.requirements import SMALL_MODEL
from tests.support.servers import wait_until
from tests.support.site import Site

TOKENS = 96
REPLIES = 7
QUIET_SECONDS = 4


def time_reply(api: httpx.Client, pause: float = 0.4) -> float:
    """The median, with pauses as between a person's messages. Each prompt is new, so the prefix cache does not help."""
    durations = []
    for number in range(REPLIES):
        prompt = f"{secrets.token_hex(4)}. Chapter {number}. It was a dark and stormy night, and the old keeper"
        body = {"model": "base", "prompt": prompt, "max_tokens": TOKENS, "seed": number, "temperature": 1}
        began = time.perf_counter()
        usage = api.post("/v1/completions", json=body).raise_for_status().json()["usage"]
        durations.append((time.perf_counter() - began) * TOKENS / usage["completion_tokens"])
        time.sleep(pause)
    return statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("home", type=Path)
    parser.add_argument("instructions", type=Path, help="a file to train on, large enough for a minute of training")
    parser.add_argument("--model", default=SMALL_MODEL)
    options = parser.parse_args()
    with Site(options.home).serve() as site:
        if not site.run_command("model", "list"):
            site.run_command("model", "add", "base", options.model)
            site.run_command("dataset", "import", "data", options.instructions)
            return
        key = site.run_command("user", "admin", "--role", "admin", "--api-key")["api_key"]
        api = site.create_api_client(key)
        api.post("/v1/completions", json={"model": "base", "prompt": "Hello", "max_tokens": 32}).raise_for_status()
        idle_seconds = time_reply(api)

        run = {"method": "sft", "model": "base", "datasets": ["data"], "held_out": 0, "name": secrets.token_hex(4)}
        job = f"/api/jobs/{api.post('/api/tuning/train', json=run).raise_for_status().json()['id']}"
        wait_until(lambda: api.get(f"{job}/metrics").json()["count"] > 1, 300)
        [training] = [
            child for child in site.find_process("worker").children() if "webapp.jobs.process" in child.cmdline()
        ]
        training.cpu_percent()
        time.sleep(QUIET_SECONDS)
        share = training.cpu_percent() / psutil.cpu_count()
        beside = time_reply(api)
        training.cpu_percent()
        nonstop = time_reply(api, pause=0)
        min_share = training.cpu_percent() / psutil.cpu_count()
        assert api.post(f"{job}/cancel").raise_for_status().json()["status"] == "running"
    print(
        f"A reply of {TOKENS} tokens: {idle_seconds:.2f} s alone, {beside:.2f} s beside "
        f"training, {beside / idle_seconds:.2f}x"
    )
    print(f"Replies with no pause between them: {nonstop / idle_seconds:.2f}x")
    print(f"Training has {share:.0f}% of the processor while nobody chats, and {min_share:.0f}% beside those replies")


if __name__ == "__main__":
    main()
