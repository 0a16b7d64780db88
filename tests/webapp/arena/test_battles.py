import io
import random
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError, connection

from inference.errors import Busy, NotFound, Refused
from training.records import Response
from webapp.accounts import personal
from webapp.arena.actions import battles, matches, votes
from webapp.arena.models import Answer, Battle, Turn, Vote
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import sharing
from webapp.datasets.models import SharedExchange

NAMED = ["oak-7b", "elm-3b"]


def run_concurrently(action, times=6):
    def run_action(number):
        try:
            return action(number)
        except Refused as error:
            return error
        finally:
            connection.close()

    with ThreadPoolExecutor(times) as pool:
        return list(pool.map(run_action, range(times)))


def test_each_model_sees_only_its_own_answers_and_not_its_reasoning(play):
    battle = play(texts=["Mine.", "Yours."], names=NAMED)
    Answer.objects.update(reasoning="Hm.")
    play(battle, "And?")
    assert "Hm." not in str(play.requests)
    assert [[m["content"] for m in request.prompt] for request in play.requests] == [
        ["Why?", "Mine.", "And?"],
        ["Why?", "Yours.", "And?"],
    ]
    assert [request.model.name for request in play.requests] == NAMED


@pytest.mark.parametrize(
    ("choice", "score", "ranks", "pairs"),
    [("a", 1, [0, 1], [(0, 1)]), ("b", 0, [1, 0], [(1, 0)]), ("tie", 0.5, [0, 0], []), ("both_bad", 0.5, [0, 0], [])],
)
def test_a_vote_becomes_a_preference_record(play, users, choice, score, ranks, pairs):
    battle = play()
    assert not SharedExchange.objects.exists()
    vote = votes.cast_vote(users.user, battle.pk, choice, 1)
    assert (vote.score, vote.counts_in, vote.a, vote.b) == (score, "blind", battle.a, battle.b)
    record = SharedExchange.objects.get(kind="arena").record
    assert record.context == [{"role": "user", "content": "Why?"}]
    assert record.responses == [
        Response("First.", ranks[0], model=battle.a.name, bad=choice == "both_bad"),
        Response("Second.", ranks[1], model=battle.b.name, bad=choice == "both_bad"),
    ]
    assert list(record.pairs()) == pairs


def test_the_record_of_several_turns_has_the_winners_context(play, users):
    battle = play(play(), "And?", ["Third.", "Fourth."])
    votes.cast_vote(users.user, battle.pk, "b", 2)
    record = SharedExchange.objects.get().record
    assert [message["content"] for message in record.context] == ["Why?", "Second.", "And?"]
    assert [(entry.text, entry.rank) for entry in record.responses] == [("Third.", 1), ("Fourth.", 0)]
    assert record.meta["other_context"][1]["content"] == "First."


@pytest.mark.parametrize(
    ("how", "flaw", "shared"),
    [
        ({"statuses": ["done", "length"]}, "cut_off", True),
        ({"statuses": ["failed", "done"]}, "failed", False),
        ({"statuses": ["interrupted", "done"]}, "failed", False),
        ({"statuses": ["stopped", "stopped"]}, "stopped", False),
        ({"texts": ["Fine.", "Elm 3B at your service."]}, "named", True),
    ],
)
def test_a_flawed_battle_does_not_count(play, users, command, how, flaw, shared):
    vote = votes.cast_vote(users.user, play(**how).pk, "a", 1)
    assert (vote.flaw, vote.counts_in) == (flaw, "")
    assert command("leaderboard") == []
    assert SharedExchange.objects.exists() == shared


def test_a_flaw_in_an_earlier_turn_still_counts_against_the_battle(play, users):
    assert votes.cast_vote(users.user, play(play(texts=["I am oak-7b.", "No."])).pk, "a", 2).flaw == "named"


def test_a_failed_follow_up_leaves_the_good_turns_to_go_on_from_and_to_vote_on(play, users, signed_in):
    battle = play(play(), "And?", ["Half", ""], ["failed", "failed"])
    assert "The last turn is left out" in signed_in(users.user).get(battle.get_absolute_url()).text
    play(battle, "Once more?", ["", ""], ["interrupted", "done"])
    assert [message["content"] for message in play.requests[0].prompt] == ["Why?", "First.", "Once more?"]
    assert votes.cast_vote(users.user, battle.pk, "a", 3).counts_in == "blind"
    assert [entry.text for entry in SharedExchange.objects.get().record.responses] == ["First.", "Second."]


