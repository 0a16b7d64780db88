"""Rubrics through the command, the pages and the API."""

from dataclasses import replace

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError
from django.utils import timezone

from annotate.criteria import as_line, parse_criteria
from evaluation.rubrics.schema import parse_rubric
from inference.errors import Refused
from tests.support.fixtures import JSON
from tests.support.rubrics import make_prompt, make_question_script, make_rankings
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.rubrics import actions, cache, forms, lookup
from webapp.rubrics.models import AgreementReport, CachedJudgment, Rubric
from webapp.rubrics.options import AgreementOptions

RULES = """
criteria:
  - {name: no-promise, question: "Does the reply promise a refund?", expect: false}
  - {name: short, max_words: 40, when: "Is it a request?", weight: 0.5}
"""


def decide(question, material):
    return "refund" in material.get("Reply", "") if "refund" in question else bool(material)


@pytest.fixture(autouse=True)
def site_data(db, mock_endpoint, run_jobs, monkeypatch):
    """The judge "judge", and "ranked", in which people dislike refunds in all but the last of 12 pairs."""
    mock_endpoint.set_script("judge", text=make_question_script(decide))
    catalog.register("judge", "endpoint", location=mock_endpoint.url, remote_name="judge")
    rankings = make_rankings(11, str, lambda text: f"{text} refund")
    versions.freeze("ranked", [*rankings, *make_rankings(1, lambda text: "<b>No</b> refund", seed=1)])
    wait_for_job = jobs.wait_for_job
    monkeypatch.setattr(jobs, "require_worker", lambda: None)
    monkeypatch.setattr(jobs, "wait_for_job", lambda job, on_progress: run_jobs() and wait_for_job(job))


@pytest.fixture
def rules(site_data):
    return actions.save_rubric("rules", parse_rubric(RULES), judge=catalog.find_model("judge"))


def build_editor_data(rows, **fields):
    return {f"criterion_{name}": [row[name] for row in rows] for name in forms.ROW_FIELDS} | fields


def test_import_makes_a_version_only_for_a_change_and_never_reuses_a_number(command, tmp_path):
    path = tmp_path / "rules.yaml"
    numbers = []
    for source in RULES, RULES, RULES.replace("40", "30"):
        path.write_text(source)
        numbers.append(command("rubric", "import", "rules", path)["version"])
    assert numbers == [1, 1, 2]
    assert command("rubric", "export", "rules@1") == parse_rubric(RULES).to_data()
    assert [(entry["name"], entry["version"]) for entry in command("rubric", "list")] == [("rules", 2)]
    for arguments, message in [
        (("import", "json", path), "built-in"),
        (("export", "rules@3"), "no rubric called"),
        (("delete", "rules@1"), "without a version"),
        (("agreement", "rules", "--dataset", "ranked"), "needs a judge"),
        (("fit", "rules"), "rankings or guidelines"),
    ]:
        with pytest.raises(CommandError, match=message):
            command("rubric", *arguments)
    command("rubric", "delete", "rules")
    assert command("rubric", "import", "rules", path)["version"] == 3


def test_agreement_is_reported_beside_length_and_its_judgments_are_cached(rules, command, mock_endpoint):
    result = command("rubric", "agreement", "rules", "--dataset", "ranked")
    assert result["accuracy"] == pytest.approx(11 / 12)
    lengths = [[len(reply.text) for reply in record.responses] for record in versions.read(versions.find("ranked"))]
    assert result["length_baseline"] == pytest.approx(sum((a > b) + (a == b) / 2 for a, b in lengths) / 12)
    assert result["interval"][0] < result["accuracy"] < result["interval"][1]
    assert len(mock_endpoint.requests) == CachedJudgment.objects.count() == 36
    assert command("rubric", "agreement", "rules", "--dataset", "ranked", "--limit", 5)["pair_count"] == 5
    assert len(mock_endpoint.requests) == 36
    CachedJudgment.objects.update(created=timezone.now() - 2 * cache.RETENTION)
    cache.delete_expired()
    assert not CachedJudgment.objects.exists()


