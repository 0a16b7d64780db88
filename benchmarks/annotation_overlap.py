"""How many judgments adaptive overlap saves at equal accuracy, by simulation with the product's own rules.

Each response has a true quality, drawn from a standard normal. An annotator sees it through normal noise of their own
size and ties neighbours that seem close. Accuracy is the share of all true pairs that the consensus gets right, where
a pair that it leaves out counts half, as a guess would.
"""

import argparse
import random
from statistics import fmean

from annotate.answers import SubmittedRanking
from annotate.consensus import compute_consensus, count_required_answers

MAX_OVERLAP = 9
TIE_WITHIN = 0.1


def simulate_ranking(qualities: list[float], noise: float, rng: random.Random) -> SubmittedRanking:
    seen = sorted(((rng.gauss(quality, noise), index) for index, quality in enumerate(qualities)), reverse=True)
    ranks, rank = [0] * len(seen), 0
    for (above, _), (value, index) in zip([seen[0], *seen], seen, strict=False):
        rank += above - value > TIE_WITHIN
        ranks[index] = rank
    return SubmittedRanking(tuple(ranks))


def compute_accuracy(qualities: list[float], answers: list[SubmittedRanking]) -> float:
    size = len(qualities)
    net = sum(
        1 if qualities[winner] > qualities[loser] else -1 for winner, loser in compute_consensus(answers, size).pairs
    )
    return 0.5 + net / (size * (size - 1))


def select_required_answers(answers: list[SubmittedRanking], size: int, overlap: int) -> list[SubmittedRanking]:
    count = 0
    while count < (required_count := count_required_answers(answers[:count], size, overlap, adaptive=True)):
        count = required_count
    return answers[:count]


def compute_fixed_cost(curve: dict[int, float], target: float) -> float:
    """The fewest judgments per task that reach `target` with fixed overlaps, mixing any two of them."""
    costs = [n for n, value in curve.items() if value >= target]
    costs += [
        low + (high - low) * (target - curve[low]) / (curve[high] - curve[low])
        for low in curve
        for high in curve
        if curve[low] < target <= curve[high]
    ]
    return min(costs, default=float("nan"))


def simulate(size: int, noise: float, tasks: int, seed: int = 0) -> list[dict[str, float]]:
    rng = random.Random(seed)
    world = []
    for _ in range(tasks):
        qualities = [rng.gauss(0, 1) for _ in range(size)]
        world.append(
            (qualities, [simulate_ranking(qualities, noise * rng.uniform(0.5, 1.5), rng) for _ in range(MAX_OVERLAP)])
        )
    curve = {
        n: fmean(compute_accuracy(truth, answers[:n]) for truth, answers in world) for n in range(1, MAX_OVERLAP + 1)
    }
    rows = []
    for overlap in (3, 5):
        used = [(truth, select_required_answers(answers, size, overlap)) for truth, answers in world]
        cost, reached = fmean(len(answers) for _, answers in used), fmean(compute_accuracy(*task) for task in used)
        saved = 1 - cost / compute_fixed_cost(curve, reached)
        rows.append({"overlap": overlap, "fixed": curve[overlap], "adaptive": reached, "cost": cost, "saved": saved})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=5000)
    options = parser.parse_args()
    print("| Responses | Noise | Overlap | Accuracy, fixed | Accuracy, adaptive | Judgments per task | Saved |")
    print("|---|---|---|---|---|---|---|")
    for size in (2, 4):
        for noise in (0.3, 0.8):
            for row in simulate(size, noise, options.tasks):
                figures = "{overlap} | {fixed:.1%} | {adaptive:.1%} | {cost:.2f} | {saved:.0%}".format(**row)
                print(f"| {size} | {noise} | {figures} |")


if __name__ == "__main__":
    main()
