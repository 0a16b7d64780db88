import io
import zipfile

import pytest
from django.core.management.color import no_style
from django.db import connection

from inference.errors import Refused
from tests.support.datasets import make_ranking, make_user_turn
from training.records import Record, Response
from webapp.accounts import personal
from webapp.datasets import actions, judgments, sharing, versions
from webapp.datasets.models import Judgment, SharedExchange


@pytest.fixture
def shared(users):
    return [sharing.share(users.user, "picked", f"chat:{n}", make_ranking(f"Q{n}", "A", "B")) for n in range(3)]


def read_prompts(version):
    return [record.prompt for record in versions.read(version)]


def test_sharing_twice_keeps_the_review_and_a_change_of_mind_drops_it(users, shared):
    sharing.review(shared[0].pk, users.admin, approve=True)
    again = sharing.share(users.user, "picked", "chat:0", make_ranking("Q0", "A", "B"), comment="Clearer")
    assert (again.pk, again.status, again.comment) == (shared[0].pk, "approved", "Clearer")
    changed = sharing.share(users.user, "picked", "chat:0", make_ranking("Q0", "B", "A"))
    assert changed.status == "pending"
    assert not sharing.review(again.pk, users.admin, approve=True)


def test_only_the_owner_withdraws(users, shared):
    sharing.withdraw(users.other, "chat:0")
    sharing.withdraw_all(users.other)
    assert SharedExchange.objects.count() == 3


def test_a_withdrawal_reaches_all_that_was_derived_but_no_frozen_version(users, shared):
    sharing.approve_pending(["picked"], users.admin, until=shared[1].pk)
    before = actions.freeze_feedback("feedback", ["picked"])
    judgments.save("ranking:1", "task:1", users.annotator.pk, shared[0].record)
    sharing.withdraw(users.user, "chat:0")
    assert read_prompts(before) == ["Q0", "Q1"]
    assert read_prompts(actions.freeze_feedback("feedback", ["picked"])) == ["Q1"]
    assert read_prompts(versions.freeze("derived", versions.read(before))) == ["Q1"]
    assert not Judgment.objects.exists()


def test_a_withdrawal_during_a_freeze_stops_it(users, shared):
    def iter_records():
        yield shared[0].record
        sharing.withdraw(users.user, "chat:0")

    with pytest.raises(Refused, match="withdrew"):
        versions.freeze("feedback", iter_records())


def test_a_person_can_take_and_erase_what_they_shared(users, shared):
    personal.export(users.user, archive := io.BytesIO())
    assert zipfile.ZipFile(archive).read("shared-exchanges.jsonl").count(b"picked") == 3
    personal.erase(users.user)
    assert not SharedExchange.objects.exists()


def test_judgments_are_amended_in_place_and_counted_by_outcome(users, django_assert_num_queries):
    def save(origin, *ranked):
        responses = [Response("Text", rank, model=model) for model, rank in ranked]
        judgments.save(origin, "task", users.annotator.pk, Record([make_user_turn("Q")], responses))

    save("p:1:a", ("x", 0), ("y", 1))
    with django_assert_num_queries(1):
        save("p:1:a", ("x", 1), ("y", 0))
    save("p:1:b", ("", 0), ("y", 1), ("x", 5))
    save("p:2:a", ("y", 2), ("x", 2))
    assert sorted(judgments.count_outcomes()) == [([("x", 0), ("y", 0)], 1), ([("x", 1), ("y", 0)], 2)]
    assert Judgment.objects.get(origin="p:2:a").record.responses[0].model == "y"


def test_the_id_of_a_withdrawn_exchange_is_not_given_again_after_a_restore(users):
    withdrawn = sharing.share(users.user, "arena", "vote:1", make_ranking("Q", "A", "B")).pk
    sharing.withdraw(users.user, "vote:1")
    with connection.cursor() as cursor:  # as a restore leaves the sequence
        table = {"table": SharedExchange._meta.db_table, "column": "id"}
        for statement in connection.ops.sequence_reset_by_name_sql(no_style(), [table]):
            cursor.execute(statement)
    assert sharing.share(users.other, "arena", "vote:2", make_ranking("R", "A", "B")).pk > withdrawn
