"""Who labelled a record decides what it may be used for, and an answer is never lost or overwritten unseen."""

from dataclasses import replace

import pytest

from annotate import actions, intake, results, work
from annotate.models import Project
from inference.errors import Refused
from tests.support.annotation import add_records, create_annotators, make_project, make_question, submit_ranking
from training.records import compute_split_point
from webapp.catalog import actions as catalog
from webapp.datasets import versions

pytestmark = pytest.mark.django_db


def make_ranked_question(labelled_by, **fields):
    """Return a record that ranks alpha above bravo."""
    record = make_question(1, size=2)
    responses = [replace(response, rank=rank) for rank, response in enumerate(record.responses)]
    return replace(record, responses=responses, labelled_by=labelled_by, **fields)


def list_frozen_pairs(project):
    project.refresh_from_db()
    records = versions.read(actions.freeze_rankings(project))
    return [(r.responses[winner].text, r.responses[loser].text) for r in records for winner, loser in r.pairs()]


@pytest.mark.parametrize("labelled_by", ["model", "mixed"])
def test_a_model_labelled_record_is_no_gold_task(labelled_by):
    project = Project.objects.create(name="Project")
    with pytest.raises(Refused, match="It is model-labelled"):
        add_records(project, [make_ranked_question(labelled_by)], intake.GOLD)
    assert not project.tasks.exists()


@pytest.mark.parametrize(("labelled_by", "expected"), [("people", [("alpha", "bravo")]), ("", [])])
def test_gold_of_unknown_provenance_does_not_overrule_an_annotator(labelled_by, expected, monkeypatch):
    monkeypatch.setattr("annotate.leases.random.random", lambda: 0)  # The gold task is always mixed in.
    project = Project.objects.create(name="Project", gold_percent=50)
    add_records(project, [make_ranked_question(labelled_by)], intake.GOLD)
    add_records(project, [make_question(2, size=2)])
    [annotator] = create_annotators(1)
    while leases := work.lease_tasks(project.pk, annotator).leases:
        submit_ranking(project, annotator, "bravo > alpha", lease=leases[0])
    assert project.tasks.get(state="gold").assignments.get().answer
    assert sorted(list_frozen_pairs(project)) == [*expected, ("bravo", "alpha")]


def test_human_rankings_are_not_frozen_under_the_name_of_a_model_labelled_dataset():
    project = make_project(1, size=2)
    submit_ranking(project, *create_annotators(1), "alpha > bravo")
    versions.freeze("judged", [make_ranked_question("model")])
    with pytest.raises(Refused, match="kept apart"):
        results.freeze(project, "judged", results.Selection())


def test_a_record_keeps_its_split_point_through_a_project():
    project = Project.objects.create(name="Project")
    add_records(project, [make_ranked_question("", split_point=0.0625)])
    submit_ranking(project, *create_annotators(1), "alpha > bravo")
    version = results.freeze(project, "held", results.Selection(test_set=True))
    [record] = versions.read(version)
    assert (compute_split_point(record), record.labelled_by) == (0.0625, "people")


def test_an_archived_project_takes_no_answer():
    project, [annotator] = make_project(1, size=2), create_annotators(1)
    [lease] = work.lease_tasks(project.pk, annotator).leases
    Project.objects.filter(pk=project.pk).update(archived=True)
    with pytest.raises(Refused, match="archived"):
        submit_ranking(project, annotator, "alpha > bravo", lease=lease)


def test_a_second_tab_does_not_overwrite_an_answer_that_it_has_not_shown():
    project, [annotator] = make_project(1, size=2), create_annotators(1)
    [lease] = work.lease_tasks(project.pk, annotator).leases
    stale_revision = lease.revision
    for _ in range(2):  # A repeated request is accepted.
        work.submit_answer(project.pk, annotator, lease.pk, {"ranks": [0, 1]}, revision=stale_revision)
    with pytest.raises(Refused):
        work.submit_answer(project.pk, annotator, lease.pk, {"ranks": [1, 0]}, revision=stale_revision)
    lease.refresh_from_db()
    work.submit_answer(project.pk, annotator, lease.pk, {"ranks": [1, 0]}, revision=lease.revision)


def test_a_judge_is_refused_where_each_task_has_one_response(mock_endpoint):
    catalog.register("judge", "endpoint", location=mock_endpoint.url, remote_name="judge")
    with pytest.raises(Refused, match="only one response"):
        actions.submit_judge_job(make_project(2, size=1), "judge", "judged")
