"""The calls under /api/. The script of docs/scripting.md, which tests/system runs, goes through the whole loop."""

import io
import json

import pytest
from django.db import OperationalError
from django.utils import timezone

from tests.support.fixtures import JSON
from webapp.accounts import idempotency
from webapp.accounts.models import AuditEntry, Receipt
from webapp.catalog import actions as catalog
from webapp.jobs.models import Job

TABLE = b"q,a\n" + b"".join(b"question %d,answer %d\n" % (n, n) for n in range(5))


@pytest.fixture
def admin(api, users):
    return api(users.admin)


def import_table(admin, content=TABLE, headers=None, options='{"mapping": {"prompt": "q", "response": "a"}}'):
    file = io.BytesIO(content)
    file.name = "table.csv"
    return admin.post("/api/datasets", {"name": "my data", "file": file, "options": options}, headers=headers)


def test_a_dataset_is_imported_listed_exported_derived_from_and_deleted(admin, run_jobs):
    assert "'mappings' is not supported" in import_table(admin, options='{"mappings": {}}').text
    job = import_table(admin).json()
    run_jobs()
    assert admin.get(f"/api/jobs/{job['id']}").json()["result"]["records"] == 5
    assert [(item["name"], item["version"]) for item in admin.get("/api/datasets").json()["items"]] == [("my data", 1)]
    rows = admin.get("/api/datasets/my data@1/export?format=openai").getvalue().splitlines()
    assert json.loads(rows[4])["messages"][1]["content"] == "answer 4"
    admin.post("/api/datasets/fewer/derive", {"sources": ["my data"], "remove": [1]}, JSON)
    run_jobs()
    assert admin.get("/api/datasets/fewer").json()["records"] == 4
    assert admin.delete("/api/datasets/my data").status_code == 400
    assert admin.delete("/api/datasets/my data@1").status_code == 204
    assert admin.get("/api/datasets/my data").json()["error"]["code"] == "not_found"


def test_equal_content_is_no_retry_unless_an_sdk_says_so(admin):
    assert import_table(admin).json()["id"] != import_table(admin).json()["id"]
    first, retry, repeat = (import_table(admin, headers={"X-Stainless-Retry-Count": count}) for count in "010")
    assert (retry.status_code, retry.json(), retry["Idempotent-Replayed"]) == (201, first.json(), "true")
    assert repeat.json()["id"] != first.json()["id"]
    assert Job.objects.count() == AuditEntry.objects.count() == 4


def test_a_job_whose_response_was_not_stored_is_not_queued_again(admin, monkeypatch):
    def fail_to_store(receipt, *arguments):
        idempotency.stop_renewing(receipt)
        raise OperationalError("The server closed the connection.")

    with monkeypatch.context() as patch:
        patch.setattr(idempotency, "complete_receipt", fail_to_store)
        assert import_table(admin, headers={"Idempotency-Key": "a"}).status_code == 503
    Receipt.objects.update(expires=timezone.now())
    idempotency.delete_expired_receipts()
    retry = import_table(admin, headers={"Idempotency-Key": "a"})
    assert (retry.status_code, retry.json()["id"]) == (201, Job.objects.get().pk)


def test_an_idempotency_key_tells_a_retry_from_a_repeat(admin, api, users):
    ids = [import_table(admin, headers={"Idempotency-Key": key}).json()["id"] for key in "aba"]
    assert ids[0] == ids[2] != ids[1]
    assert import_table(admin, TABLE + b"one,more\n", headers={"Idempotency-Key": "a"}).status_code == 409
    users.other.role = "admin"
    users.other.save()
    assert import_table(api(users.other), headers={"Idempotency-Key": "a"}).json()["id"] not in ids


def test_lists_are_paged(admin):
    for number in range(3):
        catalog.register(f"team/m{number}", "causal", location="x")
    page = admin.get("/api/models?limit=2&offset=1").json()
    assert (page["count"], [model["name"] for model in page["items"]]) == (3, ["team/m1", "team/m2"])
    assert admin.get("/api/models?limit=1001").status_code == 400


def test_a_match_is_started_and_its_winner_promoted(admin):
    parent = catalog.register("base", "endpoint", location="x", api_key="sk-private", published=True)
    catalog.register("team/tuned", "endpoint", parent=parent)
    assert "/arena/?match=" in admin.post("/api/matches", {"model": "team/tuned"}, JSON).json()["url"]
    [match] = admin.get("/api/matches").json()["items"]
    assert (match["parent"], match["score"]["verdict"]) == ("base", "unclear")
    assert admin.post("/api/matches/team/tuned", {"decision": "promote"}, JSON).json()["url"] is None
    assert admin.get("/api/models/team/tuned").json().items() >= {"default": True, "parent": "base"}.items()
    assert admin.patch("/api/models/base", {"default": True}, JSON).json()["default"]
    assert "sk-private" not in admin.get("/api/models").text


@pytest.mark.parametrize(
    ("method", "url", "body", "status"),
    [
        ("POST", "/api/models", "{", 400),
        ("POST", "/api/models", "[]", 400),
        ("POST", "/api/models", '{"name": "a\\u0000", "source": "x"}', 400),
        ("POST", "/api/matches", '{"model": "\\ud800"}', 400),
        ("POST", "/api/tuning/train", '{"method": "x", "name": "x", "datasets": ["x"]}', 400),
        ("GET", "/api/jobs/" + "9" * 30, "", 404),
        ("GET", "/api/jobs?offset=" + "9" * 30, "", 400),
        ("GET", "/api/datasets/a%00", "", 400),
        ("GET", "/api/nothing", "", 404),
        ("PUT", "/api/jobs", "", 405),
    ],
)
def test_bad_input_gets_one_shape_of_error(admin, method, url, body, status):
    response = admin.generic(method, url, body, JSON)
    assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})
