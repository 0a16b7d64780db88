from itertools import groupby
from typing import TYPE_CHECKING, Any

from django.http import HttpResponse
from django.shortcuts import render

from webapp.accounts.access import Request, Role, requires
from webapp.arena import style
from webapp.arena.models import VoteSource
from webapp.http import charts

if TYPE_CHECKING:
    from evaluation.ratings import Leaderboard, ModelRating

MAX_CHART_MODELS = 25
MAX_MATRIX_MODELS = 12


@requires(Role.USER)
def show_leaderboard(request: Request) -> HttpResponse:
    """Never waits for a large fit: it shows the last board, and htmx then fetches the new one."""
    from webapp.arena import standings

    source = VoteSource(request.GET["source"]) if request.GET.get("source") in VoteSource.values else VoteSource.BLIND
    controlled = request.GET.get("style") == "1"
    wait = bool(request.htmx)
    standing, fresh = (
        (standings.compute_standing(source, controlled), True)
        if wait
        else standings.get_cached_standing(source, controlled)
    )
    context: dict[str, Any] = {
        "source": source,
        "sources": VoteSource.choices,
        "controlled": controlled,
        "fresh": fresh,
    }
    if standing:
        board = standings.filter_visible_ratings(request.user, standing.board)
        partial = source == VoteSource.ANNOTATORS and controlled and standing.votes > standings.MAX_STYLE_RANKINGS
        context |= {
            "votes": standings.MAX_STYLE_RANKINGS if partial else standing.votes,
            "only_latest": partial,
            "groups": [
                _build_group(list(ratings), board) for _, ratings in groupby(board.ratings, lambda rating: rating.group)
            ],
            "effects": [(trait, *effect) for trait, effect in zip(style.FEATURE_LABELS, board.style, strict=False)],
        }
    return render(request, "arena/_board.html" if wait else "arena/leaderboard.html", context)


def _build_group(ratings: list["ModelRating"], board: "Leaderboard") -> dict[str, Any]:
    rows = [(rating.model, rating.rating, rating.low, rating.high) for rating in ratings[:MAX_CHART_MODELS]]
    names = [rating.model for rating in ratings[:MAX_MATRIX_MODELS]]
    return {
        "rows": [
            (
                rating.rank,
                rating.model,
                f"{rating.rating:.0f}",
                f"{rating.low:.0f} to {rating.high:.0f}",
                f"{rating.votes:,}",
            )
            for rating in ratings
        ],
        "chart": charts.draw_interval_chart(
            "Ratings with 95% intervals", rows, x_title="Rating", value_format="{:.0f}".format
        ),
        "charted": len(rows),
        "matrix": [(name, [_format_cell(board.head_to_head.get((name, other))) for other in names]) for name in names],
    }


def _format_cell(result: tuple[float, int] | None) -> tuple[str, str, str]:
    """The share of points, the number of votes, and a class for its colour."""
    if result is None:
        return "", "", ""
    points, votes = result
    lead = points / votes - 0.5
    shade = "even" if abs(lead) < 0.05 else ("ahead" if lead > 0 else "behind") + " far" * (abs(lead) >= 0.2)
    return f"{points / votes:.0%}", f"{votes:,}", shade
