"""How much traffic `--min-accuracy` leaves with the small model, and how often its promise holds on unseen messages.

Each file is the predictions.jsonl of `benchmarks.labels --output`. Each draw calibrates on a random part of it, as a
deployment does on its test set, and measures on the rest.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

from evaluation.thresholds import choose_operating_point, compute_operating_points


def measure_draw(cases: list[tuple[float, bool]], share: float, min_accuracy: float) -> tuple[float, float]:
    """Return the coverage and the accuracy on the cases after the first `share` of them."""
    boundary = int(share * len(cases))
    confidences, correct = zip(*cases[:boundary], strict=True)
    point = choose_operating_point(compute_operating_points(confidences, correct), min_accuracy)
    accepted = [is_correct for confidence, is_correct in cases[boundary:] if point and confidence >= point.threshold]
    return len(accepted) / (len(cases) - boundary), statistics.fmean(accepted or [1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path, nargs="+")
    parser.add_argument("--min-accuracy", type=float, default=0.95)
    parser.add_argument("--calibration-share", type=float, default=0.5)
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args()
    for path in options.predictions:
        cases = [(row["confidence"], row["correct"]) for row in map(json.loads, path.read_text().splitlines())]
        points = compute_operating_points(*zip(*cases, strict=True))
        best = max((point.coverage for point in points if point.accuracy >= options.min_accuracy), default=0)
        rng = random.Random(0)
        draws = [
            measure_draw(rng.sample(cases, len(cases)), options.calibration_share, options.min_accuracy)
            for _ in range(options.draws)
        ]
        coverages, accuracies = zip(*draws, strict=True)
        print(f"{path}: {len(cases):,} messages, {points[-1].accuracy:.1%} correct")
        print(f"  answered locally with the best threshold in hindsight: {best:.1%}")
        coverage, accuracy = statistics.fmean(coverages), statistics.fmean(accuracies)
        print(f"  with the calibrated one: {coverage:.1%}, at an accuracy of {accuracy:.1%}")
        print(
            f"  the promise held in {sum(value >= options.min_accuracy for value in accuracies)} of {len(draws)} draws"
        )


if __name__ == "__main__":
    main()
