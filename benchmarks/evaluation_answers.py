"""Whether the scores are right, on the publishers' files.

python -m benchmarks.evaluation_answers gold DATA                  # reference answers pass, and spoiled ones fail
python -m benchmarks.evaluation_answers likelihoods DATA EXPECTED  # against lm_eval_TASK.json, written by lm-eval
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evaluation.benchmarks.base import Doc
from tests.support.benchmarks import build_benchmark, make_endpoint_model
from tests.support.mock_endpoint import MockEndpoint
from tests.support.requirements import SMALL_MODEL
from tests.support.site import Site

Answer = Callable[[Doc], str]


def remove_results(doc: Doc) -> str:
    return re.sub(r"\breturn\b.*", "return NotImplemented", doc["code"])


# For each task, the reference answer and a spoiled one.
ANSWERS: dict[str, tuple[Answer, Answer]] = {
    "squad_v2": (lambda doc: next(iter(doc["answers"]["text"]), "unanswerable"), lambda doc: "xylophone"),
    "gsm8k": (lambda doc: doc["answer"], lambda doc: doc["answer"] + "1"),
    "math500": (lambda doc: doc["solution"], lambda doc: r"\boxed{-987654}"),
    "humaneval": (lambda doc: doc["code"], lambda doc: "    return None"),
    "mbpp": (lambda doc: doc["code"], remove_results),
}


def check_gold_answers(options: argparse.Namespace) -> None:
    with MockEndpoint() as mock:
        model = make_endpoint_model(mock, "")
        for task in options.tasks or ANSWERS:
            benchmark: Any = build_benchmark(model, task, options.data)
            for name, answer in zip(("reference", "spoiled"), ANSWERS[task], strict=True):
                for question in benchmark.questions:
                    question.requests[0].resps = [answer(question.doc)]
                scores = [mark.score for mark in benchmark.score_batch(benchmark.questions)]
                odd = [position for position, score in enumerate(scores) if score != (name == "reference")]
                print(f"{task}, {name}: {scores.count(1)} of {len(scores)} right; unexpected at {odd[:10]}", flush=True)


def check_likelihoods(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch, Site(Path(scratch) / "home").serve() as site:
        site.run_command("model", "add", "m", SMALL_MODEL, "--quantize", "none", "--dtype", "float32")
        for path in sorted(options.expected.glob("lm_eval_*.json")):
            task, expected = path.stem.removeprefix("lm_eval_"), json.loads(path.read_text())[: options.limit]
            items = site.run_command("eval", "m", task, "--data", options.data, "--limit", len(expected))["items"]
            rows = zip(items, expected, strict=True)
            gap = max(abs(a - b) for item, row in rows for a, b in zip(item["loglikelihoods"], row, strict=True))
            print(f"{task}: {len(items)} items, largest difference {gap:.6f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["gold", "likelihoods"])
    parser.add_argument("data", type=Path, help="a directory with the publishers' files")
    parser.add_argument("expected", type=Path, nargs="?")
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    {"gold": check_gold_answers, "likelihoods": check_likelihoods}[arguments.check](arguments)
