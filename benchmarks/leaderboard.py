"""The leaderboard's pages on a large site, and the fit beside evalica's."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import orjson
import psutil

from tests.support.site import Site


def fill(votes: int, models: int) -> None:
    """Runs inside the site. Gives it that many blind votes, and as many rankings of four responses."""
    from training.records import Record, Response
    from webapp.accounts.models import User
    from webapp.arena.models import Vote
    from webapp.catalog.actions import register
    from webapp.datasets import judgments
    from webapp.datasets.models import Judgment

    if Vote.objects.exists():
        return
    draw, user = random.Random(0), User.objects.get(username="user")
    strength = {register(f"model-{i}", "ngram", published=True): draw.gauss(0, 0.7) for i in range(models)}
    pool = list(strength)

    def make_vote() -> Vote:
        a, b = draw.sample(pool, 2)
        traits = {name: draw.uniform(-1, 1) for name in Vote.STYLE}
        lead = strength[a] - strength[b] + traits["length"] + draw.gauss(0, 1.7)
        score = 0.5 if abs(lead) < 0.4 else float(lead > 0)
        return Vote(user=user, a_id=a.pk, b_id=b.pk, score=score, counts_in="blind", **traits)

    def make_ranking(number: int) -> Judgment:
        order = sorted(draw.sample(pool[:8], 4), key=lambda model: draw.gauss(-strength[model], 1.2))
        responses = [Response("Some words. " * draw.randint(5, 80), i, model=m.name) for i, m in enumerate(order)]
        return judgments.build(str(number), str(number), user.pk, Record([], responses))

    for start in range(0, votes, 1000):
        Vote.objects.bulk_create(make_vote() for _ in range(1000))
        Judgment.objects.bulk_create(map(make_ranking, range(start, start + 1000)))


def measure_milliseconds(action: Callable[[], object], times: int = 1) -> float:
    durations = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def measure_pages(site: Site) -> None:
    print("| Board | Page | Working out a new board |\n|---|---|---|")
    with site.create_http_client("user") as http:

        def get(query: str, **headers: str) -> None:
            http.get(f"/leaderboard/?{query}", headers=headers).raise_for_status()

        for query in "source=named", "source=blind", "style=1", "source=annotators", "source=annotators&style=1":
            renewing = measure_milliseconds(partial(get, query, **{"HX-Request": "true"}))
            print(f"| {query} | {measure_milliseconds(partial(get, query), 9):.0f} ms | {renewing:.0f} ms |")
    print(f"Web process: {psutil.Process(site.processes[0].pid).memory_info().rss / 2**20:.0f} MB")


def fit(votes: Path, expected: Path) -> None:
    """From a list of single votes to ratings with intervals. Evalica resamples for those."""
    import evalica

    from evaluation.ratings import fit_ratings
    from webapp.arena import vote_files

    single = [outcome._replace(votes=1) for outcome in vote_files.read_votes(votes)[0] for _ in range(outcome.votes)]
    expected_ratings = orjson.loads(expected.read_bytes())
    worst = max(abs(rating.rating - expected_ratings[rating.model]) for rating in fit_ratings(single).ratings)
    winners = {1: evalica.Winner.X, 0: evalica.Winner.Y, 0.5: evalica.Winner.Draw}
    columns = [v.a for v in single], [v.b for v in single], [winners[v.score] for v in single]
    whetstone_ms = measure_milliseconds(lambda: fit_ratings(single), 5)
    point = measure_milliseconds(lambda: evalica.bradley_terry(*columns), 5)
    resampled = measure_milliseconds(
        lambda: evalica.bootstrap(evalica.bradley_terry, *columns, n_resamples=100, bootstrap_method="percentile")
    )
    print(f"{len(single):,} votes. Largest difference from the expected ratings: {worst:.2f} points.")
    print(
        f"Ours: {whetstone_ms:.0f} ms. Evalica: {point:.0f} ms without intervals, "
        f"{resampled:.0f} ms with 100 resamples."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    on_pages, on_fit = commands.add_parser("pages"), commands.add_parser("fit")
    on_pages.add_argument("home", type=Path, help="filled on first use")
    on_pages.add_argument("--votes", type=int, default=100_000)
    on_pages.add_argument("--models", type=int, default=30)
    on_fit.add_argument("votes", type=Path)
    on_fit.add_argument("expected", type=Path, help="a JSON object of ratings")
    on_fit.add_argument("--evalica", help="the directory in which it is installed")
    options = parser.parse_args()
    if options.command == "fit":
        sys.path += filter(None, [options.evalica])
        fit(options.votes, options.expected)
    else:
        with Site(options.home) as running:
            running.sign_in("user")
            running.run_python(f"from benchmarks.leaderboard import fill; fill({options.votes}, {options.models})")
            measure_pages(running.serve(role="web"))
