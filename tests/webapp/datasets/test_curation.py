from collections import Counter
from dataclasses import replace

import pytest
from django.core.management import CommandError

from inference.errors import Refused
from tests.support.datasets import generate_prose, make_ranking, make_user_turn, write
from training.records import Record, Response, compute_split_point
from webapp.catalog.models import LanguageModel
from webapp.datasets import actions, sharing, versions
from webapp.datasets.curation.pipeline import Pipeline
from webapp.datasets.curation.recipe import Derivation
from webapp.datasets.models import Version
from webapp.datasets.views import curating

pytestmark = pytest.mark.django_db


@pytest.fixture
def derive(command):
    def run(*options, records=None):
        if records:
            versions.freeze("d", records)
        command("dataset", "derive", "e", *(() if "--from" in options else ("--from", "d")), *options)
        return list(versions.read(versions.find("e")))

    return run


@pytest.fixture
def admin(signed_in, users):
    return signed_in(users.admin)


def test_near_duplicates_are_found_among_many_and_across_sources(derive):
    originals = [make_ranking(generate_prose(seed, 20), generate_prose(-seed)) for seed in range(1, 601)]
    copies = [make_ranking(record.prompt.replace("w", "v", 1), record.responses[0].text) for record in originals[:200]]
    versions.freeze("d", originals, labels="people"), versions.freeze("copies", copies + originals[:5], labels="model")
    assert derive("--from", "d", "--from", "copies", "--dedupe") == originals
    version = versions.find("e")
    assert version.filters == ["Exact duplicates (5 dropped)", "Near duplicates (200 dropped)"]
    assert (version.sources[0], version.labels) == (
        "Derived from d@1 (600 of 600 records)",
        "people",
    )  # No copy is left.


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ('category == "sums"', "A"),
        ("stars > 9", "B"),
        ("stars in [9, 11]", "A"),
        ("length < 3 and not cut_off", "A"),
        ('"SORRY" not in response and matches(prompt, "^[BC]$")', "C"),
        ("score >= 0.5", "C"),
        ("correct == 'yes'", "C"),
        ("length_ratio > 2", "C"),
    ],
)
def test_a_filter_reads_texts_lengths_scores_and_kept_columns(derive, expression, expected):
    judged = {"scores": [0.9, 0.1], "criteria": {"correct": ["yes", "no"]}}
    records = [
        make_ranking("A", "4", meta={"category": "sums", "stars": "9"}),
        make_ranking("B", "SORRY", meta={"category": "other", "stars": "10"}),
        make_ranking("C", "longer", "x", meta=judged),
    ]
    assert "".join(record.prompt for record in derive("--where", expression, records=records)) == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("home > away", "AD"),
        ("home * 2 > 15", "AC"),
        ("home + away == 19", "AC"),
        ("home / away > 1.5 or -home < -9", "AD"),
        ("stars > 3", "AC"),
        ("stars + 1 < 6", "A"),
        ("stars <= home", "AC"),
        ('day >= "2025-02"', "BCD"),
        ('code == "007" and len(code) == 3', "A"),
        ('code + "x" == "7x"', "B"),
        ("checked", "AC"),
    ],
)
def test_a_filter_reads_cells_as_numbers_and_passes_over_blanks(command, derive, tmp_path, expression, expected):
    table = """prompt,response,home,away,stars,day,code,checked
A,x,10,9,4,2025-01-05,007,true
B,x,3,20,,2025-02-05,7,false
C,x,9,10,"5,5",2025-03-05,,1
D,x,2,1,N/A,2025-03-05,,0
"""
    command("dataset", "import", "d", write(tmp_path / "a.csv", table))
    assert "".join(record.prompt for record in derive("--where", expression)) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--where", "category = sums"], "cannot be read"),
        (["--where", "prompt == sums"], "names sums, which is no column"),
        (["--where", "prompt > 3"], "cannot be evaluated"),
        (["--where", "prompt.__class__"], "cannot be evaluated"),
        (["--where", "length > 99"], "No record is left"),
        (["--remove", "2"], "has no record 2"),
        (["--from", "d:0"], "above 0"),
        (["--from", "d:many"], "A weight is a number"),
    ],
)
def test_a_bad_step_is_refused_and_makes_nothing(derive, options, cause):
    with pytest.raises(CommandError, match=cause):
        derive(*options, records=[make_ranking("Q", "A")])
    assert Version.objects.count() == 1


def test_a_mix_has_the_stated_shares_and_is_the_same_each_time(derive):
    for name, size in ("a", 30), ("b", 100):
        versions.freeze(name, [make_ranking(f"{name} {number}", "A") for number in range(size)])
    mixed = derive("--from", "a:3", "--from", "b@1")
    assert Counter(record.prompt[0] for record in mixed) == {"a": 30, "b": 10}
    assert derive("--from", "a:3", "--from", "b@1") == mixed
    assert len(derive("--from", "a", "--from", "b")) == 130


def test_what_overlaps_a_test_set_is_dropped(derive):
    versions.freeze("test", [make_ranking(generate_prose(0, 20), "A"), make_ranking("Capital of France?", "Paris")])
    records = [
        make_ranking(f"Solve this. {generate_prose(0, 15)}", "A"),
        make_ranking("capital of France", "A"),
        make_ranking(generate_prose(1), "A"),
    ]
    assert derive("--not-in", "test", records=records) == records[2:]


