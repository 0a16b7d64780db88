import json
import math
import random
from collections import Counter

import pytest
from django.core.management import CommandError

from evaluation.ratings import PairOutcome, fit_ratings
from training.records import Record, Response
from webapp.arena import pairing, standings, style
from webapp.arena.actions import votes
from webapp.arena.models import Vote
from webapp.datasets import judgments

GAP = 400 * math.log10(3)


@pytest.fixture
def add_votes(users):
    def add(a, b, scores, **fields):
        fields = {"user": users.user, "a": a, "b": b, "counts_in": "blind"} | fields
        Vote.objects.bulk_create(Vote(score=score, **fields) for score in scores)

    return add


def save_ranking(user, task, **ranks):
    responses = [Response("text " * (2 - rank_index), rank_index, model=name) for name, rank_index in ranks.items()]
    judgments.save(f"{task}:{user.pk}", str(task), user.pk, Record([], responses))


@pytest.mark.parametrize(
    ("name", "header", "rows"),
    [
        ("a.csv", "model_a,model_b,winner", ["007,NA,model_a", "NA,007,model_b", "007,NA,tie (bothbad)", "NA,007,tie"]),
        ("b.csv", "\ufeffId;Winner;Left;Right", ["1;left;007;NA", "2; Right ;NA;007 ", "3;TIE;007;NA", "4;tie;007;NA"]),
        ("c.tsv", "Model A\tModel B\tWinner", ["007\tNA\t007", "NA\t007\tB", "007\tNA\tboth_bad", "007\tNA\tdraw"]),
    ],
)
def test_vote_files_as_people_save_them(command, tmp_path, name, header, rows):
    (tmp_path / name).write_text("\r\n".join([header, *rows * 100, "", ""]))
    first, second = command("leaderboard", "--votes", tmp_path / name)
    assert (first["model"], second["model"], first["votes"]) == ("007", "NA", 400)
    assert first["rating"] == pytest.approx(1000 + GAP / 2, abs=0.01)
    assert first["low"] < first["rating"] < first["high"]


def test_rows_that_are_no_blind_votes_are_left_out_and_counted(command, tmp_path, capsys):
    vote = {"model_a": "b", "model_b": "a", "winner": "a"}
    others = [{"anony": False}, {"winner": None}, {"model_b": "b"}]
    (path := tmp_path / "votes.jsonl").write_text("\n".join(json.dumps(vote | more) for more in [{}, *others]))
    assert [(row["model"], row["votes"]) for row in command("leaderboard", "--votes", path)] == [("a", 1), ("b", 1)]
    assert capsys.readouterr().err.count("Rows left out: 1 ") == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("left,right,winner\n", "holds no votes"),
        ("one,two,winner\na,b,a\n", "needs model_a, model_b and winner.*It has: one, two, winner"),
        ("left,right,winner\na,b,left\na,b,lfet\n", "Row 3 of votes.csv has the winner 'lfet'"),
        ("left,right,winner\na,,left\n", "Row 2 of votes.csv has no model under right"),
    ],
)
def test_a_bad_file_is_refused_with_its_row(command, tmp_path, text, words):
    (path := tmp_path / "votes.csv").write_text(text)
    with pytest.raises(CommandError, match=words):
        command("leaderboard", "--votes", path)


def test_annotators_who_rank_the_same_responses_do_not_narrow_the_interval(users, command):
    for task in range(40):
        save_ranking(users.annotator, task, x=0, y=int(task % 2))
    [single_annotator, _] = command("leaderboard", "--source", "annotators")
    assert (single_annotator["model"], single_annotator["rating"]) == ("x", pytest.approx(1000 + GAP / 2, abs=1))
    for task in range(40):
        save_ranking(users.admin, task, x=0, y=int(task % 2))
    assert command("leaderboard", "--source", "annotators")[0] == pytest.approx(single_annotator | {"votes": 80})
    controlled = command("leaderboard", "--source", "annotators", "--style")
    assert next(row for row in controlled if row["model"] == "x")["rating"] < single_annotator["rating"] - 30
    assert command("leaderboard") == []


def test_the_style_of_a_battle_is_kept_with_its_vote(play, users):
    styled = "# Title\n- **one**\n1. two\n```\n# code\n- no list\n```"
    assert style.measure_style(styled) == (len(styled), 1, 2, 1)
    vote = votes.cast_vote(users.user, play(texts=[styled, "- " + "x" * (3 * len(styled) - 2)]).pk, "a", 1)
    assert (vote.length, vote.headings, vote.list_items, vote.bold) == pytest.approx((-0.5, 1, 1 / 3, 1))


def test_style_control_on_the_page(models, add_votes, users, signed_in):
    add_votes(models.oak, models.elm, [1] * 240 + [0] * 60, length=0.5)
    add_votes(models.oak, models.elm, [1] * 10 + [0] * 40, length=-0.5)
    client = signed_in(users.user)
    assert client.get("/leaderboard/").context["groups"][0]["rows"][0][:3] == (1, "oak-7b", "1080")
    page = client.get("/leaderboard/?style=1")
    assert [row[0] for row in page.context["groups"][0]["rows"]] == [1, 1]
    assert page.context["effects"][0][:2] == ("Length", pytest.approx(400 * math.log10(4), abs=12))


def test_only_admins_see_unpublished_models_and_names_stay_text(models, add_votes, users, signed_in):
    add_votes(models.sapling, models.oak, [1] * 50)
    add_votes(models.oak, models.elm, [1, 0] * 50)
    assert b"sapling-dpo" in signed_in(users.admin).get("/leaderboard/").content
    page = signed_in(users.user).get("/leaderboard/")
    assert b"sapling" not in page.content
    assert [row[0] for row in page.context["groups"][0]["rows"]] == [1, 1]
    save_ranking(users.annotator, 1, **{"<img src=x>": 0, "y": 1})
    page = signed_in(users.user).get("/leaderboard/?source=annotators").content
    assert b"&lt;img src=x&gt;" in page and b"<img src=x" not in page


def test_a_large_board_is_shown_at_once_and_renewed_by_a_second_request(
    models, add_votes, users, signed_in, monkeypatch, django_assert_max_num_queries
):
    monkeypatch.setattr(standings, "MAX_SYNCHRONOUS_VOTES", 10)
    client = signed_in(users.user)
    add_votes(models.oak, models.elm, [1, 0] * 10)
    assert b'hx-trigger="load"' in client.get("/leaderboard/").content
    assert b"From 20 blind votes" in client.get("/leaderboard/", headers={"HX-Request": "true"}).content
    with django_assert_max_num_queries(5):
        assert b"hx-trigger" not in client.get("/leaderboard/").content
    add_votes(models.oak, models.elm, [1])
    page = client.get("/leaderboard/").content
    assert b"From 20 blind votes" in page and b'hx-trigger="load"' in page
    assert b"From 21 blind votes" in client.get("/leaderboard/", headers={"HX-Request": "true"}).content


def test_pairing_favours_newcomers_and_close_rivals():
    win_rates = [("a", "b", 0.5), ("a", "weak", 0.95), ("b", "weak", 0.95)]
    board = fit_ratings(
        PairOutcome(a, b, score, round(100 * abs(1 - score - share))) for a, b, share in win_rates for score in (1, 0)
    )
    random.seed(0)
    drawn = Counter(pairing.sample_pair(["a", "b", "weak"], board) for _ in range(2000))
    assert drawn["a", "b"] > 1.5 * drawn["a", "weak"] > 0
    assert sum("new" in pairing.sample_pair(["a", "b", "weak", "new"], board) for _ in range(200)) > 180
