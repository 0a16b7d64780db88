import io
import json
import re
import zipfile

import pytest

from tests.support.annotation import make_project
from tests.support.fixtures import JSON
from webapp.accounts import audit, keys, personal, throttle
from webapp.accounts.models import ApiKey, AuditEntry, Counter, User
from webapp.chat.models import Conversation
from webapp.datasets.options import HubOptions
from webapp.jobs import actions as jobs


def test_a_key_is_shown_once_stored_hashed_and_revocable_by_its_owner_alone(users, signed_in):
    client = signed_in(users.user)
    key = re.search(r"wk-[\w-]{40,}", client.post("/account/keys/", {"name": "script"}, follow=True).text)[0]
    assert key not in client.get("/account/").text + str(ApiKey.objects.values().get())
    revoke = f"/account/keys/{ApiKey.objects.get().pk}/revoke/"
    assert signed_in(users.admin).post(revoke).status_code == 404
    assert keys.authenticate(key) == users.user
    client.post(revoke)
    assert keys.authenticate(key) is None


def test_a_disabled_account_loses_its_session_and_keys_for_good(users, signed_in):
    bystander = signed_in(users.other)
    client, key = signed_in(users.user), keys.create(users.user, "key")
    signed_in(users.admin).post(f"/people/{users.user.pk}/", {"active": "no"})
    assert "Enable the account first" in signed_in(users.admin).post(f"/people/{users.user.pk}/reset/").text
    signed_in(users.admin).post(f"/people/{users.user.pk}/", {"active": "yes"})
    assert client.get("/account/").status_code == 302
    assert keys.authenticate(key) is None
    assert bystander.get("/account/").status_code == 200


@pytest.mark.parametrize("change", [{"role": "user"}, {"active": "no"}])
def test_the_last_admin_stays(users, signed_in, change):
    assert "only admin" in signed_in(users.admin).post(f"/people/{users.admin.pk}/", change).text
    users.admin.refresh_from_db()
    assert users.admin.is_admin and users.admin.is_active


def test_admin_actions_are_logged_without_secrets(users, signed_in):
    client = signed_in(users.admin)
    client.post("/models/add/", {"name": "far", "source": "http://127.0.0.1:9/v1", "api_key": "sk-private"})
    entry = AuditEntry.objects.get()
    assert (entry.user, entry.action) == (users.admin, "catalog:add")
    assert "name=far" in entry.detail
    assert "sk-private" not in client.get("/people/log/").text


def test_the_log_names_what_was_changed_also_when_it_is_gone(users, signed_in, api):
    admin, project = signed_in(users.admin), make_project(tasks=1, name="Tone")
    job = jobs.submit("dataset-download", "Import pets", HubOptions(repository="team/pets"))
    admin.post(f"/jobs/{job.pk}/cancel/")
    api(users.admin).delete(f"/api/projects/{project.pk}")
    api(users.admin).post("/api/projects", {"name": "Facts"}, JSON)
    assert [(str(entry), entry.detail.split(" /")[0]) for entry in AuditEntry.objects.order_by("pk")] == [
        ("Jobs: cancel", "“Import pets”"),
        ("API: delete project", "“Tone”"),
        ("API: create project", "“Facts”"),
    ]
    chat = Conversation.objects.create(owner=users.user, title="Private")
    assert audit.find_object_name(chat.get_absolute_url()) == ""


def test_the_log_names_a_person_until_the_account_is_deleted(users, signed_in, command):
    admin = signed_in(users.admin)
    command("user", "Marlowe")
    user = User.objects.get(username="Marlowe")
    admin.post("/people/", {"role": "user", "note": "Marlowe"}, follow=True)
    admin.post(f"/people/{user.pk}/", {"role": "annotator"}, follow=True)
    audit.record(users.admin, "accounts:people", "/people/ note=marlowe role=user")  # as version 0.1.0 wrote it
    assert "Changed an account: <strong>Marlowe" in admin.get("/people/log/").text
    personal.erase(user)
    assert "marlowe" not in (admin.get("/people/log/").text + str(list(AuditEntry.objects.values()))).lower()


def test_export_then_erase(users, signed_in):
    client, key = signed_in(users.user), keys.create(users.user, "key")
    archive = zipfile.ZipFile(io.BytesIO(client.get("/account/export/").getvalue()))
    assert json.loads(archive.read("account.json"))["name"] == "user"
    assert client.post("/account/delete/", {"name": "wrong"}).status_code == 400
    client.post("/account/delete/", {"name": "user"})
    users.user.refresh_from_db()
    assert (users.user.username, users.user.is_active) == (f"deleted-{users.user.pk}", False)
    assert keys.authenticate(key) is None


def test_a_rate_limit_ends_with_its_window(db):
    def count():
        return throttle.count("key", limit=2, seconds=60, message="Slow down.")

    assert [count(), count()] == [1, 0]
    with pytest.raises(throttle.RateLimitError, match="Slow down"):
        count()
    Counter.objects.update(expires=0)
    assert count() == 1