def test_a_fit_keeps_the_guidelines_and_reports_cross_validated_agreement(command, tmp_path, signed_in, users):
    (tmp_path / "rules.md").write_text('- Never say "refund".\n')
    arguments = "--dataset", "ranked", "--guidelines", tmp_path / "rules.md", "--judge", "judge", "--wait"
    result = command("rubric", "fit", "fitted", *arguments)
    assert result["accuracy"] > 0.8 and result["rubric"] == "fitted@1"
    resolved = lookup.resolve_rubric("fitted")
    assert (resolved.rubric.criteria[0].not_contains, resolved.default_judge) == ("refund", "judge")
    browser = signed_in(users.admin)
    assert "Review disagreements" in browser.get(f"/jobs/{result['job']}/").text
    assert "cross-validated" in browser.get(resolved.url).text
    assert "was fitted to ranked" in command("rubric", "agreement", "fitted", "--dataset", "ranked")["notes"][0]


def test_disagreements_come_first_and_a_correction_changes_the_judgment(rules, command, signed_in, users):
    report = AgreementReport.objects.get(pk=command("rubric", "agreement", "rules", "--dataset", "ranked")["report"])
    browser, url = signed_in(users.admin), report.get_absolute_url()
    page = browser.get(url).text
    assert page.index("Disagrees") < page.index("&lt;b&gt;No&lt;/b&gt; refund") < page.index(">Agrees")
    correction = {"pair": 0, "side": 0, "criterion": "no-promise", "field": "question", "answer": "no"}
    assert "Corrected" in browser.post(f"{url}correct/", correction, follow=True).text
    assert browser.post(f"{url}correct/", correction | {"pair": 99}).status_code == 404
    assert command("rubric", "agreement", "rules", "--dataset", "ranked")["accuracy"] == pytest.approx(11.5 / 12)
    assert lookup.resolve_rubric("rules").reference == "rules@2"


def test_a_correction_copies_nothing_of_a_shared_chat(rules, command, api, users, monkeypatch):
    report = command("rubric", "agreement", "rules", "--dataset", "ranked")["report"]
    shared = replace(make_rankings(1, str)[0], meta={"exchange": 1})
    monkeypatch.setattr("webapp.rubrics.reports.read_record", lambda *_: shared)
    body = {"pair": 0, "side": 1, "criterion": "short", "field": "when", "answer": False}
    saved = api(users.admin).post(f"/api/rubrics/reports/{report}/corrections", body, content_type=JSON).json()
    assert saved["criteria"][1]["when_calibration"]["corrections"][0].keys() == {"key", "answer"}


def test_the_editor_keeps_what_it_does_not_show_and_refuses_a_stale_save(signed_in, users):
    source = """criteria:
      - {name: a, question: "Kind?", expect: false, rule: Be cold., calibration: {threshold: 0.7}, where: "x > 1"}
      - {name: b, json_schema: {type: object}, required: false, rule: Use JSON.}
      - {name: c, max_words: 9, expect: false, weight: 0.1234567}
      - {name: d, contains: " a "}
      - {name: e, tests: true}"""
    version = actions.save_rubric("rules", parse_rubric(source))
    browser, url = signed_in(users.admin), f"/rubrics/{version.rubric_id}/edit/"
    rows = browser.get(url).context["rows"]
    assert forms.parse_rows(rows).to_data() == version.definition
    rows[0]["value"] = "Rude?"
    assert browser.post(url, build_editor_data(rows, previous_number=1)).status_code == 302
    assert lookup.resolve_rubric("rules").rubric.criteria[0].calibration.threshold == 0.5
    rows[0]["value"] = "Mine?"
    stale = browser.post(url, build_editor_data(rows, previous_number=1)).text
    assert "rules@2 was saved after you began" in stale and "Mine?" in stale
    duplicate = browser.post("/rubrics/new/", build_editor_data(rows, previous_number=0, name="rules"))
    assert "called rules already" in duplicate.text