def test_a_match_says_what_it_left_out_and_rests_while_the_parent_is_archived(play, users, models, signed_in):
    match = matches.start_match(models.sapling).pk
    votes.cast_vote(users.user, play(match=match, texts=["I am oak-7b.", "No."]).pk, "a", 1)
    votes.cast_vote(users.user, play(match=match).pk, "a", 1)
    named = play(user=users.admin, names=["oak-7b", "sapling-dpo"], statuses=["length", "done"])
    votes.cast_vote(users.admin, named.pk, "a", 1)
    page = signed_in(users.admin).get(models.sapling.get_absolute_url()).text
    assert "Too few votes to tell" in page and "1 vote because an answer gave away its model." in page

    begun = play(match=match)
    LanguageModel.objects.filter(pk=models.oak.pk).update(archived=True)
    for attempt, words in (
        (lambda: play(begun), "withdrawn"),
        (lambda: play(match=match), "ended"),
        (play, "two models"),
    ):
        with pytest.raises(Refused, match=words):
            attempt()
    with pytest.raises(Refused, match="oak-7b is archived"):
        matches.start_match(LanguageModel.objects.get(pk=models.sapling.pk))


def test_named_votes_are_kept_apart(play, users, command):
    votes.cast_vote(users.user, play(names=NAMED, texts=["I am oak-7b.", "Hello."]).pk, "a", 1)
    assert command("leaderboard") == []
    assert [row["model"] for row in command("leaderboard", "--source", "named")] == NAMED


def test_nothing_on_any_page_tells_the_models_apart_before_the_vote(play, users, signed_in):
    client = signed_in(users.user)
    battle, failed = play(), play(statuses=["failed", "failed"])
    Answer.objects.filter(side="A").update(reasoning="As oak-7b, I ponder.")
    failed.turns.update(cause="The server of oak-7b is busy.")
    paths = [f"/arena/{entry.pk}/{query}" for entry in (battle, failed) for query in ("", "?after=0")]
    sent = b"".join(client.get(path).content for path in [*paths, "/arena/battles/", f"/arena/?again={battle.pk}"])
    personal.export(users.user, archive := io.BytesIO())
    sent += zipfile.ZipFile(archive).read("arena.jsonl")
    assert b"Second." in sent
    assert b"oak-7b" not in sent and b"elm-3b" not in sent
    assert client.post(f"/arena/{battle.pk}/reveal/").status_code == 400
    assert b"oak-7b is busy" in client.post(f"/arena/{failed.pk}/reveal/", follow=True).content
    voted = client.post(f"/arena/{battle.pk}/vote/", {"choice": "a", "turns": 1}, follow=True).text
    assert "elm-3b" in voted and "I ponder." in voted
    assert Vote.objects.get().counts_in == "blind"
    assert SharedExchange.objects.get().record.responses[0].reasoning == "As oak-7b, I ponder."


def test_a_battle_is_nobody_elses(play, users, signed_in):
    battle, admin = play(), signed_in(users.admin)
    assert admin.get(f"/arena/{battle.pk}/").status_code == 404
    for action in "vote", "reveal", "delete":
        assert admin.post(f"/arena/{battle.pk}/{action}/", {"choice": "a", "turns": 1}).status_code == 404
    with pytest.raises(NotFound):
        play(battle, user=users.other)


def test_a_vote_is_on_what_was_seen_and_is_final(play, users):
    battle = play(play())
    with pytest.raises(Refused, match="another tab"):
        votes.cast_vote(users.user, battle.pk, "a", 1)
    assert votes.cast_vote(users.user, battle.pk, "a", 2) == votes.cast_vote(users.user, battle.pk, "a", 2)
    with pytest.raises(Refused, match="cannot be changed"):
        votes.cast_vote(users.user, battle.pk, "b", 2)
    with pytest.raises(Refused, match="has ended"):
        play(battle)
    with pytest.raises(Refused, match="Wait until"):
        votes.cast_vote(users.user, play(statuses=["done", "writing"]).pk, "a", 1)
    assert Vote.objects.count() == 1


def test_a_vote_that_cannot_be_saved_whole_leaves_the_names_hidden(play, users, monkeypatch):
    def raise_disk_full(*arguments):
        raise OperationalError("database or disk is full")

    battle = play()
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(sharing, "share", raise_disk_full)
        votes.cast_vote(users.user, battle.pk, "a", 1)
    assert not (Vote.objects.exists() or Battle.objects.get().over)
    assert votes.cast_vote(users.user, battle.pk, "a", 1).counts_in == "blind"


@pytest.mark.django_db(transaction=True)
def test_requests_that_arrive_together_are_carried_out_once(play, users):
    battle = play()
    results = run_concurrently(lambda number: votes.cast_vote(users.user, battle.pk, "ab"[number % 2], 1))
    assert [result for result in results if not isinstance(result, Refused)] == [Vote.objects.get()] * 3
    assert SharedExchange.objects.count() == 1
    begun = run_concurrently(lambda number: battles.start_battle(users.user, "same", "Hello"))
    assert sorted(len(entry.work) for entry in begun) == [0, 0, 0, 0, 0, 2]
    assert Turn.objects.filter(key="same").count() == 1


