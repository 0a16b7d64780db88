"""Ending a battle: with a vote, which also becomes a preference record, or without one."""

from django.db import transaction

from inference.errors import Refused
from training.records import Record, Response
from webapp.accounts.models import User
from webapp.arena import self_identification, style
from webapp.arena.actions import battles
from webapp.arena.models import Battle, Choice, ExclusionReason, Vote, VoteSource
from webapp.datasets import sharing
from webapp.replies.rows import Status

SCORES: dict[str, float] = {Choice.A: 1.0, Choice.B: 0.0, Choice.TIE: 0.5, Choice.BOTH_BAD: 0.5}


@transaction.atomic
def cast_vote(user: User, battle_id: int, choice: str, seen_turns: int) -> Vote:
    """The vote, the record and the showing of the names happen together or not at all. A repeat changes nothing."""
    battle = battles.get_user_battle(user, battle_id, lock=True)
    if choice not in SCORES:
        raise Refused("Choose A, B, a tie, or both bad.")
    if battle.over:
        existing_vote = Vote.objects.filter(battle=battle, choice=choice).first()
        if existing_vote is None:
            raise Refused("This battle has ended already, so its result cannot be changed.")
        return existing_vote
    battles.check_turn_count(battle, seen_turns)
    texts = ["\n".join(turn.answers.all()[side].text for turn in battle.answered) for side in (0, 1)]
    exclusion_reason = _find_exclusion_reason(battle)
    vote = Vote.objects.create(
        battle=battle,
        user=user,
        a=battle.a,
        b=battle.b,
        choice=choice,
        score=SCORES[choice],
        blind=battle.blind,
        flaw=exclusion_reason,
        counts_in="" if exclusion_reason else VoteSource.BLIND if battle.blind else VoteSource.NAMED,
        **dict(zip(Vote.STYLE, style.compute_style_difference(*map(style.measure_style, texts)), strict=True)),
    )
    if not battle.failure_reason:
        sharing.share(user, sharing.Kind.ARENA, battles.format_origin(battle), _build_record(battle, vote))
    _finish_battle(battle)
    return vote


@transaction.atomic
def reveal_failed_battle(user: User, battle_id: int) -> None:
    """Show the names of a battle that left nothing to vote on."""
    battle = battles.get_user_battle(user, battle_id, lock=True)
    if not battle.failure_reason:
        raise Refused("The names appear once you have voted.")
    _finish_battle(battle)


def _finish_battle(battle: Battle) -> None:
    battle.over = True
    battle.save(update_fields=["over"])


def _find_exclusion_reason(battle: Battle) -> str:
    if battle.failure_reason:
        return battle.failure_reason
    if battle.is_truncated:
        return ExclusionReason.CUT_OFF
    seen = "\n".join(answer.text for turn in battle.history for answer in turn.answers.all())
    return (
        ExclusionReason.NAMED
        if battle.blind and self_identification.is_self_identifying(seen, [battle.a, battle.b])
        else ""
    )


def _build_record(battle: Battle, vote: Vote) -> Record:
    """A record has one context and a battle has two. It gets the winner's, then the two answers to the last message."""
    winner = int(vote.choice == Choice.B)
    responses = [
        Response(
            answer.text,
            rank=int(vote.score != 0.5 and side != winner),
            complete=answer.status == Status.DONE,
            model=(battle.a, battle.b)[side].name,
            bad=vote.choice == Choice.BOTH_BAD,
            reasoning=answer.reasoning,
            tool_calls=answer.tool_calls,
        )
        for side, answer in enumerate(battle.answered[-1].answers.all())
    ]
    context, other = (battles.build_conversation(battle.answered, side)[:-1] for side in (winner, 1 - winner))
    meta = {"blind": battle.blind, "vote": vote.choice} | ({"other_context": other} if other != context else {})
    return Record(context, responses, meta=meta)
