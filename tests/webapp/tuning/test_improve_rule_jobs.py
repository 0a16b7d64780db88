"""Whole Improve jobs from rules, with a scripted teacher and judge."""

from dataclasses import replace
from datetime import timedelta

import pytest

from evaluation.rubrics.schema import validate_rubric
from inference.errors import Unavailable
from tests.support.fixtures import JSON
from tests.support.mock_endpoint import MockEndpoint
from tests.support.rankings import make_rankings
from tests.support.rubrics import make_prompt, make_question_script
from tests.support.rules import ABOUT_CATS, SHORT, write_teacher_reply
from tests.support.tiny import save_tiny_model
from training.improve.config import ImproveConfig
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.rubrics.actions import save_rubric
from webapp.rubrics.lookup import resolve_rubric
from webapp.site import rule_steps

CONFIG = ImproveConfig(
    min_prompts=0,
    warm_start_epochs=16,
    warm_start_rate_factor=8,
    rule_rounds=1,
    rule_batch_size=2,
    rule_rate_factor=0.2,
    rule_samples=3,
)


@pytest.fixture
def teacher(tuning_site, real_engine, monkeypatch, tmp_path):
    """A mock endpoint that serves the model "teacher", and the dataset "pets" of 40 prompts."""
    base = save_tiny_model(tmp_path / "base", num_hidden_layers=1, initializer_range=0.15, max_position_embeddings=96)
    LanguageModel.objects.update(location=str(base), quantize="none")
    for module in "running", "estimate":
        monkeypatch.setattr(f"webapp.tuning.improve.{module}.DEFAULT_CONFIG", CONFIG)
    versions.freeze("pets", [make_prompt(f"{number} {('cat', 'dog')[number % 2]}") for number in range(40)])
    with MockEndpoint() as mock:
        mock.set_script("big", text=write_teacher_reply)
        catalog.register("teacher", "endpoint", location=mock.url, remote_name="big")
        yield mock


def test_rules_and_prompts_make_a_model_that_passes_on_unseen_prompts(
    teacher, command, run_jobs, users, signed_in, monkeypatch
):
    save_rubric("house", validate_rubric({"criteria": [ABOUT_CATS, SHORT]}))
    arguments = "improve", "--model", "tiny", "--rubric", "house", "--prompts", "pets", "--teacher", "teacher"
    estimate = command(*arguments, "--estimate")
    steps = rule_steps.describe_rubrics, rule_steps.describe_test_sets, rule_steps.describe_improved_models
    assert [describe() for describe in steps] == ["1 rubric", "", ""]
    assert estimate["teacher_tokens"] > 0 == estimate["judge_tokens"] and not Job.objects.exists()

    monkeypatch.setattr("webapp.jobs.leases.MIN_RETRY_DELAY", timedelta(0))
    record_metrics, steps = Run.record_metrics, []

    def fail_once_in_the_rounds(run, step, **values):
        steps.append(step)
        if "reward" in values and run.job.attempt == 1:
            raise Unavailable("The connection broke.")
        record_metrics(run, step, **values)

    monkeypatch.setattr(Run, "record_metrics", fail_once_in_the_rounds)
    command(*arguments)
    *_, job = run_jobs()
    assert (job.status, job.attempt, steps.count(1)) == ("done", 2, 1), job.error

    model, demonstrations = catalog.find_model("tiny-improved"), versions.find("tiny-improved-demonstrations")
    assert (demonstrations.number, demonstrations.labels, demonstrations.records) == (1, "model", 32)
    assert {version.name for version in model.versions.all()} == {"pets", "tiny-improved-demonstrations"}
    held_out = {pair.prompt for pair in model.comparison.answers}
    assert len(held_out) == 8 and held_out.isdisjoint(record.prompt for record in versions.read(demonstrations))
    assert job.result["evaluation"]["score"] >= 7 / 8 and job.result["rubric"] == "house@1"
    page = signed_in(users.admin).get(job.get_absolute_url()).text
    assert resolve_rubric("house").url in page and "tiny-improved-demonstrations@1" in page
    assert rule_steps.describe_improved_models() == "1 model"


def test_guidelines_become_a_rubric_and_its_judge_gives_only_an_estimate(
    teacher, users, signed_in, run_jobs, monkeypatch
):
    monkeypatch.setattr("webapp.tuning.improve.running.DEFAULT_CONFIG", replace(CONFIG, warm_start_epochs=2))
    teacher.set_script("judge", text=make_question_script(lambda _, material: "cat" in material.get("Message", "")))
    catalog.register("judge", "endpoint", location=teacher.url, remote_name="judge")
    form = {"model": "tiny", "prompts": versions.find("pets").pk, "teacher": "teacher", "judge": "judge"}
    form["guidelines"] = 'If the message is about a cat, include "vet". Use at most 8 words.'
    admin = signed_in(users.admin)
    assert "tokens of the judge judge" in admin.post("/tuning/improve/estimate/", form).text
    admin.post("/tuning/improve/", form)
    [job] = run_jobs()

    assert job.status == "done", job.error
    first, second = resolve_rubric(job.result["rubric"]).rubric.criteria
    assert (first.contains, bool(first.when), second.max_words) == ("vet", True, 8)
    demonstrations = versions.read(versions.find("tiny-improved-demonstrations"))
    assert all(("vet" in record.responses[0].text) == ("cat" in record.prompt) for record in demonstrations)
    assert "estimated by the training reward" in catalog.find_model("tiny-improved").comparison.explanation


def test_rules_and_rankings_with_few_prompts_are_judged_on_a_test_set(teacher, api, users, run_jobs, monkeypatch):
    def write_prompt_or_reply(body):
        request = body["messages"][-1]["content"]
        if "different topics" in request:
            return "Pets"
        return f"{body['seed']:x} cat" if "Its topic is" in request else write_teacher_reply(body)

    for module in "running", "estimate":
        config = replace(CONFIG, min_prompts=32, warm_start_epochs=1, rule_rounds=0.25, check_prompts=4)
        monkeypatch.setattr(f"webapp.tuning.improve.{module}.DEFAULT_CONFIG", config)
    teacher.set_script("big", text=write_prompt_or_reply)
    save_rubric("house", validate_rubric({"criteria": [ABOUT_CATS, SHORT]}))
    versions.freeze("digits", make_rankings())
    cases = [make_prompt(f"{word} cat") for word in ("old", "wet", "shy")]
    versions.freeze("cases", cases, test_set=True)
    body = {"model": "tiny", "datasets": ["digits"], "rubric": "house", "teacher": "teacher", "test_set": "cases"}
    client = api(users.admin)
    estimate = client.post("/api/tuning/improve/estimate", body, content_type=JSON).json()
    assert (estimate["teacher"], estimate["judge_tokens"], Job.objects.count()) == ("teacher", 0, 0)

    assert client.post("/api/tuning/improve", body, content_type=JSON).status_code == 201
    [job] = run_jobs()
    assert job.status == "done", job.error
    generated = versions.find("tiny-improved-prompts")
    assert (generated.records, generated.labels) == (8, "model")
    assert job.result["reward_model"]["rankings"] > 10 and job.result["demonstrations"]
    model = catalog.find_model("tiny-improved")
    assert {pair.prompt for pair in model.comparison.answers} == {case.prompt for case in cases}
    assert "estimated" not in model.comparison.explanation
