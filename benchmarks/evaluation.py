"""5-shot MMLU: the `eval` command on a running server, against lm-eval's transformers back end. Both in float32.

python -m benchmarks.evaluation MMLU_DIRECTORY --each 12

Ours is the whole command, with the start of its job's process. The peer's imports and model load are not counted.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

from evaluation.benchmarks.harness import load_lm_eval_config
from inference.protocol import ModelSource
from inference.sources import fetch
from tests.support.requirements import SMALL_MODEL
from tests.support.site import Site
from webapp.datasets.formats.tables import read_cells

SHOTS = 5


def build_lm_eval_task(directory: Path, subject: str) -> ConfigurableTask:
    splits = {
        split: datasets.Dataset.from_list(
            [
                {"question": row[0], "choices": row[1:5], "answer": "ABCD".index(row[5])}
                for _, row in read_cells(directory / split / f"{subject}_{split}.csv")
            ]
        )
        for split in ("test", "dev")
    }
    config = load_lm_eval_config(f"mmlu/default/mmlu_{subject}.yaml")
    return ConfigurableTask(config=config | {"custom_dataset": lambda **_: splits, "num_fewshot": SHOTS})


def run_peer(
    model: Any, directory: Path, subjects: list[str], limit: int, batch: int
) -> tuple[float, list[list[float]]]:
    model.batch_size_per_gpu = batch
    tasks = {f"mmlu_{subject}": build_lm_eval_task(directory, subject) for subject in subjects}
    started = time.perf_counter()
    samples = evaluate(model, {"tasks": tasks, "groups": {}}, limit=limit, bootstrap_iters=0)["samples"]
    seconds = time.perf_counter() - started
    return seconds, [[resp[0][0] for resp in sample["resps"]] for name in tasks for sample in samples[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with test/ and dev/")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--each", type=int, default=12, help="questions of each subject")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 8], help="the peer's sizes to try")
    options = parser.parse_args()
    subjects = sorted(path.stem.removesuffix("_test") for path in options.directory.glob("test/*_test.csv"))
    count = options.each * len(subjects)

    with tempfile.TemporaryDirectory() as scratch, Site(Path(scratch) / "home").serve() as site:
        site.run_command("model", "add", "m", options.model, "--quantize", "none", "--dtype", "float32")
        started = time.perf_counter()
        result = site.run_command("eval", "m", "mmlu", "--data", options.directory, "--shots", SHOTS, "--limit", count)
        actual_seconds = time.perf_counter() - started
    print(f"whetstone eval: {count} questions in {actual_seconds:.1f} s", flush=True)

    model = HFLM(str(fetch(ModelSource(location=options.model))), dtype="float32", device="cpu")
    run_peer(model, options.directory, subjects[:1], 1, 1)  # warm up
    trial = max(options.batches)
    trials = {batch: run_peer(model, options.directory, subjects[:1], trial, batch)[0] for batch in options.batches}
    print(
        f"lm-eval, {trial} questions by batch size:",
        {batch: round(took, 1) for batch, took in trials.items()},
        flush=True,
    )
    best = min(trials, key=trials.__getitem__)
    baseline_seconds, expected = run_peer(model, options.directory, subjects, options.each, best)
    rows = zip(result["items"], expected, strict=True)
    gap = max(abs(a - b) for item, row in rows for a, b in zip(item["loglikelihoods"], row, strict=True))
    print(f"lm-eval, batch {best}, {torch.get_num_threads()} threads: {count} questions in {baseline_seconds:.1f} s")
    print(f"{baseline_seconds / actual_seconds:.1f}x as fast; log-likelihoods differ by at most {gap:.5f}")


if __name__ == "__main__":
    main()
