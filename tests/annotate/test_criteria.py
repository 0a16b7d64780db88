"""Criteria, and a judge that is measured against the people."""

import json
import random

import krippendorff
import numpy as np
import pytest

from annotate import actions, criteria, metrics, results, work
from inference.errors import Refused
from tests.support.annotation import (
    assert_totals_match_the_rows,
    create_annotators,
    get_displayed_texts,
    make_project,
    submit_ranking,
)
from tests.support.mock_endpoint import get_last_text
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.jobs import actions as jobs

pytestmark = pytest.mark.django_db
CRITERIA = criteria.parse_criteria(["Is correct: yes, no, can't tell", "Tone: 1-5"])


def submit_ratings(project, annotator, order, **by_text):
    lease = work.lease_tasks(project.pk, annotator).leases[0]
    ratings = {
        name: [ratings_by_text[text] for text in get_displayed_texts(lease)]
        for name, ratings_by_text in by_text.items()
    }
    return submit_ranking(project, annotator, order, lease, criteria=ratings)


@pytest.mark.parametrize("line", ["Tone", "Tone: 0-5", "Tone: 1-10", "1st: a, b", "Tone: good", "in: a, b"])
def test_a_line_that_is_no_criterion_is_refused(line):
    with pytest.raises(Refused, match="no criterion"):
        criteria.parse_criteria([line])


@pytest.mark.parametrize("given", [[1], [1, 6], [1, True], ["1", 2], 3])
def test_a_rating_must_be_one_of_the_options(given):
    with pytest.raises(Refused, match="Rate each of the 2"):
        criteria.validate_ratings({"tone": given}, CRITERIA, 2)


def test_agreement_on_each_criterion_equals_the_reference_library():
    rng, team = random.Random(0), create_annotators(3)
    project = make_project(6, size=2, overlap=3, criteria=CRITERIA)
    table = np.array([[rng.choice([1, 2, 2, 3, None]) for _ in range(12)] for _ in team])
    for annotator, row in zip(team, table, strict=True):
        for alpha, bravo in row.reshape(-1, 2):
            points = {"alpha": alpha, "bravo": bravo}
            labels = {text: point and CRITERIA[0]["options"][point - 1] for text, point in points.items()}
            submit_ratings(project, annotator, "alpha > bravo", tone=points, is_correct=labels)
    assert_totals_match_the_rows(project)
    for criterion, level in zip(CRITERIA, ("nominal", "interval"), strict=True):
        expected = krippendorff.alpha(table.astype(float), level_of_measurement=level)
        assert metrics.compute_criterion_alpha(project.tally, criterion).value == pytest.approx(expected)


def test_ratings_follow_their_responses_into_the_export_and_filter_a_freeze(users, signed_in, command):
    project, team = make_project(1, size=3, overlap=2, criteria=CRITERIA), create_annotators(2)
    correct = {"alpha": "no", "bravo": "yes", "charlie": "yes"}
    for annotator, tone in zip(team, (4, 5), strict=True):
        submit_ratings(
            project, annotator, "alpha > bravo > charlie", is_correct=correct, tone=dict.fromkeys(correct, tone)
        )
    page = signed_in(users.admin).get(project.get_absolute_url()).text
    assert '<strong>model-alpha</strong> <span class="badge">no: 100%' in page and "No clear winner yet" in page
    assert command("project", "freeze", "Project", "d", "--where", 'is_correct == "yes" and tone > 4')["pairs"] == 1
    [row] = command("dataset", "export", "d", "--format", "rankings")
    texts = [response["text"] for response in row["responses"]]
    assert row["meta"]["criteria"] == {"is_correct": [correct[text] for text in texts], "tone": [4.5] * 3}
    assert [raw["criteria"]["tone"] for raw in row["rankings"]] == [[4] * 3, [5] * 3]
    assert [(texts[winner], texts[loser]) for winner, loser in row["preferred"]] == [("bravo", "charlie")]
    with pytest.raises(Refused, match="names safe"):
        results.freeze(project, "d", results.Selection(where="safe"))


def judge_reply(body):
    """Prefers the response that comes first in the alphabet, and calls only alpha correct."""
    prompt = get_last_text(body)
    case, _ = json.JSONDecoder().raw_decode(prompt[prompt.index("{") :])
    if "response" in case:
        return f"Verdict: {'yes' if case['response'] == 'alpha' else 'no'}"
    return f"Verdict: {'A' if case['response_A'] < case['response_B'] else 'B'}"


def test_a_judge_is_measured_and_ranks_the_rest_into_a_model_labelled_dataset(
    users, signed_in, run_jobs, mock_endpoint
):
    script = mock_endpoint.set_script("judge", text=judge_reply, status=400)
    catalog.register("judge", "endpoint", location=mock_endpoint.url, remote_name="judge")
    project = make_project(5, size=2, guidelines="Prefer short words.", criteria=CRITERIA[:1])
    for order in "alpha > bravo", "bravo > alpha":
        submit_ratings(project, users.annotator, order, is_correct={"alpha": "yes", "bravo": "no"})
    project.refresh_from_db()
    before, admin, url = project.tally, signed_in(users.admin), f"/projects/{project.pk}/judge/"
    human_dataset = actions.freeze_rankings(project).name
    assert "kept apart" in admin.post(url, {"model": "judge", "dataset": human_dataset, "rank": ""}).text
    admin.post(url, {"model": "judge", "dataset": "", "rank": ""})
    [job] = run_jobs()
    assert job.status == "failed"
    script.status = 200
    jobs.resume(job)
    [job] = run_jobs()
    assert job.error == ""
    assert (job.result["agreement"]["value"], job.result["criteria"]["Is correct"]["value"]) == (0.5, 1)
    assert "Prefer short words." in get_last_text(mock_endpoint.requests[-1])
    version = versions.find("project-judged")
    assert (version.labels, version.records) == ("model", 3)
    for record in versions.read(version):
        [(winner, _)] = record.pairs()
        assert (record.responses[winner].text, record.meta["criteria"]["is_correct"][winner]) == ("alpha", "yes")
    project.refresh_from_db()
    assert project.tally == before
    assert "50%" in admin.get(url).text and "50%" in admin.get(job.get_absolute_url()).text


def test_the_page_leads_with_the_model_that_won_and_a_criterion_takes_200_labels(users, signed_in):
    labels = [f"queue {number}" for number in range(201)]
    with pytest.raises(Refused, match="2 to 200"):
        criteria.parse_criteria(["Queue: " + ", ".join(labels)])
    project = make_project(10, size=2, criteria=criteria.parse_criteria(["Queue: " + ", ".join(labels[:200])]))
    for _ in range(10):
        submit_ratings(project, users.annotator, "bravo > alpha", queue={"alpha": "queue 0", "bravo": "queue 199"})
    page = signed_in(users.admin).get(project.get_absolute_url()).text
    assert page.index("model-bravo wins") < page.index("Tasks done")
    assert '<strong>model-bravo</strong> <span class="badge">queue 199: 100%' in page
