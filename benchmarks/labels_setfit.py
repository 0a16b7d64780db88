"""SetFit on the same examples as `benchmarks.labels`. Needs the `setfit` package.

    python -m benchmarks.labels_setfit ENCODER TRAIN.csv TEST.csv --shots 10 --max-steps 120

SetFit trains on all the examples, while Whetstone holds out a tenth.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

from benchmarks.labels import read_records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--max-steps", type=int, default=-1, help="of contrastive training; by default one epoch")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    train, test = (
        {"text": [record.prompt for record in records], "label": [record.responses[0].text for record in records]}
        for records in (read_records(options.train, options.shots, options.seed), read_records(options.test, 0, 0))
    )
    with tempfile.TemporaryDirectory() as directory:
        started, cpu_started = time.perf_counter(), time.process_time()
        model = SetFitModel.from_pretrained(options.model)
        arguments = TrainingArguments(
            directory, num_iterations=20, max_steps=options.max_steps, save_strategy="no", report_to="none"
        )
        Trainer(model, arguments, Dataset.from_dict(train)).train()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    print(f"Trained in {seconds:.0f} s, with {cpu_seconds:.0f} s of CPU time")
    accuracy = np.mean(np.array(model.predict(test["text"])) == np.array(test["label"]))
    print(f"Accuracy on {len(test['text']):,} texts: {accuracy:.1%}")


if __name__ == "__main__":
    main()
