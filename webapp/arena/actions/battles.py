"""Starting a battle, and adding turns to it."""

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.db import transaction

from inference.errors import Busy, NotFound, Refused
from inference.messages import Message
from webapp.accounts import throttle
from webapp.accounts.models import User
from webapp.arena.actions import matches
from webapp.arena.models import Answer, Battle, Match, Turn, VoteSource
from webapp.catalog.models import Deployment, LanguageModel
from webapp.datasets import sharing
from webapp.replies.lengths import get_default_max_tokens
from webapp.replies.rows import Status, make_lease_fields
from webapp.serving import routing
from webapp.serving.targets import Target

if TYPE_CHECKING:
    from inference.protocol import Generate

MAX_PROMPT_CHARACTERS = 100_000
MAX_TURNS = 50
TURNS_PER_MINUTE = 120
MAX_CONCURRENT_BATTLES = 4
MATCH_SHARE = 0.5  # of blind battles, while a match is open


@dataclass(frozen=True)
class StartedTurn:
    turn: Turn
    work: list[tuple[Answer, "Generate"]]  # empty when the request had been carried out before


def get_user_battle(user: User, pk: int, *, lock: bool = False) -> Battle:
    """With `lock`, inside a transaction. SQLite ignores the lock, and its transactions exclude each other anyway."""
    battles = user.battles.select_for_update() if lock else user.battles.select_related("a", "b", "vote")
    battle = battles.filter(pk=pk).first()
    if battle is None:
        raise NotFound("There is no such battle.")
    return battle


def list_contenders(user: User) -> list[LanguageModel]:
    return list(LanguageModel.objects.visible_to(user).filter_generative().ready())


def list_targets(battle: Battle) -> list[Target]:
    """Return what answers on each side. A deployment's fallback is left out, since a vote counts for the model."""
    sides = (battle.a, battle.a_revision), (battle.b, battle.b_revision)
    return [Target(revision.deployment.name if revision else model.name, model, revision) for model, revision in sides]


def start_battle(
    user: User, key: str, prompt: str, *, names: list[str] | None = None, match: int | None = None
) -> StartedTurn:
    """A battle between the two `names`, or a blind one: of `match`, or of a pair that is worth a vote."""
    _check_prompt(user, prompt)
    if names:
        pair = [routing.resolve(name, user) for name in names]
        if len(pair) != 2 or pair[0].model == pair[1].model:
            raise Refused("Choose two different models that write text. A deployment counts as its model.")
    else:
        pair = list(map(Target.from_model, random.sample(_choose_blind_pair(user, match), 2)))
    with transaction.atomic():
        if existing := _find_existing_turn(user, key):
            return existing
        battle = user.battles.create(
            a=pair[0].model,
            b=pair[1].model,
            a_revision=pair[0].revision,
            b_revision=pair[1].revision,
            blind=not names,
            match=None if names else Match.objects.filter(pk=match or 0).first(),
            title=" ".join(prompt[:1000].split())[:80],
        )
        return _add_turn(battle, key, prompt)


def add_follow_up(user: User, key: str, prompt: str, battle_id: int, seen_turns: int) -> StartedTurn:
    _check_prompt(user, prompt)
    with transaction.atomic():
        if existing := _find_existing_turn(user, key):
            return existing
        battle = get_user_battle(user, battle_id, lock=True)
        if battle.over or battle.failure_reason:
            raise Refused("This battle has ended. Start a new one.")
        check_turn_count(battle, seen_turns)
        if len(battle.history) >= MAX_TURNS:
            raise Refused(f"A battle has at most {MAX_TURNS} turns. Vote, then start a new one.")
        allowed = set(LanguageModel.objects.visible_to(user).values_list("pk", flat=True))
        allowed |= {model.pk for match in matches.list_active_matches() for model in matches.get_match_models(match)}
        deployments = Deployment.objects.visible_to(user)
        targets = list_targets(battle)
        allowed |= {side.model.pk for side in targets if side.revision and side.revision.deployment in deployments}
        if not {battle.a_id, battle.b_id} <= allowed:
            raise Refused("One of the two models has been withdrawn. You can still vote.")
        return _add_turn(battle, key, prompt)


