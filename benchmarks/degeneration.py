"""Whether a run at default settings gives more degenerate answers than its parent.

    python -m benchmarks.degeneration dpo:24 cpo:100 --pairs FILE --prompts FILE... [--sft FILE] [--model MODEL]

A case is METHOD:RECORDS, with any settings after it, as in `grpo:24:max_new_tokens=32`. An on-policy method is rewarded
for long answers, which a loop would exploit. With `--sft`, the parent is the model after SFT on that file. Both models
answer the same unseen prompts greedily, which exposes loops soonest: 20 from `--pairs`, the rest from `--prompts`.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence, Set
from pathlib import Path

from benchmarks.learning_data import MODEL, make_spec, read_prompts, sample
from inference.degeneration import is_degenerate
from inference.llm import loading
from inference.protocol import ModelSpec
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.config.task import Finished, Note, TrainingTask
from training.records import Record
from training.rewards import Case
from training.run import session
from webapp.datasets import formats

UNSEEN_PAIRS = 20


def read_records(path: Path) -> list[Record]:
    return [row.record for row in formats.read(path) if isinstance(row, formats.Row)]


def score_length(cases: Sequence[Case]) -> list[float]:
    return [len(reply["content"]) / 100 for _, reply in cases]


def train(method: str, parent: ModelSpec, records: list[Record], directory: Path, **overrides: object) -> ModelSpec:
    width = loading.measure(parent.source).width
    settings = Settings.from_defaults(method, len(records), width=width, held_out=0, **overrides)
    plan = MemoryPlan(str(loading.select_dtype()).removeprefix("torch."), settings.description.cpu_micro_tokens)
    directory.mkdir()
    for event in session.train(TrainingTask(settings, plan, directory, parent, reward=score_length), records):
        if isinstance(event, Note):
            print("  ", event.text, flush=True)
    assert isinstance(event, Finished)
    losses = event.result["losses"]
    print(f"   Learning rate {settings.learning_rate}; loss from {losses[0]:.3f} to {losses[-1]:.3f}")
    return make_spec(parent.source.location, event.directory)


def report_answers(label: str, spec: ModelSpec, prompts: list[str], parent_indices: Set[int] = frozenset()) -> set[int]:
    """Return the indices of the degenerate answers."""
    texts = [reply.text for [reply] in sample(spec, prompts, 1, seed=0, temperature=0)]
    indices = {index for index, text in enumerate(texts) if is_degenerate(text)}
    for index in [0, -1, *sorted(indices - parent_indices)[:4]]:
        print(f"   {prompts[index]!r} -> {texts[index]!r:.200}")
    changes = f"{len(indices - parent_indices)} new, {len(parent_indices - indices)} recovered"
    print(f"{label}: {len(indices)} of {len(texts)} answers are degenerate ({changes})", flush=True)
    return indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--pairs", type=Path, required=True, help="a preference dataset")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="dataset files with other prompts")
    parser.add_argument("--sft", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--answers", type=int, default=160)
    options = parser.parse_args()
    records = [record for record in read_records(options.pairs) if any(record.pairs())]
    records, unseen = records[:-UNSEEN_PAIRS], records[-UNSEEN_PAIRS:]
    prompts = [record.prompt for record in unseen] + read_prompts(options.prompts)[: options.answers - UNSEEN_PAIRS]
    with tempfile.TemporaryDirectory() as directory:
        parent = make_spec(options.model)
        if options.sft:
            parent = train("sft", parent, read_records(options.sft), Path(directory, "parent"))
        parent_indices = report_answers("The parent", parent, prompts)
        for index, case in enumerate(options.cases):
            method, count, *settings = case.split(":")
            overrides = {name: json.loads(value) for name, value in (setting.split("=") for setting in settings)}
            started, selected = time.perf_counter(), records[: int(count)]
            model = train(method, parent, selected, Path(directory, str(index)), **overrides)
            label = f"{method} on {len(selected):,} records, {time.perf_counter() - started:.0f} s"
            report_answers(label, model, prompts, parent_indices)


if __name__ == "__main__":
    main()
