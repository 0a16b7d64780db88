from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.arena.actions import battles, matches, votes
from webapp.arena.models import Choice, Turn
from webapp.http.pages import paginate
from webapp.serving import routing

RECENT_BATTLE_COUNT = 15


@requires(Role.USER)
def create_battle(request: Request) -> HttpResponse:
    running = list(matches.list_active_matches())
    match = next((candidate for candidate in running if str(candidate.pk) == request.GET.get("match")), None)
    models: list[Any] = [*battles.list_contenders(request.user), *routing.list_deployments(request.user)]
    chosen = [request.GET.get(side) or model.name for side, model in zip("ab", models[:2], strict=False)]
    again = Turn.objects.filter(battle__user=request.user, battle=_parse_int(request.GET.get("again"))).first()
    context = {
        "match": match,
        "match_has_ended": "match" in request.GET and match is None,
        "matches": running if request.user.is_admin else [match] if match else [],
        "named": request.GET.get("mode") == "named" and len(models) > 1 and match is None,
        "models": models,
        "sides": list(zip("AB", chosen, strict=False)),
        "possible": len(models) > 1 or bool(running),
        "prompt": again.prompt if again else "",
    }
    return _render(request, "arena/new.html", context)


@requires(Role.USER)
def show_battle(request: Request, pk: int) -> HttpResponse:
    """The page's script asks with `?after=` for the turns that it lacks, and for what can be done now."""
    current_battle = battles.get_user_battle(request.user, pk)
    context = {
        "battle": current_battle,
        "turns": current_battle.history[_parse_int(request.GET.get("after")) :],
        "choices": Choice.choices,
    }
    if current_battle.over and current_battle.match and request.user.is_admin:
        context["score"] = matches.compute_match_score(*matches.get_match_models(current_battle.match))
    if "after" in request.GET:
        return render(request, "arena/_update.html", context)
    return _render(request, "arena/battle.html", context)


@requires(Role.USER)
def list_battles(request: Request) -> HttpResponse:
    rows = request.user.battles.select_related("a", "b", "vote").order_by("-pk")
    return _render(request, "arena/battles.html", {"page": paginate(request, rows)})


@requires(Role.USER)
@require_POST
def submit_vote(request: Request, pk: int) -> HttpResponse:
    current_battle = battles.get_user_battle(request.user, pk)
    try:
        votes.cast_vote(request.user, pk, request.POST.get("choice", ""), _parse_int(request.POST.get("turns")))
    except Refused as error:
        messages.error(request, f"That vote was not saved. {error}")
    return redirect(current_battle)


@requires(Role.USER)
@require_POST
def reveal_models(request: Request, pk: int) -> HttpResponse:
    votes.reveal_failed_battle(request.user, pk)
    return redirect("arena:battle", pk)


@requires(Role.USER)
@require_POST
def delete_battle(request: Request, pk: int) -> HttpResponse:
    battles.delete_battle(request.user, pk)
    messages.success(request, "The battle is deleted.")
    return redirect("arena:arena")


def _render(request: Request, template: str, context: dict[str, Any]) -> HttpResponse:
    recent = request.user.battles.order_by("-pk").only("title", "over", "user")[:RECENT_BATTLE_COUNT]
    return render(request, template, context | {"recent": recent})


def _parse_int(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 18 else 0
