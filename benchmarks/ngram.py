"""N-gram training and scoring beside KenLM's lmplz, build_binary and query, each as a whole command.

python -m benchmarks.ngram --kenlm kenlm/build/bin --held-out test.txt [--copies 10] CORPUS...

lmplz gets as much memory as our training took at its peak.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inference import ngram
from inference.ngram.tokenizing import END, tokenize

WHETSTONE = [sys.executable, "-m", "webapp"]
# A small parent, since a child's peak memory starts at that of the process which forks it.
TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


@dataclass
class Timed:
    seconds: float
    megabytes: float
    output: str


def time_command(*command: object, stdin: Path = Path(os.devnull)) -> Timed:
    with stdin.open("rb") as source:
        line = [sys.executable, "-S", "-c", TIMER, *map(str, command)]
        done = subprocess.run(line, stdin=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr)
    seconds, kilobytes = done.stderr.split()[-2:]
    return Timed(float(seconds), int(kilobytes) / 1024, done.stdout)


def build_corpus(paths: list[Path], copies: int = 1) -> str:
    """One sentence per non-blank line, as KenLM needs it.

    Each further copy swaps words of similar frequency and renames the rarest, so that it brings as many new n-grams
    and words as real text would, which a plain repeat would not.
    """
    tokens = tokenize("\n".join(map(ngram.read_text, paths)), "whitespace")
    counts, random, parts = np.bincount(tokens.ids)[END + 1 :], np.random.default_rng(0), []
    words, ranked = np.array(tokens.words[END + 1 :], object), np.argsort(-counts, kind="stable")
    for copy in range(copies):
        spelt = words.copy()
        if copy:
            spelt[ranked] = words[ranked[np.argsort(np.log(np.arange(len(ranked)) + 3) + random.random(len(ranked)))]]
            spelt[random.random(len(counts)) < 0.6 / counts] += str(copy)
        table = np.array(["", "", "\n", *spelt], object)
        parts.append(" ".join(table[tokens.ids]).replace(" \n  ", "\n").strip() + "\n")
    return "".join(parts)


def measure_training(args: argparse.Namespace, corpus: Path, words: int) -> None:
    arpa, runs = corpus.with_name("kenlm.arpa"), {}
    for run in range(args.runs):
        options = ["--order", args.order, "--tokenizer", "whitespace", "--json"]
        trained = time_command(*WHETSTONE, "ngram", "train", f"model-{run}", corpus, *options)
        runs.setdefault("whetstone ngram train", []).append(trained)
        memory = args.memory or f"{trained.megabytes:.0f}M"
        estimate = ["-o", args.order, "-S", memory, "-T", corpus.parent, "--text", corpus, "--arpa", arpa]
        commands = {
            "lmplz": [args.kenlm / "lmplz", "--discount_fallback", *estimate],
            "build_binary": [args.kenlm / "build_binary", "-w", "after", arpa, corpus.with_name("probing")],
        }
        for name, command in commands.items():
            runs.setdefault(name, []).append(time_command(*command))
    seconds = {name: statistics.median(run.seconds for run in results) for name, results in runs.items()}
    for name, results in runs.items():
        peak = max(run.megabytes for run in results)
        per_word = f"{seconds[name] / words * 1e6:.2f} µs and {peak * 2**20 / words:.0f} bytes a word"
        print(f"{name}: {seconds[name]:.2f} s, {peak:,.0f} MB ({per_word})")
    print(
        f"From text to a usable model: {sum(list(seconds.values())[1:]) / seconds['whetstone ngram train']:.2f}x KenLM"
    )
    with arpa.open() as file:
        expected_counts = [int(count) for count in re.findall(r"ngram \d+=(\d+)", file.read(300))]
    actual_counts = json.loads(runs["whetstone ngram train"][0].output)["ngrams"]
    print(
        f"N-grams: {actual_counts}, "
        f"{'the same as' if actual_counts == expected_counts else f'NOT {expected_counts} as in'} KenLM's"
    )


def measure_scoring(args: argparse.Namespace, directory: Path, text: Path) -> None:
    query = [args.kenlm / "query", "-v", "summary", text.with_name("probing")]
    kenlm_runs, whetstone_runs, library = [], [], []
    for _ in range(args.runs):
        kenlm_runs.append(time_command(*query, stdin=text))
        whetstone_runs.append(time_command(*WHETSTONE, "perplexity", "model-0", text, "--json"))
        start = time.perf_counter()
        ngram.evaluate(ngram.load(directory), ngram.read_text(text))
        library.append(time.perf_counter() - start)
    result = json.loads(whetstone_runs[0].output)
    expected = float(kenlm_runs[0].output.split("including OOVs:")[1].split()[0])
    print(
        f"Scoring {text.name}, {result['tokens']:,} tokens: perplexity {result['perplexity']:.4f}, KenLM {expected:.4f}"
    )
    peer, command = (statistics.median(run.seconds for run in runs) for runs in (kenlm_runs, whetstone_runs))
    for name, seconds in ("query", peer), ("whetstone perplexity", command), ("library", statistics.median(library)):
        print(f"  {name}: {seconds:.3f} s, {result['tokens'] / seconds / 1e6:.2f} M tokens/s, {peer / seconds:.2f}x")


def measure_prediction(directory: Path, text: Path) -> None:
    model, times = ngram.load(directory), []
    model.predict("")
    for line in ngram.read_text(text).split("\n")[:2000]:
        words = line.split()
        context = " ".join(words[: len(words) // 2])
        start = time.perf_counter()
        model.predict(context)
        times.append(1000 * (time.perf_counter() - start))
    print(f"Prediction: median {np.median(times):.2f} ms, 99th percentile {np.percentile(times, 99):.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="+")
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--kenlm", type=Path, required=True, help="the directory of lmplz, build_binary and query")
    parser.add_argument("--memory", help="another value for lmplz's -S, such as 500M")
    parser.add_argument("--order", type=int, default=5)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trie", action="store_true", help="also build KenLM's trie, for its size")
    parser.add_argument("--keep", type=Path, help="a directory for the texts and models, which a later run reuses")
    args = parser.parse_args()
    with nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory() as scratch:
        names = "corpus.txt", "held-out.txt", "line.txt", "home"
        corpus, held_out, line, home = (Path(scratch, name) for name in names)
        home.mkdir(parents=True, exist_ok=True)
        if not corpus.exists():
            corpus.write_text(build_corpus(args.corpus, args.copies))
        held_out.write_text(text := build_corpus([args.held_out]))
        line.write_text(text.partition("\n")[0] + "\n")
        words = sum(map(corpus.read_bytes().count, b" \n"))
        os.environ["WHETSTONE_HOME"] = str(home)
        time_command(*WHETSTONE, "model", "list")  # migrates the new home
        print(f"{words:,} words, order {args.order}, median of {args.runs}")
        if not corpus.with_name("probing").exists():
            measure_training(args, corpus, words)
        directory = next(home.rglob("ngram.json")).parent
        if args.trie:
            time_command(args.kenlm / "build_binary", "trie", corpus.with_name("kenlm.arpa"), corpus.with_name("trie"))
        sizes = {
            "ours": directory.iterdir(),
            **{name: Path(scratch).glob(name) for name in ["probing", "trie"][: 1 + args.trie]},
        }
        print(
            "Size:",
            ", ".join(f"{name} {sum(f.stat().st_size for f in files) / 1e6:.1f} MB" for name, files in sizes.items()),
        )
        for path in line, held_out, corpus:
            measure_scoring(args, directory, path)
        measure_prediction(directory, held_out)


if __name__ == "__main__":
    main()
