"""Dataset import, export and pages on SQLite, beside the Hugging Face `datasets` library.

python -m benchmarks.annotation DIRECTORY write --text BOOK --tasks 100000   # tasks with 4 responses each
python -m benchmarks.datasets DIRECTORY STEP...

prepare --tasks DIRECTORY/tasks.jsonl    ranks those tasks; not timed
measure_commands                         time and memory of import and export
measure_peer                             the same work with `datasets`
measure_pages                            the pages, and memory during a download
write_planted_duplicates --text BOOK     imports `--records` records with duplicates; not timed
measure_dedupe                           time, memory and accuracy of --dedupe
measure_dedupe_peer                      the same with datasketch, if installed
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any

import orjson
import psutil

# Each record becomes one row per pair, in TRL's conversational form, as `dataset export --format trl` writes it.
PEER_LOAD = "import datasets, sys; data = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[2])"
PEER_EXPORT = f"""{PEER_LOAD}
from benchmarks.datasets import expand_pairs
data.map(expand_pairs, batched=True, remove_columns=data.column_names).to_json(sys.argv[3], batch_size=10_000)"""


def expand_pairs(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    rows: dict[str, list[Any]] = {"prompt": [], "chosen": [], "rejected": []}
    for prompt, texts, ranks in zip(batch["prompt"], batch["responses"], batch["ranks"], strict=True):
        for winner, loser in permutations(range(len(texts)), 2):
            if ranks[winner] < ranks[loser]:
                rows["prompt"].append([{"role": "user", "content": prompt}])
                rows["chosen"].append([{"role": "assistant", "content": texts[winner]}])
                rows["rejected"].append([{"role": "assistant", "content": texts[loser]}])
    return rows


def open_site(options: argparse.Namespace) -> Any:
    from tests.support.site import Site

    return Site(options.directory / "datasets-home")


def prepare(options: argparse.Namespace) -> None:
    """A tenth of the tasks makes a second file, which shows whether memory grows with size."""
    rng, output_directory = random.Random(0), options.directory
    with options.tasks.open("rb") as tasks, (output_directory / "all.jsonl").open("wb") as all_file:
        tenth = []
        for number, task in enumerate(tasks):
            line = orjson.dumps(orjson.loads(task) | {"ranks": rng.sample(range(4), 4)}) + b"\n"
            all_file.write(line)
            tenth += [line] * (number % 10 == 0)
    (output_directory / "tenth.jsonl").write_bytes(b"".join(tenth))
    open_site(options).run_python(
        f"from benchmarks.datasets import create_shared_exchanges; create_shared_exchanges({number + 1})"
    )


def create_shared_exchanges(count: int) -> None:
    """As many shared exchanges as there are tasks. Runs inside the site."""
    from webapp.accounts.models import User
    from webapp.datasets.models import SharedExchange

    owner, rng = User.objects.create(username="user"), random.Random(0)
    data = {"context": [{"role": "user", "content": "Why? " * 30}], "responses": [{"text": "So. " * 100}] * 2}
    SharedExchange.objects.bulk_create(
        SharedExchange(owner=owner, origin=str(number), kind=rng.choice(SharedExchange.Kind.values), data=data)
        for number in range(count)
    )


def measure(what: str, *arguments: object, **environment: str) -> None:
    start_time, peak = time.perf_counter(), 0
    line = [sys.executable, *map(str, arguments)]
    process = psutil.Popen(line, env=os.environ | environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0
    print(f"{what}: {time.perf_counter() - start_time:.1f} s, {peak / 2**20:.0f} MB", flush=True)


def measure_commands(options: argparse.Namespace) -> None:
    environment = open_site(options).environment
    for name in "tenth", "all":
        for arguments in (
            ("import", name, options.directory / f"{name}.jsonl"),
            ("export", name, "--format", "trl"),
            ("export", name, "--format", "rankings"),
        ):
            measure(" ".join(map(str, arguments)), "-m", "webapp", "dataset", *arguments, **environment)


def measure_peer(options: argparse.Namespace) -> None:
    """The export finds the loaded table in the cache, as ours finds the version in the database."""
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as cache:
        measure("datasets, load", "-c", PEER_LOAD, options.directory / "all.jsonl", cache, **quiet)
        measure("datasets, pairs", "-c", PEER_EXPORT, options.directory / "all.jsonl", cache, os.devnull, **quiet)


def measure_pages(options: argparse.Namespace) -> None:
    from benchmarks.annotation import make_caller, report, time_call

    with open_site(options).serve(role="web") as web:
        version = web.run_python("from webapp.datasets.versions import find; print(find('all').get_absolute_url())")
        call = make_caller(web, "admin")
        searches = ("", "?q=the", "?q=nowhere-at-all", "?q=%C3%A9t%C3%A9", "?q=content", "?split=held-out&start=90000")
        paths = ["/datasets/", "/datasets/feedback/", version, f"{version}card/"]
        paths.append(f"{version}curate/?dedupe=on&mask_personal=on")
        for path in paths + [f"{version}records/{search}" for search in searches]:
            report(path, [time_call(call, path)[0] for _ in range(8)][1:])
        server, size, start_time = psutil.Process(web.processes[0].pid), 0, time.perf_counter()
        before = peak = server.memory_info().rss
        with web.create_http_client("admin") as client, client.stream("GET", f"{version}download/") as response:
            for chunk in response.iter_raw(2**22):
                size, peak = size + len(chunk), max(peak, server.memory_info().rss)
        seconds = time.perf_counter() - start_time
        print(f"Download of {size >> 20} MB: {seconds:.1f} s; the server went from {before >> 20} to {peak >> 20} MB")


def write_planted_duplicates(options: argparse.Namespace) -> None:
    """Records of 20 + 80 words. A twentieth repeat an earlier one exactly, and a twentieth with two words changed."""
    rng, words = random.Random(0), options.text.read_text("utf-8-sig").split()

    def sample_phrase(length: int) -> list[str]:
        return words[(start := rng.randrange(len(words) - length)) : start + length]

    def build_original(number: int) -> list[str]:
        rng.seed(number)
        return [word for _ in range(20) for word in sample_phrase(5)]

    with _get_planted_path(options).open("wb") as file:
        for number in range(options.records):
            kind = {9: "exact", 19: "near"}.get(number % 20, "original")
            text = build_original(number if kind == "original" else number // 40 * 20 + number % 40 // 10)
            for index in random.Random(number).sample(range(100), 2) if kind == "near" else ():
                text[index] = "changed"
            row = {"prompt": " ".join(text[:20]), "response": " ".join(text[20:]), "planted": kind}
            file.write(orjson.dumps(row) + b"\n")
    open_site(options).run_command("dataset", "import", _get_planted_path(options).stem, _get_planted_path(options))


def _get_planted_path(options: argparse.Namespace) -> Path:
    return options.directory / f"planted{options.records}.jsonl"


def measure_dedupe(options: argparse.Namespace) -> None:
    name, site = _get_planted_path(options).stem, open_site(options)
    arguments = "dataset", "derive", f"{name}-unique", "--from", name, "--dedupe"
    measure(f"dedupe of {options.records:,}", "-m", "webapp", *arguments, **site.environment)
    lines = site.run("dataset", "export", f"{name}-unique", "--format", "rankings").stdout.split("\n")[:-1]
    print("Left:", Counter(orjson.loads(line)["meta"]["planted"] for line in lines))


def measure_dedupe_peer(options: argparse.Namespace) -> None:
    code = (
        "import sys; from benchmarks.datasets import deduplicate_with_datasketch; "
        "deduplicate_with_datasketch(sys.argv[1])"
    )
    measure(f"datasketch on {options.records:,}", "-c", code, _get_planted_path(options))


def deduplicate_with_datasketch(path: str) -> None:
    """Word bigrams and a threshold of 0.8, with its batch interface. It writes no dataset."""
    from datasketch import MinHash, MinHashLSH

    def build_shingles(line: bytes) -> list[bytes]:
        row = orjson.loads(line)
        kinds.append(row["planted"])
        tokens = re.findall(r"\w+", f"{row['prompt']} {row['response']}".casefold())
        return [f"{a} {b}".encode() for a, b in pairwise(tokens)]

    index, kinds, left = MinHashLSH(threshold=0.8, num_perm=128), list[str](), Counter[str]()
    with open(path, "rb") as file:
        for number, signature in enumerate(MinHash.generator(map(build_shingles, file), num_perm=128)):
            if not index.query(signature):
                index.insert(number, signature, check_duplication=False)
                left[kinds[number]] += 1
    print("Left:", left, file=sys.stderr)


def main() -> None:
    steps = {
        step.__name__: step
        for step in (
            prepare,
            measure_commands,
            measure_peer,
            measure_pages,
            write_planted_duplicates,
            measure_dedupe,
            measure_dedupe_peer,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("step", choices=steps, nargs="+")
    parser.add_argument("--tasks", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--records", type=int, default=100_000)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for step in options.step:
        steps[step](options)


if __name__ == "__main__":
    main()
