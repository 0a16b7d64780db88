"""Training time and peak memory beside TRL: the same model, records, LoRA rank, precision and records per step.

    python -m benchmarks.training MODEL --pairs PAIRS.json --trees OASST.jsonl sft:32 dpo:32 rankings:12 grpo:8

Each side of each case runs in a fresh process, TRL's once for each of its micro-batch sizes. The ratio takes TRL's best
time, and its least memory is shown. For SFT, the size "packed" turns on TRL's packing.
"""

import argparse
import json
import operator
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.training_runs import Timing, TrainingBenchmark
from training.records import Record
from webapp.datasets import formats

# case -> (method, records a step)
CASES = {"sft": ("sft", 8), "dpo": ("dpo", 8), "rankings": ("dpo", 1), "long": ("sft", 1)}
CASES |= {"kto": ("kto", 8), "grpo": ("grpo", 4)}


def read_records(path: Path) -> list[Record]:
    return [row.record for row in formats.read(path) if isinstance(row, formats.Row)]


def make_unpaired_record(record: Record, good: bool) -> Record:
    """One answer of a pair, as an unpaired label."""
    response = (min if good else max)(record.responses, key=lambda response: response.rank)
    return Record(record.context, [replace(response, rank=0, bad=not good)])


def select_records(case: str, count: int, options: argparse.Namespace) -> list[Record]:
    """Short records from the pairs; the shortest four-way rankings; conversations of about 1,000 tokens."""

    def count_characters(record: Record) -> int:
        return sum(len(m["content"]) for m in record.context) + sum(len(r.text) for r in record.responses)

    def select_best_response(record: Record) -> Record:
        return Record(record.context, [min(record.responses, key=lambda response: response.rank)])

    if case == "grpo":
        return [Record(record.context) for record in read_records(options.pairs)[:count]]
    if case == "kto":
        return [
            make_unpaired_record(record, i % 2 == 0) for i, record in enumerate(select_records("dpo", count, options))
        ]
    if case in ("sft", "dpo"):
        records = [record for record in read_records(options.pairs) if any(record.pairs())]
        return [select_best_response(record) if case == "sft" else record for record in records[:count]]
    trees = read_records(options.trees)
    if case == "long":
        conversations = [select_best_response(record) for record in trees if len(record.context) > 1]
        return sorted(conversations, key=lambda record: abs(count_characters(record) - 4400))[:count]
    fours = [replace(record, responses=record.responses[:4]) for record in trees]
    return sorted((record for record in fours if len(list(record.pairs())) == 6), key=count_characters)[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or an absolute path")
    parser.add_argument("cases", nargs="+", metavar="CASE:RECORDS", help=", ".join(CASES))
    parser.add_argument("--pairs", type=Path, required=True, help="short instructions, each with two ranked answers")
    parser.add_argument("--trees", type=Path, help="Open-Assistant conversation trees")
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--trl-micro-batch", default="1,2,4,packed", help="its rows in one pass; few rows pad little")
    parser.add_argument("--trl-options", default="{}", help="more of its settings, as JSON")
    parser.add_argument("--one-process", action="store_true", help="quicker, but leaves memory unmeasured")
    options = parser.parse_intermixed_args()
    measure = operator.call if options.one_process else _run_in_new_process
    print("| Work | TRL | Whetstone | Ratio | TRL's memory | Whetstone's | Its estimate |", "|---" * 7 + "|", sep="\n")
    for argument in options.cases:
        case, _, count = argument.partition(":")
        method, batch_size = CASES[case]
        work = TrainingBenchmark(
            options.model, method, select_records(case, int(count), options), batch_size, options.precision
        )
        micro_batches = [
            micro_batch
            for micro_batch in options.trl_micro_batch.split(",")
            if micro_batch.isdigit() or method == "sft"
        ]
        timing = measure(work.run_whetstone)
        print(f"{argument}: Whetstone took {timing.seconds:.1f} s", file=sys.stderr)
        runs = {
            micro_batch: measure(partial(work.run_trl, micro_batch, **json.loads(options.trl_options)))
            for micro_batch in micro_batches
        }
        tried = ", ".join(f"{run.seconds:.1f} s ({micro_batch})" for micro_batch, run in runs.items())
        times = f"{tried} | {timing.seconds:.1f} s | {min(runs.values()).seconds / timing.seconds:.1f}x"
        memory = (
            f"{min(run.memory_mb for run in runs.values()):,} MB | {timing.memory_mb:,} MB | {timing.estimate_mb:,} MB"
        )
        print(f"| {argument} | {times} | {'| |' if options.one_process else memory} |", flush=True)


def _run_in_new_process(run: Callable[[], Timing]) -> Timing:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(run).result()


if __name__ == "__main__":
    main()
