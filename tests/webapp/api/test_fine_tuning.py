"""OpenAI's files and fine-tuning jobs, through the official client."""

import io
import json

import httpx
import openai
import pytest

from tests.support.tuning import make_prompt, make_sentences
from webapp.api.models import FineTuningJob, UploadedFile
from webapp.catalog import actions as catalog
from webapp.jobs import sweeps
from webapp.jobs.models import Job
from webapp.storage import files

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls all of fine-tuning


def make_reply(text):
    return [{"role": "assistant", "content": text}]


def encode_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


CHATS = encode_jsonl({"messages": make_prompt(prompt) + make_reply(answer)} for prompt, answer in make_sentences(12))
PAIRS = encode_jsonl(
    {
        "input": {"messages": make_prompt(p)},
        "preferred_output": make_reply(f"{a}!"),
        "non_preferred_output": make_reply(f"{a}."),
    }
    for p, a in make_sentences(12)
)


@pytest.fixture
def client(sdk, tiny_model):
    catalog.register("tiny", "causal", location=str(tiny_model), published=True)
    return sdk.admin


def upload(client, content=CHATS):
    return client.files.create(file=io.BytesIO(content), purpose="fine-tune").id


def test_files_are_kept_listed_read_back_and_deleted(client, sdk):
    ids = [upload(client) for _ in range(3)]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == ids
    assert client.files.wait_for_processing(ids[0]).bytes == len(CHATS)
    assert client.files.content(ids[0]).content == CHATS
    with pytest.raises(openai.PermissionDeniedError):
        sdk.user.files.list()
    with pytest.raises(openai.BadRequestError, match="not recognized"):
        upload(client, b'{"colour": "red", "size": 3}\n')
    assert all(client.files.delete(file.id).deleted for file in client.files.list(limit=1))
    assert not UploadedFile.objects.exists() and not list(files.walk("api-files"))


def test_an_upload_with_a_key_may_pass_the_limit_for_text(client, settings):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = len(CHATS) // 2
    assert upload(client)
    with pytest.raises(openai.APIStatusError, match="the limit is"):
        upload(client.with_options(api_key="wrong"))


def test_an_upload_may_be_chunked(client):
    form = httpx.Request("POST", "/", data={"purpose": "fine-tune"}, files={"file": ("chats.jsonl", CHATS)})
    headers = {"Content-Type": form.headers["Content-Type"], "Authorization": f"Bearer {client.api_key}"}
    assert httpx.post(f"{client.base_url}files", content=iter([form.read()]), headers=headers).json()["bytes"] == len(
        CHATS
    )


def test_a_supervised_job_trains_on_every_example_and_tells_its_story(client, run_jobs):
    method = {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2, "batch_size": 4}}}
    file = upload(client, CHATS + b'{"messages": []}\n')
    job = client.fine_tuning.jobs.create(
        model="tiny", training_file=file, method=method, suffix="My pets", metadata={"team": "a"}
    )
    assert (job.status, job.fine_tuned_model, job.hyperparameters.n_epochs) == ("validating_files", None, 2)
    run_jobs()
    job = client.fine_tuning.jobs.retrieve(job.id)
    assert (job.status, job.error) == ("succeeded", None)
    assert job.trained_tokens > 0 and job.fine_tuned_model.startswith("ft:tiny:my-pets:")
    assert client.models.retrieve(job.fine_tuned_model).id == job.fine_tuned_model
    events = list(client.fine_tuning.jobs.list_events(job.id, limit=3))
    assert events == client.fine_tuning.jobs.list_events(job.id, limit=100).data
    assert [event.data["step"] for event in events if event.type == "metrics"] == [6, 5, 4, 3, 2, 1]
    assert "successfully completed" in events[0].message
    assert any(event.level == "warn" and "row 13" in event.message for event in events)
    assert [len(client.fine_tuning.jobs.list(metadata={"team": team}).data) for team in "ab"] == [1, 0]


def test_a_dpo_job_is_scored_on_its_validation_file(client, run_jobs):
    lines = PAIRS.splitlines(keepends=True)
    job = client.fine_tuning.jobs.create(
        model="tiny",
        training_file=upload(client, b"".join(lines[:8])),
        validation_file=upload(client, b"".join(lines[8:])),
        method={"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.3, "n_epochs": 1, "batch_size": "auto"}}},
    )
    _, training = run_jobs()
    assert (training.params["settings"]["method"], training.params["settings"]["beta"]) == ("dpo", 0.3)
    model = catalog.find_model(client.fine_tuning.jobs.retrieve(job.id).fine_tuned_model)
    assert model.held_out["after"]["loss"] != model.held_out["before"]["loss"]


def test_a_file_that_does_not_suit_the_method_fails_the_job(client, run_jobs):
    job = client.fine_tuning.jobs.create(model="tiny", training_file=upload(client), method={"type": "dpo"})
    run_jobs()
    job = client.fine_tuning.jobs.retrieve(job.id)
    assert (job.status, job.error.code) == ("failed", "invalid_training_file")


def test_a_cancelled_job_trains_nothing(client, run_jobs):
    job = client.fine_tuning.jobs.create(model="tiny", training_file=upload(client))
    assert client.fine_tuning.jobs.cancel(job.id).status == "cancelled"
    sweeps.recover_jobs()
    assert not run_jobs()
    with pytest.raises(openai.BadRequestError, match="already ended"):
        client.fine_tuning.jobs.cancel(job.id)


def test_bad_requests_are_refused_at_once(client):
    good = {"model": "tiny", "training_file": upload(client)}
    for change, cause in [
        ({"model": "gpt-4o"}, "no model"),
        ({"training_file": "file-x"}, "file-x"),
        ({"method": {"type": "reinforcement"}}, "method.type"),
        ({"hyperparameters": {"n_epochs": 0}}, "Epochs"),
        ({"extra_body": {"epochs": 3}}, "'epochs' is not supported"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause):
            client.fine_tuning.jobs.create(**good | change)
    assert not Job.objects.exists()


def test_the_clients_own_retry_makes_no_second_job(client):
    fields = {"model": "tiny", "training_file": upload(client)}
    first, second = (client.fine_tuning.jobs.create(**fields) for _ in range(2))
    retried = client.fine_tuning.jobs.create(**fields, extra_headers={"x-stainless-retry-count": "1"})
    assert first.id != second.id == retried.id
    assert FineTuningJob.objects.count() == 2
