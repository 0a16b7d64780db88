import io
from dataclasses import replace

import pytest
from django.core.management import CommandError

from tests.support.rankings import make_rankings, save_trainable_model
from training.config.descriptions import METHODS
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.jobs.models import Job
from webapp.storage import files


@pytest.fixture
def ranked(tuning_site, monkeypatch, tmp_path):
    LanguageModel.objects.update(location=str(save_trainable_model(tmp_path / "learner")))
    monkeypatch.setitem(METHODS, "improve", replace(METHODS["improve"], epochs=4, lora_rate=3e-3))
    return versions.freeze("digits", make_rankings())


def test_one_button_makes_a_model_and_every_page_gives_the_same_verdict(ranked, users, signed_in, run_jobs, command):
    admin = signed_in(users.admin)
    assert "teaches it to tiny" in admin.get(ranked.get_absolute_url()).text
    admin.post("/tuning/improve/", {"dataset": ranked.pk, "model": "tiny", "earlier": "on"})
    [job] = run_jobs()

    model = catalog.find_model("tiny-improved")
    assert (model.parent.name, model.method, list(model.versions.all())) == ("tiny", "improve", [ranked])
    assert command("job", "show", job.pk)["verdict"] == command("model", "list")[-1]["verdict"] == "better"
    explanation = model.comparison.explanation
    for url in job.get_absolute_url(), model.get_absolute_url(), "/tuning/":
        assert explanation in admin.get(url).text
    assert model.temperature is None and "estimated" in explanation.lower()
    assert "More: digits" in admin.get(job.get_absolute_url()).text

    second = versions.freeze("more", make_rankings(seed=1))
    admin.post("/tuning/improve/", {"dataset": second.pk, "model": model.name, "earlier": "on"})
    queued = Job.objects.latest("pk")
    assert (queued.params["name"], queued.params["versions"]) == ("tiny-improved-2", [second.pk, ranked.pk])
    later = catalog.register("later", "causal", parent=model, versions=[second, ranked], method="improve")
    page = admin.get(later.get_absolute_url()).text
    assert "Rankings spent" in page and ">24<" in page and ">48<" in page


def test_a_clone_names_its_archived_base_and_selects_no_other(ranked, users, signed_in, command, tiny_model):
    number = command("improve", "--model", "tiny", "--dataset", "digits", "--seed", 7)["job"]
    catalog.register("another", "causal", location=str(tiny_model), published=True)
    admin, path = signed_in(users.admin), f"/tuning/improve/?clone={number}"
    form = admin.get(path).context["form"]
    assert [form[name].value() for name in ("model", "dataset", "seed")] == ["tiny", ranked.pk, 7]
    LanguageModel.objects.filter(name="tiny").update(archived=True)
    assert '<option value="" selected>Choose one: tiny is not available' in admin.get(path).text


def test_a_run_that_an_earlier_release_left_unfinished_starts_again(ranked, run_jobs, command, monkeypatch):
    monkeypatch.setitem(METHODS, "improve", replace(METHODS["improve"], epochs=0.25))
    jobs = Job.objects.filter(pk=command("improve", "--model", "tiny", "--dataset", "digits")["job"])
    params = {name: value for name, value in jobs.get().params.items() if name not in ("improve", "judge")}
    jobs.update(params=params, state={"checkpoint": files.write("jobs/1/old/step-8.safetensors", io.BytesIO(b"old"))})
    [job] = run_jobs()
    assert (job.status, len(job.result["losses"])) == ("done", 2)
    assert job.lines.filter(text__contains="so it starts again").exists()


def test_rankings_with_no_signal_say_so_and_make_no_model(ranked, users, signed_in, run_jobs, command):
    versions.freeze("noise", make_rankings(preference=None))
    number = command("improve", "--model", "tiny", "--dataset", "noise", "--name", "new", "--prompts", "prompts")["job"]
    [job] = run_jobs()
    summary = command("job", "show", number)
    assert (summary["status"], summary["model"], summary["verdict"]) == ("done", None, "unclear")
    assert not LanguageModel.objects.filter(name="new").exists()
    page = signed_in(users.admin).get(job.get_absolute_url()).text
    assert "hold no signal" in page and "Chat with it" not in page


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dataset answers", "prefers no answer to another"),
        ("--prompts prompts", "needs rankings .* or rules"),
        ("--rubric json", "needs prompts"),
        ("--rubric missing --prompts prompts", "no rubric called"),
        ("--rubric quality --prompts prompts", "needs a judge"),
        ("--rubric answer --prompts prompts", "No record can be scored"),
        ("--dataset digits --teacher nobody", "no model called"),
        ("--dataset digits --test-set answers", "test set"),
        ("--dataset few", "at least 10 rankings, and there are 5"),
        ("--dataset digits --prompts ranked", "rankings of its own"),
        ("--dataset digits --prompts prose", "holds plain text"),
        ("--dataset digits --name tiny", "already a model called tiny"),
        ("--dataset digits --seed -1", "Seed must be"),
    ],
)
def test_bad_input_is_refused_before_a_job_is_queued(ranked, command, line, message):
    versions.freeze("few", make_rankings(5))
    with pytest.raises(CommandError, match=message):
        command("improve", "--model", "tiny", *line.split())
    assert not Job.objects.exists()
