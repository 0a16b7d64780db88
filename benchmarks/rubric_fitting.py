"""How far a rubric that is fitted to 40 rankings beats length, on the rankings of other prompts.

    python -m benchmarks.rubric_fitting FILE... [--draws 10]
    python -m benchmarks.rubric_fitting FILE... --judge MODEL --cache FILE --prompts 60 --max-characters 2500

A file is any that `dataset import` reads. The priors in `evaluation/rubrics/fitting.py` were chosen on the prompts
whose split point is under 0.5, so only the others are used here. `--prompts`, `--replies` and `--max-characters` bound
a judge's work. It drafts questions from pairs only with `--draft`, since it must then read every reply in every draw.
"""

import argparse
import random
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from benchmarks.judges import FileCache, start_judge
from evaluation.judge import Judge
from evaluation.rubrics.agreement import measure_agreement, select_rankings
from evaluation.rubrics.fitting import fit_rubric
from evaluation.rubrics.scoring import RubricScorer
from evaluation.transcripts import format_transcript
from training.records import Record, compute_split_point
from webapp.datasets import formats


def read_rankings(path: Path) -> list[Record]:
    return select_rankings([row.record for row in formats.read(path) if isinstance(row, formats.Row)])


def select_sample(rankings: list[Record], options: argparse.Namespace) -> list[Record]:
    """Return the rankings of `--prompts` random prompts, each with at most `--replies` random replies."""
    generator, selected = random.Random(0), []
    for record in rankings:
        if len(record.responses) > options.replies:
            record = replace(record, responses=generator.sample(record.responses, options.replies))
        size = len(format_transcript(record.context)) + sum(len(response.text) for response in record.responses)
        if compute_split_point(record) >= 0.5 and size <= options.max_characters and any(record.pairs()):
            selected.append(record)
    prompts = sorted({record.prompt for record in selected})
    selected_prompts = set(generator.sample(prompts, min(options.prompts, len(prompts))))
    return [record for record in selected if record.prompt in selected_prompts]


def measure_draw(rankings: list[Record], judge: Judge | None, seed: int, count: int) -> tuple[float, float]:
    """Return the accuracy of a rubric fitted to `count` rankings, and that of length, on other prompts."""
    draw, prompts = random.Random(seed), sorted({record.prompt for record in rankings})
    candidate_prompts = set(draw.sample(prompts, 2 * len(prompts) // 3))
    training = [record for record in draw.sample(rankings, len(rankings)) if record.prompt in candidate_prompts][:count]
    training_prompts = {record.prompt for record in training}
    testing = [record for record in rankings if record.prompt not in training_prompts]
    agreement = measure_agreement(RubricScorer(fit_rubric(training, judge=judge).rubric, judge), testing)
    return agreement.accuracy, agreement.length_baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--judge", metavar="MODEL", help="a hub name or a path; without it, style features alone")
    parser.add_argument("--cache", type=Path, default=Path("judgments.json"))
    parser.add_argument("--draft", action="store_true")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--rankings", type=int, default=40, help="in each fit")
    parser.add_argument("--prompts", type=int, default=10**6)
    parser.add_argument("--replies", type=int, default=100, help="of each ranking")
    parser.add_argument("--max-characters", type=int, default=10**6, help="of a ranking")
    options = parser.parse_args()
    with ExitStack() as stack:
        judge = start_judge(stack, options.judge) if options.judge else None
        if judge:
            judge.cache = FileCache(options.cache)
        if not options.draft:
            stack.enter_context(patch("evaluation.rubrics.feedback.MAX_PAIRS", 0))
        print("| Data | Prompts | Pairs | Rubric | Length | Mean gain | Worst draw |")
        for path in options.files:
            rankings = select_sample(read_rankings(path), options)
            draws = [measure_draw(rankings, judge, seed, options.rankings) for seed in range(options.draws)]
            accuracy, baseline = map(fmean, zip(*draws, strict=True))
            gains = [100 * (rubric - length) for rubric, length in draws]
            prompt_count = len({record.prompt for record in rankings})
            pair_count = sum(len(list(record.pairs())) for record in rankings)
            figures = f"{accuracy:.1%} | {baseline:.1%} | {fmean(gains):+.1f} | {min(gains):+.1f}"
            print(f"| {path.name} | {prompt_count} | {pair_count} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
