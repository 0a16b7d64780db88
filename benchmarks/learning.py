"""How much a model learns from a few rankings, with simulated annotators.

    python -m benchmarks.learning DIRECTORY --prompts FILE... --recipes improve dpo --rankings 40 --noise 0 0.2

Four answers to each prompt are sampled as a project does by default, but cut at 96 tokens, and ranked by a preference
of `learning_preferences`. With noise, that share of the rankings is a random order. The tuned model then answers 100
unseen prompts as it is served, and the same preference compares each answer with four of the parent's. A tie is half a
win, and a degenerate answer of the tuned model always loses. A larger model scores the answers' fluency and relevance.

Recipes are `parent`, `improve`, any method of `train`, or `trl`, each with any settings, as in `dpo:learning_rate=5e-5`
or `trl:learning_rate=3e-4,num_train_epochs=1`. `improve` also takes the fields of `ImproveConfig`, as in
`improve:tilt=0`. Every model answers at the parent's temperature.
Samples and results are kept in DIRECTORY, so that runs add up to a table.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning_data import MODEL, SAMPLES, UNSEEN, BenchmarkData, make_spec, sample
from benchmarks.learning_preferences import PREFERENCES, Reply, judge, larger_model
from benchmarks.training_trl import make_trainer
from inference.llm import loading
from inference.protocol import ModelSource, ModelSpec
from inference.sources import fetch
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.config.task import Finished, Note, TrainingTask
from training.improve.config import DEFAULT_CONFIG
from training.improve.prompts import split_prompts
from training.improve.session import run_improve
from training.records import Record, Response
from training.run import launch

PRECISION = "bfloat16" if loading.is_bfloat16_fast() else "float32"


def rank(groups: Sequence[Sequence[Reply]], scores: np.ndarray, noise: float, seed: int) -> list[Record]:
    random = np.random.default_rng(seed)
    for noisy_index in random.choice(len(groups), round(noise * len(groups)), replace=False):
        scores[noisy_index] = random.permutation(SAMPLES)
    return [
        Record(
            [{"role": "user", "content": group[0].prompt}],
            [
                Response(r.text, int((group_scores > score).sum()), r.complete)
                for r, score in zip(group, group_scores, strict=True)
            ],
        )
        for group, group_scores in zip(groups, scores, strict=True)
    ]


def tune(recipe: str, model: str, records: list[Record], directory: Path, seed: int) -> tuple[ModelSpec, str]:
    """The tuned model, or the parent if none was made, and the verdict on it."""
    method, _, text = recipe.partition(":")
    options = {name: json.loads(value) for name, value in (part.split("=") for part in text.split(",") if part)}
    if method == "parent":
        return make_spec(model), ""
    if method == "trl":
        defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "seed": seed}
        source = fetch(ModelSource(location=model))
        trainer = make_trainer("dpo", source, records, directory, PRECISION, **defaults | options)
        trainer.train()
        trainer.save_model(directory / "model")
        return make_spec(model, directory / "model"), ""
    config_options = {name: options.pop(name) for name in list(options) if hasattr(DEFAULT_CONFIG, name)}
    settings = Settings.from_defaults(method, len(records), seed=seed, **{"max_length": 1024} | options)
    task = TrainingTask(settings, MemoryPlan(PRECISION, 2048), directory, make_spec(model))
    if method == "improve":
        task = replace(task, validation=split_prompts(records).held_out)
        events = run_improve(task, records, replace(DEFAULT_CONFIG, **config_options))
    else:
        events = launch.run_task(task, records)
    for event in events:
        if isinstance(event, Note):
            print("  ", event.text, flush=True)
    assert isinstance(event, Finished)
    print("  ", {name: event.result[name] for name in ("reward_model", "checks") if name in event.result})
    tuned = make_spec(model, event.directory)
    return tuned, event.result["verdict"] if event.directory else "no model"


def compute_metrics(preference: str, replies: list[Reply], parents: list[list[Reply]]) -> dict[str, float]:
    parent_scores = judge(preference, [reply for group in parents for reply in group]).reshape(len(replies), -1)
    scores = judge(preference, replies)[:, None]
    wins = ((scores > parent_scores) + 0.5 * (scores == parent_scores)).mean(1) * np.isfinite(scores[:, 0])
    return {
        "win rate": wins.mean(),
        "±": 1.96 * wins.std(ddof=1) / np.sqrt(len(wins)),
        "broken": np.mean([reply.is_degenerate for reply in replies]),
        "loss": larger_model.compute_loss(replies),
        "on topic": larger_model.measure_relevance(replies),
        "words": np.mean([len(reply.text.split()) for reply in replies]),
    }


def run_case(case: dict[str, Any], data: BenchmarkData, seed: int) -> dict[str, Any]:
    records = rank(
        data.get_ranked_replies(case["rankings"]),
        data.get_scores(case["preference"], case["rankings"]),
        case["noise"],
        seed,
    )
    with tempfile.TemporaryDirectory() as work:
        started = time.perf_counter()
        tuned, verdict = tune(case["recipe"], data.model, records, Path(work), seed)
        seconds = round(time.perf_counter() - started)
        answers = [asdict(reply) for [reply] in sample(tuned, data.test_prompts, 1, seed)]
    return {
        "case": case | {"verdict": verdict, "seconds": seconds},
        "answers": answers,
    }


def report(data: BenchmarkData) -> None:
    """Judges the runs that have not been judged, and prints them all."""
    for number, path in enumerate(sorted(data.directory.glob("run *.json"))):
        run = json.loads(path.read_text())
        if "figures" not in run:
            run["figures"] = compute_metrics(
                run["case"]["preference"], [Reply(**reply) for reply in run["answers"]], data.get_unseen_replies()
            )
            path.write_text(json.dumps(run))
        row = run["case"] | {name: round(value, 3) for name, value in run["figures"].items()}
        if not number:
            print(*row, sep="\t")
        print(*row.values(), sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--prompts", type=Path, nargs="+", help="dataset files with 300 prompts in all; needed once")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--recipes", nargs="*", default=["parent", "dpo", "improve"])
    parser.add_argument("--preferences", nargs="+", choices=PREFERENCES, default=list(PREFERENCES))
    parser.add_argument("--rankings", type=int, nargs="+", default=[40, 200])
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.2])
    parser.add_argument("--test-prompts", type=int, default=UNSEEN, help="the same for every run in the directory")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--judge-later", action="store_true", help="by a run with an empty list of --recipes")
    options = parser.parse_args()
    data = BenchmarkData(options.directory, options.model, options.prompts, options.test_prompts)
    if len(data.prompts) < UNSEEN + max(options.rankings):
        parser.error(f"There are {len(data.prompts)} usable prompts, which is too few.")
    for count, noise, recipe, preference in product(
        options.rankings, options.noise, options.recipes, options.preferences
    ):
        case = {
            "recipe": recipe,
            "rankings": count,
            "noise": float(noise),
            "preference": preference,
            "seed": options.seed,
        }
        print(case, flush=True)
        run = run_case(case, data, options.seed)
        (data.directory / f"run {' '.join(map(str, case.values()))}.json").write_text(json.dumps(run))
    if not options.judge_later:
        report(data)


if __name__ == "__main__":
    main()
