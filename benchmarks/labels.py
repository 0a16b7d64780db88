"""Accuracy and calibration of a model that is trained on labels, at default settings and as it is served.

    python -m benchmarks.labels classify ENCODER TRAIN.csv TEST.csv --shots 10
    python -m benchmarks.labels sft MODEL TRAIN.csv TEST.csv --shots 10

The files have the columns `text` and `category`. Times hold the whole run: loading, held-out scoring and saving.
"""

import argparse
import asyncio
import csv
import json
import math
import random
import tempfile
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np

from inference.llm import loading
from inference.model_cache import BACKENDS
from inference.protocol import Generate, ModelSource, ModelSpec
from inference.streams import collect
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.config.task import Finished, Note, TrainingTask
from training.data.answer_format import infer_answer_format
from training.records import Record, Response
from training.run import session

CONCURRENT_REQUESTS = 64
CALIBRATION_BINS = 10


def read_records(path: Path, shots: int, seed: int) -> list[Record]:
    """Return `shots` random records of each label, or all records if `shots` is 0."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(seed).shuffle(rows)
    counts: Counter[str] = Counter()
    records = []
    for row in rows:
        counts[row["category"]] += 1
        if not shots or counts[row["category"]] <= shots:
            records.append(Record([{"role": "user", "content": row["text"]}], [Response(row["category"])]))
    return records


def train(method: str, location: str, records: list[Record], directory: Path, **overrides: object) -> ModelSpec:
    """Return the spec with which the catalog would serve the trained model."""
    is_sft = method == "sft"
    base = ModelSpec(name="model", kind="causal" if is_sft else "encoder", source=ModelSource(location=location))
    width = loading.measure(base.source).width
    settings = Settings.from_defaults(method, len(records), width=width, has_labels=is_sft, **overrides)
    plan = MemoryPlan(str(loading.select_dtype()).removeprefix("torch."), settings.description.cpu_micro_tokens)
    task = TrainingTask(settings, plan, directory, base, answer_format=infer_answer_format(records))
    print(settings)
    started, cpu_started = time.perf_counter(), time.process_time()
    for event in session.train(task, records):
        if isinstance(event, Note):
            print(event.text, flush=True)
    assert isinstance(event, Finished)
    print(
        f"Trained in {time.perf_counter() - started:.0f} s, with {time.process_time() - cpu_started:.0f} s of CPU time"
    )
    source = ModelSource(location=str(event.directory))
    if not is_sft:
        return ModelSpec(name="tuned", kind="classifier", source=source)
    fields = {"adapter": source, "quantize": "int8", "temperature": 0, "answer_format": event.answer_format}
    return base.model_copy(update=fields)


async def predict(spec: ModelSpec, records: list[Record]) -> list[dict]:
    backend = import_module(BACKENDS[spec.kind]).load(spec)
    semaphore = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def predict_record(record: Record) -> dict:
        async with semaphore:
            [completion] = await collect(backend.generate(Generate(model=spec, prompt=record.context, logprobs=0)))
        confidence = math.exp(sum(token.logprob for token in completion.tokens))
        is_correct = completion.text == record.responses[0].text
        return {"label": completion.text, "confidence": confidence, "correct": is_correct}

    try:
        return await asyncio.gather(*map(predict_record, records))
    finally:
        backend.close()


def compute_calibration_error(predictions: list[dict]) -> float:
    """Return the expected calibration error, over bins of equal size."""
    ordered = sorted(predictions, key=lambda prediction: prediction["confidence"])
    gaps = np.array([prediction["confidence"] - prediction["correct"] for prediction in ordered])
    return sum(abs(part.sum()) for part in np.array_split(gaps, CALIBRATION_BINS)) / len(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=("classify", "sft"))
    parser.add_argument("model", help="a hub name or an absolute path")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--shots", type=int, default=0, help="training examples of each label; by default all")
    parser.add_argument("--test-shots", type=int, default=0, help="test examples of each label; by default all")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of examples")
    parser.add_argument("--output", type=Path, help="a directory that keeps the model and its predictions")
    options = parser.parse_args()
    records = read_records(options.train, options.shots, options.seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.output or Path(temporary_directory)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        spec = train(options.method, options.model, records, directory)
        predictions = asyncio.run(predict(spec, read_records(options.test, options.test_shots, options.seed)))
        (directory / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in predictions))
    accuracy = np.mean([prediction["correct"] for prediction in predictions])
    labels = {record.responses[0].text for record in records}
    invented_count = sum(prediction["label"] not in labels for prediction in predictions)
    print(f"Accuracy on {len(predictions):,} texts: {accuracy:.1%}, with {invented_count} invented labels")
    print(f"Expected calibration error: {compute_calibration_error(predictions):.1%}")


if __name__ == "__main__":
    main()
