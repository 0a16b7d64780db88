from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from inference.errors import NotFound, Refused
from tests.support.datasets import make_ranking, make_user_turn
from training.records import Record, Response, is_held_out
from webapp.datasets import actions, search, versions
from webapp.datasets.models import Block, Version

pytestmark = pytest.mark.django_db
RECORDS = [make_ranking(f"Question {number}", "Yes, é\n", f"No {number % 7}") for number in range(300)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(versions, "BLOCK_BYTES", 1000)


def test_a_version_reads_back_whole_and_by_split():
    version = versions.freeze("d", iter(RECORDS), sources=["here"], filters=["none"], labels="model")
    assert (version.kind, version.records, version.pairs, version.sources) == ("preferences", 300, 300, ["here"])
    assert version.blocks.count() > 10
    assert list(versions.read(version)) == RECORDS
    held_out = list(versions.read(version, "held-out"))
    assert held_out == list(filter(is_held_out, RECORDS))
    assert 0 < len(held_out) == version.held_out == 300 - len(list(versions.read(version, "train")))
    assert list(versions.read(version, "train", held_out=0)) == RECORDS


def test_the_hash_depends_on_the_content_alone(monkeypatch):
    first = versions.freeze("d", [*RECORDS, make_ranking("Q", "A", meta={"a": 1, "b": 2})])
    monkeypatch.setattr(versions, "BLOCK_BYTES", 5000)
    same = [*RECORDS, Record([{"content": "Q", "role": "user"}], [Response("A")], meta={"b": 2, "a": 1})]
    assert versions.freeze("other", same).content_hash == first.content_hash
    assert versions.freeze("d", same) == first
    second = versions.freeze("d", RECORDS)
    assert (second.number, Version.objects.count()) == (2, 3)
    assert second.content_hash != first.content_hash
    assert (versions.find("d"), versions.find("d@1")) == (second, first)
    for reference in "absent", "d@3", "d@", "d@one":
        with pytest.raises(NotFound):
            versions.find(reference)


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (Record([make_user_turn("Q")]), "prompts"),
        (make_ranking("Q", "A"), "instructions"),
        (Record([make_user_turn("Q")], [Response("A", bad=True)]), "preferences"),
        (make_ranking("Q", "A", "B", preferred=[]), "preferences"),
        (Record([], [Response("Prose")]), "text"),
    ],
)
def test_the_kind_follows_from_the_records(record, kind):
    assert versions.freeze("d", [record]).kind == kind


def test_a_version_is_hidden_until_it_is_whole_and_a_failure_leaves_nothing():
    def iter_then_fail():
        yield from RECORDS
        assert Block.objects.exists()
        with pytest.raises(NotFound):
            versions.find("d")
        raise Refused("The file broke off.")

    with pytest.raises(Refused, match="broke off"):
        versions.freeze("d", iter_then_fail())
    for records in [], [RECORDS[0], Record([], [Response("Prose")])]:
        with pytest.raises(Refused):
            versions.freeze("d", records)
    assert not Version.objects.exists()
    assert not Block.objects.exists()


def test_overlapping_freezes_get_a_number_each():
    def iter_and_freeze():
        yield RECORDS[0]
        assert versions.freeze("d", RECORDS[1:3]).number == 1

    assert versions.freeze("d", iter_and_freeze()).number == 2


def test_a_deleted_version_keeps_its_number_to_itself():
    versions.freeze("d", RECORDS[:1])
    actions.delete(versions.freeze("d", RECORDS[:2]))
    assert versions.freeze("d", RECORDS[:3]).number == 3


def test_the_same_records_from_a_file_with_other_faults_are_a_new_version():
    first = versions.freeze("d", RECORDS, skipped=[(3, "empty")])
    assert versions.freeze("d", RECORDS, skipped=[(3, "empty")]) == first
    assert versions.freeze("d", RECORDS, skipped=[(9, "broken")]).skipped.get().row == 9


def test_a_draft_that_could_not_be_deleted_at_once_goes_with_the_next_sweep(monkeypatch):
    def raise_disk_full(*_):
        raise OperationalError("database or disk is full")

    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(versions, "_check_disk", raise_disk_full)
        patch.setattr(versions, "discard", raise_disk_full)
        versions.freeze("d", RECORDS)
    assert Block.objects.exists()
    versions.discard_abandoned()
    assert not Block.objects.exists()


@pytest.mark.skipif(connection.vendor != "sqlite", reason="PostgreSQL's disk is not ours to look at")
def test_an_import_stops_before_the_disk_is_full(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "NAME", __file__)
    monkeypatch.setattr(versions, "RESERVE_BYTES", 2**62)
    with pytest.raises(Refused, match="disk is nearly full"):
        versions.freeze("d", RECORDS)
    assert not Version.objects.exists()


def test_a_draft_that_was_given_up_is_not_published():
    def iter_then_expire():
        yield from RECORDS
        Version.objects.update(created=timezone.now() - timedelta(hours=2))
        versions.discard_abandoned()

    with pytest.raises(Refused, match="stood still"):
        versions.freeze("d", iter_then_expire())


def test_what_a_killed_process_left_is_removed_later():
    old, recent = Version.objects.create(name="d"), Version.objects.create(name="d")
    Version.objects.filter(pk=old.pk).update(created=timezone.now() - timedelta(days=2))
    versions.discard_abandoned()
    assert list(Version.objects.all()) == [recent]


@pytest.mark.parametrize("name", ["", "a@1", "../a", "a\n", " a", "a" * 101])
def test_names_are_plain(name):
    with pytest.raises(Refused, match="name"):
        versions.freeze(name, RECORDS)


@pytest.mark.parametrize("effort", [1, 10**9])
@pytest.mark.parametrize(
    ("query", "split", "is_match"),
    [
        ("", "all", lambda record: True),
        ("", "held-out", is_held_out),
        ("YES, É", "train", lambda record: not is_held_out(record)),
        ("29 no", "all", lambda record: "29" in record.prompt),
        ("content", "all", lambda record: False),
    ],
)
def test_a_search_in_stretches_finds_each_match_once(monkeypatch, effort, query, split, is_match):
    monkeypatch.setattr(search, "MAX_SCAN_BYTES", effort)
    version = versions.freeze("d", RECORDS)
    hits, start = [], 0
    while start < version.records:
        page = search.search(version, query, split, start)
        assert page.end > start
        hits, start = hits + page.records, page.end
    assert hits == [(position, record) for position, record in enumerate(RECORDS) if is_match(record)]
