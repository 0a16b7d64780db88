"""Whether each method learns with its default settings: real runs on SmolLM2-135M, through the command line.

python -m benchmarks.methods DIRECTORY --pairs PAIRS.json --text BOOK [RUN...]

PAIRS holds Alpaca rows with `output`, `chosen` and `rejected`. DIRECTORY keeps the models, so `dpo` can follow `sft`
and `ppo` can follow `reward-brief` in a later call.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import httpx

from tests.support.requirements import SMALL_MODEL
from tests.support.site import Site

MARKER, ENDING = "Ahoy!", "Fair winds!"
MODELS = {"base": SMALL_MODEL, "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct"}
MODELS["encoder"] = "sentence-transformers/all-MiniLM-L6-v2"
RUNS = {
    "sft": "sft --model base --dataset marked",
    "dpo": "dpo --model sft --dataset styled",
    "qlora": "sft --model base --dataset marked --tuning qlora --epochs 1",
    "full": "sft --model base --dataset marked --tuning full --epochs 1",
    "cpo": "cpo --model base --dataset polite",
    "kto": "kto --model base --dataset thumbs --validation more-thumbs",
    "grpo": "grpo --model base --dataset sums --validation more-sums --checker answer --max-new-tokens 12",
    "reward": "reward --model base --dataset polite",
    "reward-encoder": "reward --model encoder --dataset polite",
    "reward-brief": "reward --model encoder --dataset brief",
    "ppo": "ppo --model base --dataset polite --reward-model reward-brief --max-new-tokens 32 --held-out 0.2",
    "distill": "distill --model base --dataset marked --teacher teacher",
    "distill-answers": "distill --model base --dataset marked --teacher teacher --imitate answers --max-new-tokens 48",
    "pretrain": "pretrain --model base --dataset book",
    "scratch": "pretrain --from-scratch tiny --dataset book --epochs 5",
}


def format_question(row: dict[str, str]) -> str:
    return f"{row['instruction']}\n\n{row['input']}".strip()


def set_up(site: Site, rows: list[dict[str, str]], text: Path, runs: list[str]) -> None:
    def add_marker(row: dict[str, str]) -> str:
        return f"{MARKER} {row['output']}"

    thumbs = [
        {"prompt": format_question(row), "completion": row["rejected" if i % 2 else "chosen"], "label": not i % 2}
        for i, row in enumerate(rows[920:992])
    ]
    sums = [{"prompt": f"What is {a} plus {b}?", "completion": str(a + b)} for a in range(2, 10) for b in range(2, 10)]
    random.Random(0).shuffle(sums)
    datasets = {
        "thumbs": thumbs[:40],
        "more-thumbs": thumbs[40:],
        "sums": sums[:24],
        "more-sums": sums[24:48],
        "marked": [{"prompt": format_question(row), "completion": add_marker(row)} for row in rows[:120]],
        "styled": [
            {"prompt": format_question(row), "chosen": f"{add_marker(row)} {ENDING}", "rejected": add_marker(row)}
            for row in rows[120:320]
        ],
        "polite": [
            {"prompt": format_question(r), "chosen": r["chosen"], "rejected": r["rejected"]} for r in rows[320:620]
        ],
        "brief": [
            {"prompt": format_question(row), "chosen": row["output"], "rejected": f"{row['output']} {row['chosen']}"}
            for row in rows[620:920]
        ],
        "book": [{"text": paragraph} for paragraph in text.read_text("utf-8-sig").split("\n\n")[100:500]],
    }
    needed = {word for run in runs for word in RUNS[run].split()}
    for name in needed & datasets.keys():
        (path := site.home / f"{name}.json").write_text(json.dumps(datasets[name]))
        site.run_command("dataset", "import", name, path)
    for name in (needed & MODELS.keys()) - {model["name"] for model in site.run_command("model", "list")}:
        site.run_command("model", "add", name, MODELS[name])


def count_marked_answers(site: Site, model: str, rows: list[dict[str, str]]) -> int:
    key = site.run_command("user", "admin", "--role", "admin", "--api-key")["api_key"]
    with httpx.Client(base_url=site.url, headers={"Authorization": f"Bearer {key}"}, timeout=120) as api:
        requests = [{"model": model, "messages": [{"role": "user", "content": format_question(row)}]} for row in rows]
        replies = [
            api.post("/v1/chat/completions", json=request | {"temperature": 0, "max_tokens": 4}) for request in requests
        ]
    return sum(reply.json()["choices"][0]["message"]["content"].startswith(MARKER) for reply in replies)


def describe(result: dict[str, Any]) -> str:
    before, after = result["held_out"]["before"], result["held_out"]["after"]
    names = [name for name in ("loss", "accuracy", "reward", "kl") if name in after]
    changes = "; ".join(f"{name} {before[name]:.3f} → {after[name]:.3f}" for name in names)
    memory = f"{result['peak_memory_mb']:,} MB | {result['estimated_memory_mb']:,} MB"
    start = f"{result['losses'][0]:.4f} | {result['held_out_examples']}"
    return f"{start} | {changes} | {result['train_seconds']:.0f} s | {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    options = parser.parse_intermixed_args()
    rows = json.loads(options.pairs.read_bytes())
    with Site(options.directory).serve() as site:
        set_up(site, rows, options.text, options.runs)
        print("| Run | First loss | Held out | Before → after | Training | Peak memory | Its estimate |")
        for name in options.runs:
            site.run("model", "delete", name)
            result = site.run_command("train", *RUNS[name].split(), "--name", name, "--wait")
            print(f"| {name} | {describe(result)} |", flush=True)
        if "sft" in options.runs:
            for model in "sft", "base":
                print(
                    f"{model} starts {count_marked_answers(site, model, rows[-50:])} of 50 unseen answers with {MARKER}"
                )


if __name__ == "__main__":
    main()