def test_records_are_removed_and_replaced_and_stay_withdrawable(derive, users, tmp_path):
    shared = sharing.share(users.user, "arena", "vote", make_ranking("Private", "A")).record
    new = write(tmp_path / "new.jsonl", [{"prompt": "Edited", "response": "B"}])
    edited = derive(
        "--remove", "1", "--replace", f"2={new}", records=[make_ranking("Q", "A"), shared, make_ranking("R", "A")]
    )
    assert edited == [
        make_ranking("Edited", "B", meta=shared.meta, split_point=compute_split_point(shared)),
        make_ranking("R", "A"),
    ]


def test_masked_and_edited_records_keep_their_split(derive, tmp_path):
    records = [make_ranking(f"I am user{number}@example.org", "A") for number in range(60)]
    edit = write(tmp_path / "new.jsonl", [{"prompt": "Edited", "response": "B"}])
    derived = derive("--mask-personal", "--replace", f"1={edit}", records=records)
    assert list(map(compute_split_point, derived)) == list(map(compute_split_point, records))
    assert derive("--from", "e", "--mask-personal") == derived
    assert versions.find("e").held_out == versions.find("d").held_out > 0


def test_the_preview_says_when_masking_makes_a_pair_equal(admin):
    version = versions.freeze("d", [make_ranking("Q", "Ask ann@example.org", "Ask bob@example.org")])
    page = admin.get(f"/datasets/{version.pk}/curate/", {"mask_personal": "on"}).text
    assert "equal after masking (1 dropped)" in page and "two responses are now equal" in page


def test_a_versions_label_is_computed_from_its_records(derive, tmp_path):
    versions.freeze("people", [make_ranking("P", "A")], labels="people")
    old = versions.freeze("model", [make_ranking("M", "A")])
    del old.statistics["labels"]  # as 0.2.0 stored it
    Version.objects.filter(pk=old.pk).update(labels="model", statistics=old.statistics)
    assert [record.labelled_by for record in derive("--from", "people", "--from", "model")] == ["people", "model"]
    assert versions.find("e").labels == "mixed"
    derive("--from", "e@1", "--where", 'labelled_by == "people"')
    assert versions.find("e").labels == "people"
    derive("--from", "model", "--replace", f"1={write(tmp_path / 'new.jsonl', [{'prompt': 'M', 'response': 'B'}])}")
    assert versions.find("e").labels == "mixed"


def test_masking_reaches_every_part_of_a_record(derive):
    def make_record(text):
        call = {"type": "function", "function": {"name": "mail", "arguments": {"to": [text]}}}
        return Record(
            [make_user_turn(text)], [Response(text, reasoning=text, tool_calls=[call])], meta={"author": text}
        )

    original = make_record("ann@example.org")
    expected = replace(make_record("[EMAIL]"), split_point=compute_split_point(original))
    assert derive("--mask-personal", records=[original]) == [expected]
    assert versions.find("e").filters == ["Personal data is masked (e-mail addresses: 5)"]


@pytest.mark.parametrize("at_once", [0, 2**20])
def test_a_versions_advice_leads_to_a_preview_and_a_clean_version(admin, run_jobs, monkeypatch, at_once):
    monkeypatch.setattr(curating, "MAX_INLINE_BYTES", at_once)
    records = [make_ranking(generate_prose(seed), "A much longer answer", "No") for seed in range(30)]
    cut_off = Record([make_user_turn("ann@example.org")], [Response("A", complete=False), Response("B", 1)])
    version = versions.freeze("d", [*records, records[0], cut_off])
    page = admin.get(version.get_absolute_url()).text
    for finding in "1 exact duplicate.", "1 record with an answer that", "e-mail addresses: 1", "wins 100% of":
        assert finding in page
    steps = {"dedupe": "on", "where": "not cut_off", "remove": ["2", "3"]}
    assert "28 of 32 records stay" in admin.get(f"/datasets/{version.pk}/curate/", steps).text
    refused = admin.post(f"/datasets/{version.pk}/curate/", {"name": "d", "where": "size > 1"}).text
    assert "names size" in refused and 'value="size &gt; 1"' in refused
    admin.post(f"/datasets/{version.pk}/curate/", steps | {"name": "d"})
    assert len(run_jobs()) == (not at_once)
    assert list(versions.read(versions.find("d@2"))) == [records[0], *records[3:]]


def test_a_record_is_edited_into_a_new_version(admin):
    record = make_ranking("Two\nlines\r\n", "A", "B", meta={"id": 7})
    url = f"/datasets/{versions.freeze('d', [make_ranking('Q', 'A'), record]).pk}/records/2/"
    fields = {"content_0": "Two\r\nlines\r\n", "content_1": "A", "content_2": "B"}
    assert "Nothing was changed" in admin.post(url, fields).text
    admin.post(url, fields | {"content_1": "Better\r\nyet"})
    edited = replace(record, responses=[Response("Better\nyet"), record.responses[1]])
    assert list(versions.read(versions.find("d@2"))) == [make_ranking("Q", "A"), edited]


def test_text_and_conversations_are_refused_before_a_preview_reads_them():
    sources = [
        versions.freeze("d", [make_ranking("Q", "A")]),
        versions.freeze("t", [Record([], [Response("Once")])]),
    ]
    with pytest.raises(Refused, match="cannot share a dataset"):
        Pipeline(Derivation(sources=[version.pk for version in sources]))


def test_a_refused_deletion_names_the_model_that_was_trained_on_the_version():
    version = versions.freeze("d", [make_ranking("Q", "A")])
    LanguageModel.objects.create(name="pirate").versions.add(version)
    with pytest.raises(Refused, match="cannot be deleted: the model “pirate” depends on it"):
        actions.delete(version)
