"""The leaderboards of this site's own votes. Each web process keeps the last one that it worked out."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from django.db.models import Count, QuerySet

from evaluation.ratings import Leaderboard, PairOutcome, assign_ranks, fit_ratings, iter_ranking_pairs
from webapp.accounts.models import User
from webapp.arena import style
from webapp.arena.models import Vote, VoteSource
from webapp.catalog.models import LanguageModel
from webapp.datasets import judgments
from webapp.datasets.models import Judgment

MAX_SYNCHRONOUS_VOTES = (
    2000  # up to here a page works its board out itself; beyond, it shows the last one and asks for a new
)
MAX_STYLE_RANKINGS = 10_000  # the style of a ranking is read from its texts, so only the latest take part
RANKING_CACHE_SECONDS = 60  # a ranking can be amended, which does not change their number


@dataclass(frozen=True)
class Standing:
    board: Leaderboard
    votes: int
    cache_key: object  # differs once the votes do


_cache: dict[tuple[str, bool], Standing] = {}
_locks: defaultdict[tuple[str, bool], threading.Lock] = defaultdict(threading.Lock)


def compute_standing(source: str, controlled: bool = False) -> Standing:
    """The board of all votes so far. `controlled` takes out the effect of length and Markdown."""
    key = source, controlled
    with _locks[key]:
        votes, cache_key = _get_cache_state(source)
        if key not in _cache or _cache[key].cache_key != cache_key or _should_skip_cache(source, votes):
            outcomes = (
                _iter_ranking_outcomes(controlled)
                if source == VoteSource.ANNOTATORS
                else _load_vote_outcomes(source, controlled)
            )
            _cache[key] = Standing(fit_ratings(outcomes), votes, cache_key)
        return _cache[key]


def get_cached_standing(source: str, controlled: bool = False) -> tuple[Standing | None, bool]:
    """The best board to be had without a wait, if any, and whether it is up to date."""
    votes, cache_key = _get_cache_state(source)
    if votes <= (
        MAX_SYNCHRONOUS_VOTES // 10 if source == VoteSource.ANNOTATORS and controlled else MAX_SYNCHRONOUS_VOTES
    ):
        return compute_standing(source, controlled), True
    cached = _cache.get((source, controlled))
    return cached, cached is not None and cached.cache_key == cache_key


def filter_visible_ratings(user: User, board: Leaderboard) -> Leaderboard:
    """Only admins see models that are not published."""
    if user.is_admin:
        return board
    hidden = set(LanguageModel.objects.filter(published=False).values_list("name", flat=True))
    return replace(board, ratings=assign_ranks([rating for rating in board.ratings if rating.model not in hidden]))


def _get_vote_rows(source: str) -> QuerySet:
    return Judgment.objects.all() if source == VoteSource.ANNOTATORS else Vote.objects.filter(counts_in=source)


def _get_cache_state(source: str) -> tuple[int, object]:
    votes = _get_vote_rows(source).count()
    if source == VoteSource.ANNOTATORS:
        return votes, (votes, time.monotonic() // RANKING_CACHE_SECONDS)
    return votes, (votes, Vote.objects.order_by("-pk").values_list("created", flat=True).first())


def _should_skip_cache(source: str, votes: int) -> bool:
    return source == VoteSource.ANNOTATORS and votes <= MAX_SYNCHRONOUS_VOTES // 10


def _load_vote_outcomes(source: str, controlled: bool) -> list[PairOutcome]:
    rows: list[tuple]
    if controlled:
        rows = [(*row[:3], 1, row[3:]) for row in _get_vote_rows(source).values_list("a", "b", "score", *Vote.STYLE)]
    else:
        rows = [
            (*row, ())
            for row in _get_vote_rows(source).values_list("a", "b", "score").annotate(n=Count("*")).order_by()
        ]
    names = dict(LanguageModel.objects.values_list("pk", "name"))  # after the votes, so that none is missing
    return [PairOutcome(names[a], names[b], score, count, 1, traits) for a, b, score, count, traits in rows]


def _iter_ranking_outcomes(controlled: bool) -> Iterator[PairOutcome]:
    """People who rank the same responses are not independent witnesses, so together they weigh as one."""
    if controlled:
        yield from _iter_style_outcomes()
        return
    counts = Judgment.objects.aggregate(tasks=Count("task", distinct=True), all=Count("*"))
    pairs: Counter[tuple[str, str, float, float]] = Counter()
    for entries, times in judgments.count_outcomes():
        for i, j, score, weight in iter_ranking_pairs([rank for _, rank in entries]):
            pairs[entries[i][0], entries[j][0], score, weight] += times
    share = counts["tasks"] / counts["all"] if counts["all"] else 1
    yield from (PairOutcome(a, b, score, times, weight * share) for (a, b, score, weight), times in pairs.items())


def _iter_style_outcomes() -> Iterator[PairOutcome]:
    latest = Judgment.objects.order_by("-pk")[:MAX_STYLE_RANKINGS]
    annotator_counts = Counter(latest.values_list("task", flat=True))
    for judgment in latest.only("task", "data").iterator(500):
        named = [response for response in judgment.record.responses if response.model]
        traits = [style.measure_style(response.text) for response in named]
        for i, j, score, weight in iter_ranking_pairs([response.rank for response in named]):
            share = weight / max(1, annotator_counts[judgment.task])
            yield PairOutcome(
                named[i].model, named[j].model, score, 1, share, style.compute_style_difference(traits[i], traits[j])
            )