def test_deleting_takes_the_texts_and_leaves_the_vote(play, users, models, command):
    first, second = play(), play()
    for battle in first, second:
        votes.cast_vote(users.user, battle.pk, "a", 1)
    before = command("leaderboard")
    battles.delete_battle(users.user, first.pk)
    assert [exchange.origin for exchange in SharedExchange.objects.all()] == [f"arena:{second.pk}"]
    personal.erase(users.user)
    assert not (Turn.objects.exists() or SharedExchange.objects.exists())
    assert (Vote.objects.count(), command("leaderboard")) == (2, before)
    with pytest.raises(Refused, match="arena vote"):
        catalog.delete(models.elm)


def test_limits_and_bad_choices(play, users, models):
    for how, words in [
        ({"prompt": " \n"}, "Write a message"),
        ({"prompt": "x" * 100_001}, "100,000"),
        ({"prompt": "a\0"}, "NUL"),
        ({"names": ["oak-7b", "oak-7b"]}, "two different"),
        ({"names": ["oak-7b", "sapling-dpo"]}, "no model called"),
        ({"match": 999}, "has ended"),
    ]:
        with pytest.raises(Refused, match=words):
            play(**how)
    battle = play()
    for number in range(battles.MAX_CONCURRENT_BATTLES):
        battles.start_battle(users.user, str(number), "Hello")
    with pytest.raises(Busy):
        play()
    catalog.publish(models.elm, False)
    with pytest.raises(Refused, match=r"^One of the two models has been withdrawn"):
        play(battle)
    with pytest.raises(Refused, match="needs two models"):
        play()


def test_blind_pairs_take_either_side_and_leave_out_what_would_be_obvious(play, users, models):
    catalog.register("trigram", "ngram", published=True)
    random.seed(0)
    drawn = Counter((battle.a.name, battle.b.name) for battle in (play() for _ in range(16)))
    assert set(drawn) == {("oak-7b", "elm-3b"), ("elm-3b", "oak-7b")}
    matches.start_match(models.sapling)
    drawn = Counter(frozenset([battle.a.name, battle.b.name]) for battle in (play() for _ in range(16)))
    assert set(drawn) == {frozenset(NAMED), frozenset(["oak-7b", "sapling-dpo"])}


def test_a_match_from_its_start_to_promotion_and_back(play, users, models, signed_in):
    admin, change = signed_in(users.admin), f"/arena/matches/{models.sapling.pk}/"
    catalog.make_default(models.elm)
    assert signed_in(users.annotator).post(change, {"change": "start"}).status_code == 403
    assert admin.post(f"/arena/matches/{models.oak.pk}/", {"change": "start"}).status_code == 400
    link = admin.post(change, {"change": "start"}).url
    assert b"sapling" not in signed_in(users.user).get(link).content
    for result in ["win"] * 9 + ["tie"]:
        battle = play(play(match=models.sapling.match.pk))
        votes.cast_vote(users.user, battle.pk, "tie" if result == "tie" else "ab"[battle.b == models.sapling], 2)
    score = matches.compute_match_score(models.sapling, models.oak)
    assert (score, score.verdict) == (matches.MatchScore(9, 1, 0, baseline="oak-7b"), "better")
    assert (score.win_rate.value, score.win_rate.low) == pytest.approx((0.95, 0.5504), abs=1e-3)
    assert matches.compute_match_score(models.oak, models.sapling).verdict == "worse"
    assert b"Better: win rate" in admin.get(models.sapling.get_absolute_url()).content
    admin.post(change, {"change": "promote"})
    assert (catalog.get_default_model(users.user), matches.list_active_matches().count()) == (models.sapling, 0)
    admin.post(change, {"change": "roll-back"})
    assert catalog.get_default_model(users.user) == models.elm
    assert models.sapling not in battles.list_contenders(users.user)
    admin.post(change, {"change": "keep-parent"})
    assert catalog.get_default_model(users.user) == models.oak


def test_a_match_takes_any_baseline_and_a_margin_and_keeps_them_after_it_ends(play, users, models, signed_in):
    admin, change = signed_in(users.admin), f"/arena/matches/{models.sapling.pk}/"
    assert admin.post(change, {"change": "start", "baseline": "sapling-dpo"}).status_code == 400
    admin.post(change, {"change": "start", "baseline": "elm-3b", "margin": 0.2})
    battle = play(play(match=models.sapling.match.pk))
    assert {battle.a, battle.b} == {models.sapling, models.elm}
    tie = {"user": users.user, "a": models.sapling, "b": models.elm, "score": 0.5, "counts_in": "blind"}
    Vote.objects.bulk_create(Vote(**tie) for _ in range(100))
    admin.post(change, {"change": "end"})
    assert not matches.list_active_matches().exists()
    assert "No worse than elm-3b within 20 points" in admin.get(models.sapling.get_absolute_url()).text


def test_a_deployment_takes_part_with_its_prompt_and_without_its_fallback(play, models, command):
    options = "--model", "sapling-dpo", "--system-prompt", "Be brief.", "--fallback", "elm-3b"
    command("deployment", "create", "support", *options)
    battle = play(play(names=["support", "oak-7b"]), "And?")
    spec = play.requests[0].model
    assert (battle.a, spec.system_prompt, spec.fallback) == (models.sapling, "Be brief.", None)
