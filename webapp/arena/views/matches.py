"""The arena's panel on a model's page."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.loader import render_to_string
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.arena.actions import matches
from webapp.arena.models import Vote, VoteSource
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.http import pages

CHANGES = {
    "end": matches.end_match,
    "promote": matches.promote,
    "keep-parent": matches.restore_baseline,
    "roll-back": matches.roll_back,
}


class MatchForm(forms.Form):
    baseline = forms.ModelChoiceField(
        LanguageModel.objects.visible_to(None).ready().filter_generative(),
        to_field_name="name",
        required=False,
        empty_label="Its parent",
    )
    margin = forms.FloatField(
        label="Non-inferiority margin",
        help_text="By how much its win rate may trail the baseline's and be no worse: 0.1 is 45% against 55%.",
        min_value=0,
        max_value=0.99,
        required=False,
    )


def render_model_panel(request: Request, model: LanguageModel) -> str:
    from webapp.arena import standings

    if not model.is_generative:
        return ""
    standing = standings.get_cached_standing(VoteSource.BLIND)[0] or standings.compute_standing(VoteSource.BLIND)
    rival = matches.get_opponent(model)
    context = {
        "model": model,
        "rating": next((rating for rating in standing.board.ratings if rating.model == model.name), None),
        "rival": rival,
        "form": MatchForm(auto_id="match_%s"),
        "score": rival and matches.compute_match_score(model, rival),
        "match": matches.list_active_matches().filter(model=model).first(),
        "default": catalog.get_default_model(),
    }
    return render_to_string("arena/_model_panel.html", context, request)


def describe_blind_vote_count() -> str:
    return pages.format_count(Vote.objects.filter(counts_in=VoteSource.BLIND).count(), "blind vote")


@requires(Role.ADMIN)
@require_POST
def update_match(request: Request, pk: int) -> HttpResponse:
    model, action = get_object_or_404(LanguageModel, pk=pk), request.POST.get("change", "")
    if action == "start":
        form = MatchForm(request.POST)
        if not form.is_valid():
            raise Refused("Choose a baseline that can answer, and a margin from 0 to 0.99.")
        return redirect(matches.start_match(model, form.cleaned_data["baseline"], form.cleaned_data["margin"] or 0.0))
    if action not in CHANGES:
        raise Refused("That request is not valid. Reload the page.")
    was_published = model.published
    CHANGES[action](model)
    done = "The match has ended." if action == "end" else f"New chats now start with {catalog.get_default_model()}."
    messages.success(request, done + f" {model} is no longer published." * (was_published and not model.published))
    return redirect(model)
