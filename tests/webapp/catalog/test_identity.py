"""A model is one set of weights: replacing them, or reusing a name, never passes unnoticed."""

import shutil
import sys

import pytest
import torch
from django.utils.html import escape

from inference.errors import NotFound, Refused
from inference.llm import adapters
from inference.protocol import Continuation, Describe, Score
from inference.sources import fingerprint
from tests.support import probe
from tests.support.tiny import save_tiny_model
from webapp.arena.models import Match
from webapp.catalog import actions, measuring
from webapp.catalog.models import LanguageModel
from webapp.jobs import actions as jobs
from webapp.jobs import leases
from webapp.jobs.run import Run
from webapp.runtime.engine import get_client
from webapp.storage import files

pytestmark = pytest.mark.django_db


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "weights")


def start_run(job):
    assert leases.claim(job, "test")
    job.refresh_from_db()
    return Run(job)


def score_text(model):
    [scored] = get_client().query(Score(model=model.to_spec(), items=[Continuation(context="a", text="bc")]))
    return scored.logprob


def test_a_fingerprint_follows_the_weights_and_not_the_files(model_directory, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_directory)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert (
        fingerprint(str(model_directory)) == fingerprint(str(tiny_model)) == fingerprint(str(tmp_path / "shards")) != ""
    )
    model.model.norm.weight.data += 0.01
    model.save_pretrained(model_directory)
    assert fingerprint(str(model_directory)) != fingerprint(str(tiny_model))


def test_an_adapter_is_refused_on_replaced_weights_which_themselves_answer(
    engine, run_jobs, model_directory, tiny_model
):
    base = actions.add("base", str(model_directory), dtype="float32")
    run_jobs()
    base.refresh_from_db()
    assert base.published and base.architecture["layers"] == 2
    change = {"model.layers.0.mlp.up_proj": (torch.ones(1, 64), torch.ones(128, 1))}
    adapters.write(model_directory.parent / "adapter", change, base.to_spec().source)
    tuned = actions.register(
        "tuned", "causal", parent=base, adapter=files.store(model_directory.parent / "adapter", "models")
    )
    before = score_text(base), score_text(tuned)

    save_tiny_model(model_directory, seed=1, num_hidden_layers=3)
    with pytest.raises(Refused, match="replaced"):
        score_text(tuned)
    assert score_text(base) != before[0] and measuring.get_architecture(base).layers == 3
    measuring.refresh_info()
    assert LanguageModel.objects.get(name="base").info["parameters"] > tuned.info["parameters"]

    shutil.copytree(tiny_model, model_directory, dirs_exist_ok=True)
    assert (score_text(base), score_text(tuned)) == before


def test_the_page_shows_the_path_by_which_the_engine_last_loaded_a_model(engine, model_directory, users, signed_in):
    base = actions.register(
        "base", "causal", location=str(model_directory), info={"serving_path": "an earlier machine"}
    )
    actions.register("tuned", "causal", parent=base, adapter="models/unread")
    measuring.refresh_info()
    assert not get_client().get_status()[0]["models"]
    path = get_client().query(Describe(model=base.to_spec())).serving_path
    measuring.refresh_info()
    assert signed_in(users.admin).get("/models/").text.count(escape(path)) == 2


def test_a_process_without_torch_measures_in_another(model_directory, monkeypatch):
    model = actions.register("old", "causal", location=str(model_directory))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        assert measuring.get_architecture(model).width == 64
        assert "torch" not in sys.modules
    assert LanguageModel.objects.get().architecture["width"] == 64


def test_a_job_keeps_its_model_when_archived_and_takes_no_other(model_directory):
    model = actions.register("base", "causal", location=str(model_directory))
    begun, waiting = (jobs.submit("count-light", "Use it", probe.CountOptions()) for _ in range(2))
    run = start_run(begun)
    actions.archive(model)
    assert actions.find_for_job(run, "base") == model

    save_tiny_model(model_directory, seed=1)
    with pytest.raises(Refused, match="replaced since this job began"):
        actions.find_for_job(run, "base")
    actions.delete(model)
    actions.register("base", "causal", location=str(model_directory))
    for attempt in run, start_run(waiting):
        with pytest.raises(NotFound, match="another has its name"):
            actions.find_for_job(attempt, "base")


def test_a_failed_add_is_hidden_from_users_and_can_be_corrected(users, signed_in, run_jobs, mock_endpoint, tmp_path):
    admin = signed_in(users.admin)
    admin.post("/models/add/", {"name": "new", "source": str(tmp_path)})
    run_jobs()
    assert not LanguageModel.objects.visible_to(users.user)
    with pytest.raises(NotFound):
        actions.find_model("new", users.user)
    with pytest.raises(Refused, match="cannot be published"):
        actions.publish(LanguageModel.objects.get())

    assert "/models/add/?retry=new" in admin.get("/models/").text
    assert f'value="{tmp_path}"' in admin.get("/models/add/?retry=new").text
    assert "no file or directory" in admin.post("/models/add/?retry=new", {"name": "new", "source": "/none"}).text
    assert LanguageModel.objects.get().location == str(tmp_path)
    mock_endpoint.set_script("new", text="Hello")
    admin.post("/models/add/?retry=new", {"name": "new", "source": mock_endpoint.url, "system_prompt": "Be brief."})
    run_jobs()
    assert actions.find_model("new", users.user).to_spec().system_prompt == "Be brief."
    with pytest.raises(Refused, match="already a model"):
        actions.add("new", mock_endpoint.url)


def test_a_users_error_names_no_path_on_the_server(engine, model_directory):
    model = actions.register("base", "causal", location=str(model_directory))
    for damage in (model_directory / "model.safetensors").unlink, lambda: shutil.rmtree(model_directory):
        damage()
        with pytest.raises(Refused) as refusal:
            score_text(model)
        assert str(model_directory.parent) not in str(refusal.value)


def test_the_page_says_what_is_deleted_with_a_model(users, signed_in):
    model = actions.register("base", "causal", location="some/model")
    assert actions.list_cascaded_deletions(model) == []
    Match.objects.create(model=model)
    assert f"also erases 1 {Match._meta.verbose_name}" in signed_in(users.admin).get(model.get_absolute_url()).text
