import json
import re

import pytest

from inference.errors import NotFound, Refused, Unavailable
from tests.support import probe  # noqa: F401
from training import verdict
from training.records import Record, Response
from webapp.catalog import actions, starters
from webapp.catalog.models import LanguageModel
from webapp.catalog.options import ExportOptions
from webapp.datasets import versions
from webapp.jobs import actions as jobs
from webapp.storage import files

pytestmark = pytest.mark.django_db


@pytest.fixture
def base():
    return actions.register("base", "causal", location="some/model", revision="abc", quantize="int8", published=True)


@pytest.fixture
def tuned(base, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    version = versions.freeze("data", [Record([{"role": "user", "content": "Hi"}], [Response("Hello")])])
    return actions.register("tuned", "causal", parent=base, versions=[version], adapter=files.store(tmp_path, "models"))


def test_a_tuned_model_shares_its_base_and_is_for_admins_until_published(users, base, tuned):
    assert tuned.to_spec().base == base.to_spec().base
    assert actions.find_model("tuned", users.admin) == tuned
    with pytest.raises(NotFound):
        actions.find_model("tuned", users.annotator)
    actions.publish(tuned)
    assert actions.find_model("tuned", users.user) == tuned
    actions.archive(tuned)
    with pytest.raises(NotFound):
        actions.find_model("tuned", users.admin)


def test_rolling_back_restores_the_default_before(users, base, tuned):
    actions.make_default(base)
    actions.make_default(tuned)
    assert actions.get_default_model(users.user) == tuned
    actions.roll_back(tuned)
    assert actions.get_default_model(users.user) == base and not tuned.published


def test_the_verdict_is_beside_publish_and_in_the_list(users, signed_in, command, base):
    held_out = {"comparison": verdict.compare({"loss": [1.0] * 8}, {"loss": [2.0] * 8})}
    model = actions.register("tuned", "causal", parent=base, adapter="models/a", method="sft", held_out=held_out)
    assert re.search(
        r"Publish</button><span[^>]*>Worse: higher loss<", signed_in(users.admin).get(model.get_absolute_url()).text
    )
    assert [row["verdict"] for row in command("model", "list")] == [None, "worse"]


def test_deleting_is_refused_while_something_depends_on_it(base, tuned, django_capture_on_commit_callbacks):
    with pytest.raises(Refused, match="tuned"):
        actions.delete(base)
    job = actions.start_export(ExportOptions(model="tuned", form="adapter"))
    actions.delete(actions.register("adapter", "causal"))  # Only an option that names a model counts.
    with pytest.raises(Refused, match="Export tuned"):
        actions.delete(tuned)
    jobs.cancel(job)
    with django_capture_on_commit_callbacks(execute=True):
        actions.delete(tuned)
    assert not files.get_local_path(tuned.adapter).exists()


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("base", "some/model", "already a model"),
        ("two words", "some/model", "cannot be a model's name"),
        ("new", "/no/such/directory", "no file or directory"),
        ("new", "missing.gguf", "no file or directory"),
        ("new", "ftp://127.0.0.1/v1", "http://"),
        ("new", "http://[::1", "http://"),
        ("new", "http://127.0.0.1:port/v1", "http://"),
        ("new", "~nobody-at-all/model", "no file or directory"),
        ("new", "a" * 300, "no file or directory"),
        ("new", "/a" * 501, "one line"),
        ("new", "https://huggingface.co/datasets/some", "main page"),
        ("new", "https://huggingface.co/some/model/blob/main/a.gguf", "download it"),
        ("new", "a\0b", "one line"),
        ("new", "http://me:key@127.0.0.1/v1", "key separately"),
    ],
)
def test_bad_input_is_named(base, name, source, message):
    with pytest.raises(Refused, match=message):
        actions.add(name, source)
    assert LanguageModel.objects.count() == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [("{", "no readable config.json"), ("[]", "no readable"), (json.dumps({"model_type": "t5"}), "encoder-decoder")],
)
def test_a_directory_that_cannot_be_served_says_why(run_jobs, tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").touch()
    actions.add("broken", str(tmp_path))
    run_jobs()
    with pytest.raises(Unavailable, match=message):
        actions.find_model("broken")


def test_an_endpoints_key_reaches_it_and_no_page(users, signed_in, run_jobs, mock_endpoint):
    client = signed_in(users.admin)
    mock_endpoint.set_script("remote", text="Hello")
    form = {"name": "far", "source": mock_endpoint.url, "remote_name": "remote", "api_key": "sk-private"}
    refused = client.post("/models/add/", form | {"name": "two words"})
    client.post("/models/add/", form)
    [job] = run_jobs()
    model = actions.find_model("far")
    assert model.to_spec().api_key == "sk-private"
    pages = [refused, *(client.get(path) for path in ("/models/", model.get_absolute_url(), job.get_absolute_url()))]
    assert [(page.status_code, "sk-private" in page.text) for page in pages] == [(200, False)] * 4


def test_with_no_network_the_ngram_starter_answers_and_the_others_say_why(engine, run_jobs, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    starters.add_starters()
    run_jobs()
    assert actions.get_default_model().name == "python-docs-3gram"
    with pytest.raises(Unavailable, match=r"huggingface\.co cannot be reached"):
        actions.find_model("smollm2-360m")
    actions.delete(LanguageModel.objects.get(name="smollm2-135m"))
    starters.add_starters()
    assert [job.title for job in jobs.list_ready_jobs()] == ["Add smollm2-360m"]


@pytest.mark.parametrize("url", ["https://huggingface.co/some/model", "hf.co/some/model/tree/main?x=1"])
def test_the_address_of_a_models_page_adds_that_model(url):
    model = actions.add("new", url)
    assert (model.kind, model.location) == ("causal", "some/model")


def test_an_archived_model_is_offered_no_action_that_needs_it(users, signed_in, tuned):
    actions.archive(tuned)
    page = signed_in(users.admin).get(tuned.get_absolute_url()).text
    content = page.partition("<main")[2]
    assert re.findall(r'action="([^"]+)"', content) == [f"/models/{tuned.pk}/change/"]
    assert "?model=" not in content
