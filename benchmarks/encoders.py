"""Masked language modelling beside transformers' Trainer: the same model, windows of text and batch size.

    python -m benchmarks.encoders TEXT small sentence-transformers/all-MiniLM-L6-v2

A model is a size to start from scratch, or an encoder. Trainer runs without dropout and with fused AdamW, in each
precision and kind of attention. Its batches are cut from the whole text sorted by length, so that it pads as little as
`group_by_length` does on a large dataset. Ours get the same windows shuffled. Times hold no loading or tokenizing.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from inference.llm import loading
from inference.protocol import ModelSource, ModelSpec
from inference.textfiles import read_text
from training.config.estimate import MemoryPlan
from training.config.settings import SIZES, Settings
from training.config.task import TrainingTask
from training.records import Record, Response
from training.run.loop import TrainingLoop
from training.run.memory import disable_malloc_trim
from training.run.session import load_method


def time_trainer(directory: Path, rows: list[dict[str, Any]], batch: int, bfloat16: bool, attention: str) -> float:
    model = transformers.AutoModelForMaskedLM.from_pretrained(
        directory, attn_implementation=attention, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    arguments = transformers.TrainingArguments(
        str(directory),
        per_device_train_batch_size=batch,
        num_train_epochs=1,
        bf16=bfloat16,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(transformers.AutoTokenizer.from_pretrained(directory))
    trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def compare(name: str, records: list[Record], steps: int, directory: Path) -> None:
    spec = None if name in SIZES else ModelSpec(name=name, kind="encoder", source=ModelSource(location=name))
    settings = Settings.from_defaults("mlm", from_scratch="" if spec else name)
    plan = MemoryPlan(str(loading.select_dtype()).removeprefix("torch."), settings.description.cpu_micro_tokens)
    method = load_method(TrainingTask(settings, plan, directory, spec), records)
    method.student.save(directory)
    size, tokenizer = settings.batch_size, transformers.AutoTokenizer.from_pretrained(directory)
    ordered = sorted((example for record in records for example in method.encode(record)), key=lambda e: -e.size)
    starts = [(len(ordered) - size) * (2 * step + 1) // (2 * steps) for step in range(steps)]
    examples = [example for start in starts for example in ordered[start : start + size]]
    rows = [
        {"input_ids": [tokenizer.cls_token_id, *e.sequences[0].ids.tolist(), tokenizer.sep_token_id]} for e in examples
    ]
    random.Random(0).shuffle(examples)
    loop, start = TrainingLoop(method), time.perf_counter()
    for step in range(steps):
        loop.run_step(examples[step * size : (step + 1) * size], step, settings.learning_rate)
    whetstone_seconds = time.perf_counter() - start
    print(f"{name}, {sum(len(row['input_ids']) for row in rows):,} tokens in {steps} steps: {whetstone_seconds:.2f} s")
    for bfloat16, attention in [(False, "sdpa"), *[(True, "sdpa"), (True, "eager")] * loading.is_bfloat16_fast()]:
        baseline_seconds = time_trainer(directory, rows, size, bfloat16, attention)
        print(
            f"  Trainer, {'bfloat16' if bfloat16 else 'float32'}, {attention}: {baseline_seconds:.2f} s, "
            f"{baseline_seconds / whetstone_seconds:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    disable_malloc_trim()
    records = [Record([], [Response(text)]) for text in read_text(args.text).split("\n\n") if text.strip()]
    for name in args.models:
        with tempfile.TemporaryDirectory() as directory:
            compare(name, records, args.steps, Path(directory))


if __name__ == "__main__":
    main()
