import random

import pytest
from django.urls import reverse

from inference.errors import Refused
from training.records import Record, Response
from webapp.datasets import test_sets, versions
from webapp.jobs.models import Job
from webapp.jobs.run import Run

TICKET = "My parcel was left outside in the rain yesterday and everything inside it is now ruined"


def make_record(*turns):
    roles = ["user", "assistant"] * len(turns)
    return Record([{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)], [Response("ok")])


@pytest.fixture
def run(db):
    return Run(Job.objects.create(kind="train", status="running", attempt=1))


def test_a_table_of_labels_imports_as_a_test_set_and_stays_one(db, command, tmp_path):
    path = tmp_path / "tickets.csv"
    path.write_text("Text,Label,System,Plan\nWhere is it?,Shipping,Route it.,pro\nCharged twice,007,,free\n")
    assert command("dataset", "import", "tickets", path, "--template", "classification", "--test-set")["is_test_set"]
    first, second = versions.read(versions.find("tickets"))
    assert [turn["content"] for turn in first.context] == ["Route it.", "Where is it?"]
    assert (first.responses[0].text, first.meta, second.responses[0].text) == ("Shipping", {"plan": "pro"}, "007")
    with pytest.raises(Refused, match="is a test set"):
        test_sets.require_trainable(versions.freeze("tickets", [make_record("Another")]))
    command("dataset", "test-set", "tickets", "--undo")
    with pytest.raises(Refused, match="not a test set"):
        test_sets.find_test_set("tickets@1")


def test_any_dataset_becomes_a_test_set_on_its_page_or_through_the_api(users, signed_in, api):
    version, admin = versions.freeze("traffic", [make_record(TICKET)]), signed_in(users.admin)
    assert "This is a test set" in admin.post(reverse("evals:test_set", args=[version.pk]), follow=True).text
    response = api(users.admin).put("/api/datasets/traffic/test-set", {"is_test_set": False}, "application/json")
    assert response.json()["is_test_set"] is False


def test_training_loses_test_prompts_and_their_near_duplicates(run):
    versions.freeze("cases", [make_record(TICKET), make_record("How do I close my account?")], test_set=True)
    duplicates = [TICKET.upper() + "!", TICKET.replace("yesterday", "today"), f"Hello, {TICKET}. Thanks"]
    others = [make_record("My parcel has not arrived"), make_record("How do I open a second account?")]
    records = [*map(make_record, duplicates), make_record(TICKET, "Sorry.", "What now?"), *others]
    assert test_sets.exclude_test_cases(run, records) == others
    assert "Left out 4 of 6 records" in run.job.lines.get().text
    with pytest.raises(Refused, match="nothing to train on"):
        test_sets.exclude_test_cases(run, records[:1])


def test_a_resumed_job_ignores_a_test_set_that_was_made_meanwhile(run):
    records = [make_record(TICKET)]
    test_sets.exclude_test_cases(run, records)
    versions.freeze("cases", records, test_set=True)
    assert test_sets.exclude_test_cases(run, records) == records


@pytest.mark.parametrize("seed", range(3))
def test_prompts_that_only_share_a_template_with_the_cases_stay(run, seed):
    numbers = random.Random(seed).sample(range(10**6), 60)
    records = [
        make_record(f"Read this ticket and name the queue that it belongs in: order {n} is late") for n in numbers
    ]
    versions.freeze("cases", records[:20], test_set=True)
    assert test_sets.exclude_test_cases(run, records) == records[20:]