def check_turn_count(battle: Battle, seen_turns: int) -> None:
    if len(battle.history) != seen_turns:
        raise Refused("This battle has gone on in another tab. Reload the page.")
    if battle.is_writing:
        raise Refused("Wait until both answers have ended.")


def build_conversation(turns: list[Turn], side: int) -> list[Message]:
    """What the model on one side has seen and said. Its reasoning is not sent back to it."""
    messages: list[Message] = []
    for turn in turns:
        answer_text = turn.answers.all()[side].text
        messages += [{"role": "user", "content": turn.prompt}, {"role": "assistant", "content": answer_text}]
    return messages


def format_origin(battle: Battle) -> str:
    return f"arena:{battle.pk}"


@transaction.atomic
def delete_battle(user: User, pk: int) -> None:
    """The texts go, also from future datasets. The vote stays."""
    battle = get_user_battle(user, pk, lock=True)
    sharing.withdraw(user, format_origin(battle))
    battle.delete()


def _check_prompt(user: User, prompt: str) -> None:
    if not prompt.strip():
        raise Refused("Write a message first.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise Refused(f"That message has {len(prompt):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}.")
    if "\0" in prompt:
        raise Refused("A message cannot hold a NUL character.")
    message = f"The arena takes {TURNS_PER_MINUTE} messages a minute from one person."
    throttle.count(f"arena:{user.pk}", limit=TURNS_PER_MINUTE, seconds=60, message=message)


def _choose_blind_pair(user: User, match: int | None) -> list[LanguageModel]:
    from webapp.arena import pairing, standings

    if match is not None:
        return matches.get_match_models(matches.find_match(match))
    models = list_contenders(user)
    # Anybody can tell plain continuation from a chat model, so it takes part only when there are too few of those.
    chatting = [model for model in models if model.info.get("chat_template")]
    by_name = {model.name: model for model in (chatting if len(chatting) > 1 else models)}
    running = list(matches.list_active_matches())
    if running and (len(by_name) < 2 or random.random() < MATCH_SHARE):
        return matches.get_match_models(random.choice(running))
    if len(by_name) < 2:
        raise Refused("The arena needs two models that can answer.")
    return [
        by_name[name] for name in pairing.sample_pair(list(by_name), standings.compute_standing(VoteSource.BLIND).board)
    ]


def _find_existing_turn(user: User, key: str) -> StartedTurn | None:
    """The result of this same request, if it has come before. The lock makes two that come together take turns."""
    User.objects.select_for_update(no_key=True).get(pk=user.pk)
    turn = Turn.objects.filter(key=key, battle__user=user).select_related("battle").first()
    return StartedTurn(turn, []) if turn else None


def _add_turn(battle: Battle, key: str, prompt: str) -> StartedTurn:
    from inference.protocol import Generate, Sampling

    writing = Answer.objects.filter(lease__isnull=False, status=Status.WRITING, turn__battle__user=battle.user_id)
    if writing.values("turn").distinct().count() >= MAX_CONCURRENT_BATTLES:
        raise Busy(f"You have {MAX_CONCURRENT_BATTLES} battles being answered. Wait for one of them, or stop it.")
    history = battle.answered
    turn = Turn.objects.create(battle=battle, key=key, prompt=prompt)
    work, owner = [], str(battle.user_id)
    for side, target in enumerate(list_targets(battle)):
        messages: list[Message] = [*build_conversation(history, side), {"role": "user", "content": prompt}]
        sampling = Sampling(max_tokens=get_default_max_tokens(target.model))
        request = Generate(model=target.spec, prompt=messages, sampling=sampling, truncate=True, owner=owner)
        work.append((Answer.objects.create(turn=turn, side="AB"[side], **make_lease_fields()), request))
    return StartedTurn(turn, work)
