"""Simulated matches that are looked at after every vote: false verdicts, and the votes that a true one takes.

python -m benchmarks.rating_matches [--matches 4000] [--votes 1000]
"""

import argparse
from collections.abc import Callable

import numpy as np

from evaluation.statistics import Estimate, compute_confidence_sequence, compute_wilson_interval

INTERVALS: dict[str, Callable[[int, int], Estimate]] = {
    "Confidence sequence": lambda wins, votes: compute_confidence_sequence(wins, 0, votes - wins),
    "Wilson's interval": lambda wins, votes: compute_wilson_interval(wins / votes, votes),
}


def compute_required_wins(interval: Callable[[int, int], Estimate], max_votes: int) -> np.ndarray:
    """For each number of votes, the fewest wins that give the verdict "better". It grows by one at most."""
    needed = [2]
    for votes in range(2, max_votes + 1):
        needed.append(needed[-1] + ((interval(needed[-1], votes).low or 0) <= 0.5))
    return np.array(needed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matches", type=int, default=4000)
    parser.add_argument("--votes", type=int, default=1000)
    options = parser.parse_args()
    draws, votes = np.random.default_rng(0).random((options.matches, options.votes)), np.arange(1, options.votes + 1)
    print("| Interval | Equal models get a verdict | Median votes at a true rate of 60% | 70% | 90% |")
    for name, interval in INTERVALS.items():
        needed = compute_required_wins(interval, options.votes)
        even = (draws < 0.5).cumsum(axis=1)
        wrong = ((even >= needed) | (votes - even >= needed)).any(axis=1).mean()
        decided = [(draws < rate).cumsum(axis=1) >= needed for rate in (0.6, 0.7, 0.9)]
        waits = [
            np.median(np.where(decisions.any(axis=1), decisions.argmax(axis=1) + 1, np.inf)) for decisions in decided
        ]
        print(f"| {name} | {wrong:.1%} |", " | ".join(f"{wait:.0f}" for wait in waits), "|")
