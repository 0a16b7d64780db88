"""`train --test-set`, and the verdict from generated answers."""

import pytest
from django.core.management import CommandError

from tests.support.tuning import make_instructions
from training.records import Record, Response
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.jobs.models import Job
from webapp.tuning.options import TrainJob


def make_case(number):
    return Record([{"role": "user", "content": f"Case {number}"}], [Response("billing")])


@pytest.fixture
def cases(tuning_site):
    return versions.freeze("cases", [*map(make_case, range(7)), next(iter(make_instructions(1)))], test_set=True)


def test_the_test_set_is_left_out_of_training_and_gives_the_verdict_on_every_page(
    cases, trained, real_engine, mock_endpoint, monkeypatch, command, users, signed_in
):
    monkeypatch.setattr("evaluation.benchmarks.replies.DEFAULT_MAX_TOKENS", 2)
    mock_endpoint.set_script("hosted", text="billing")
    catalog.register("hosted", "endpoint", location=mock_endpoint.url, remote_name="hosted")
    model = trained("sft", "answers", "new", "--test-set", "cases", "--baseline", "hosted")
    assert model.job.lines.filter(text__contains="are in a test set").exists()
    result = command("job", "show", model.job_id)
    assert (result["verdict"], result["comparison"]["measure"], model.comparison.prompts) == ("worse", "pass_rate", 8)
    for url in model.get_absolute_url(), model.job.get_absolute_url(), "/tuning/", "/models/":
        assert model.comparison.label in signed_in(users.admin).get(url).text


def test_the_form_takes_a_test_set_and_a_clone_keeps_it(cases, users, signed_in):
    admin = signed_in(users.admin)
    fields = {"model": "tiny", "datasets": versions.find("answers").pk, "name": "new"}
    admin.post("/tuning/new/sft/", fields | {"test_set": "cases@1", "rubric": "json", "margin": 0.05})
    job = Job.objects.get()
    verdict = job.get_options(TrainJob).verdict
    assert (verdict.test_set, verdict.rubric, verdict.margin) == ("cases@1", "json", 0.05)
    assert admin.get(f"/tuning/new/sft/?clone={job.pk}").context["form"]["test_set"].value() == "cases@1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sft cases new", "is a test set"),
        ("sft answers new --test-set ranked", "not a test set"),
        ("sft answers new --test-set cases --baseline nobody", "no model called"),
        ("sft answers new --margin 0.02", "A margin needs"),
        ("reward ranked new --test-set cases", "gives no answers"),
    ],
)
def test_a_verdict_that_cannot_be_reached_is_refused_before_training(cases, submit, arguments, message):
    with pytest.raises(CommandError, match=message):
        submit(*arguments.split())
    assert not Job.objects.exists()


def test_the_form_does_not_substitute_another_model(tuning_site, users, signed_in, tmp_path):
    catalog.register("encoder", "encoder", location=str(tmp_path))
    page = signed_in(users.admin).get("/tuning/new/classify/", {"model": "tiny"}).text
    assert '<option value="" selected>Choose one: tiny does not suit this method</option>' in page
