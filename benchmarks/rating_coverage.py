"""How often the leaderboard's 95% intervals hold the true rating, in simulated arenas."""

import argparse
from dataclasses import dataclass

import numpy as np

from evaluation.ratings import ELO_PER_LOGIT, MEAN, PairOutcome, fit_ratings, iter_ranking_pairs


@dataclass(frozen=True)
class Arena:
    models: int
    votes: int
    ties: float = 0.0  # the share of ties between equal models
    spread: float = 120.0  # standard deviation of the true ratings
    skew: float = 0.0  # model i is drawn in proportion to (i + 1) ** -skew
    length_bias: float = 0.0  # logits that voters give to a wholly longer answer; it is then controlled for
    ranked: int = 2  # with more, each vote is a ranking of this many models


ARENAS = {
    "2 models, 30 votes": Arena(2, 30),
    "5 models, 60 votes, 20% ties": Arena(5, 60, 0.2),
    "10 models, 1,000 votes": Arena(10, 1000),
    "10 models, 1,000 votes, 40% ties": Arena(10, 1000, 0.4),
    "10 models, 1,000 votes, 80% ties": Arena(10, 1000, 0.8),
    "10 far-apart models, 1,000 votes, 20% ties": Arena(10, 1000, 0.2, spread=300),
    "40 unevenly drawn models, 5,000 votes, 30% ties": Arena(40, 5000, 0.3, skew=1),
    "10 models, 2,000 votes, length bias controlled": Arena(10, 2000, 0.2, length_bias=1.5),
    "8 models, 200 rankings of 5": Arena(8, 200, ranked=5),
}


def simulate(arena: Arena, random: np.random.Generator) -> tuple[np.ndarray, list[PairOutcome]]:
    """True ratings, and votes whose expected score follows them."""
    truth = random.normal(0, arena.spread, arena.models)
    truth += MEAN - truth.mean()
    popularity = -arena.skew * np.log(np.arange(1, arena.models + 1))
    drawn = np.argsort(-popularity - random.gumbel(size=(arena.votes, arena.models)))[:, : arena.ranked]
    if arena.ranked > 2:
        ranks = np.argsort(np.argsort(-truth[drawn] / ELO_PER_LOGIT - random.gumbel(size=drawn.shape)))
        return truth, [
            PairOutcome(str(models[i]), str(models[j]), score, weight=weight)
            for models, ranking in zip(drawn.tolist(), ranks.tolist(), strict=True)
            for i, j, score, weight in iter_ranking_pairs(ranking)
        ]
    a, b = drawn.T
    wordiness = random.normal(0, 0.4, arena.models)
    longer = np.tanh(wordiness[a] - wordiness[b] + random.normal(0, 0.5, arena.votes))
    chance = 1 / (1 + np.exp((truth[b] - truth[a]) / ELO_PER_LOGIT - arena.length_bias * longer))
    tie = 2 * arena.ties * np.minimum(chance, 1 - chance)
    draw = random.random(arena.votes)
    scores = np.where(draw < tie, 0.5, draw < chance + tie / 2)
    return truth, [
        PairOutcome(str(i), str(j), score, style=(more,) if arena.length_bias else ())
        for i, j, score, more in zip(a.tolist(), b.tolist(), scores.tolist(), longer.tolist(), strict=True)
    ]


def measure_coverage(arena: Arena, trials: int, seed: int = 0) -> float:
    random = np.random.default_rng(seed)
    covered = []
    for _ in range(trials):
        truth, votes = simulate(arena, random)
        covered += [entry.low <= truth[int(entry.model)] <= entry.high for entry in fit_ratings(votes).ratings]
    return float(np.mean(covered))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    print("| Arena | Coverage |\n|---|---|")
    for name, arena in ARENAS.items():
        print(f"| {name} | {measure_coverage(arena, trials):.1%} |")