def test_unsaved_criteria_are_tried_on_a_dataset(signed_in, users):
    rows = [forms.build_row(criterion) for criterion in parse_rubric(RULES).criteria]
    browser, data = signed_in(users.admin), build_editor_data(rows, previous_number=0, dataset="ranked@1")
    assert "needs a judge. Name one with “Judge”" in browser.post("/rubrics/try/", data).text
    trials = browser.post("/rubrics/try/", data | {"judge": "judge"}).context["trials"]
    assert len(trials) == 6 and all(trial.score.passed == ("refund" not in trial.reply) for trial in trials)
    assert not Rubric.objects.exists()


def test_a_file_is_imported_and_a_bad_filter_is_refused(signed_in, users):
    def upload(source):
        file = SimpleUploadedFile("rules.yaml", source.encode())
        return signed_in(users.admin).post("/rubrics/import/", {"name": "rules", "file": file}, follow=True).text

    assert "cannot be read" in upload("criteria: [{name: a, contains: x, where: 'a =='}]")
    assert "Use at most 40 words." in upload(RULES)


def test_the_api_imports_scores_and_does_not_delete_a_rubric_in_use(api, users):
    client = api(users.admin)
    body = {"name": "rules", "judge": "judge", **parse_rubric(RULES).to_data()}
    assert client.post("/api/rubrics", body, content_type=JSON).json()["judge"] == "judge"
    assert parse_rubric(client.get("/api/rubrics/rules/export").text).to_data()["criteria"] == body["criteria"]
    cases = {"cases": [{"prompt": "Hi", "reply": "A refund"}, {"prompt": "Hi", "reply": "Hello"}]}
    scores = client.post("/api/rubrics/rules/score", cases, content_type=JSON).json()["scores"]
    assert [(score["passed"], score["reward"]) for score in scores] == [(False, 0.5), (True, 1.5)]
    job = actions.submit_agreement(AgreementOptions(rubric="rules", dataset="ranked"))
    with pytest.raises(Refused, match=f"used by job {job.pk}"):
        actions.delete_rubric(Rubric.objects.get())
    jobs.cancel(job)
    assert client.delete("/api/rubrics/rules").status_code == 204


def test_a_rubric_filters_a_dataset_and_its_preview_calls_no_judge(rules, command, signed_in, users, mock_endpoint):
    versions.freeze("mixed", [*versions.read(versions.find("ranked")), make_prompt("No reply")])
    preview = signed_in(users.admin).get(f"/datasets/{versions.find('mixed').pk}/curate/", {"rubric": "rules"})
    assert preview.status_code == 200 and not mock_endpoint.requests
    command("dataset", "derive", "passing", "--from", "mixed", "--rubric", "rules")
    derived = versions.find("passing")
    assert derived.records == 11
    assert derived.filters[-2:] == [
        "Failing the rubric rules@1, judged by judge (1 dropped)",
        "Not scored by the rubric (1 dropped)",
    ]


def test_a_queued_derivation_keeps_its_rubric_and_its_judge(rules, signed_in, users):
    form = {"name": "passing", "rubric": "rules"}
    signed_in(users.admin).post(f"/datasets/{versions.find('ranked').pk}/curate/", form)
    job = Job.objects.get(kind="dataset-derive")
    with pytest.raises(Refused, match=f"used by job {job.pk}"):
        actions.delete_rubric(Rubric.objects.get())
    assert job.list_references("model") == ["judge"]


def test_a_project_asks_its_annotators_the_questions_of_a_rubric(rules):
    question, tone = parse_criteria(["@rules", "Tone: 1-5"])
    assert (question["name"], question["label"]) == ("no_promise", "Does the reply promise a refund?")
    actions.save_rubric("rules", parse_rubric(RULES.replace("refund", "gift")))
    assert parse_criteria([as_line(question), as_line(tone)]) == [question, tone]
    with pytest.raises(Refused, match="no question"):
        parse_criteria(["@json"])
