import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.utils import timezone

from webapp.accounts import idempotency, invitations
from webapp.accounts.models import ApiKey, AuditEntry, Invitation, Receipt


def get_submission_key(client, path):
    return {"submission": re.search(r'name="submission" value="(\w+)"', client.get(path).text)[1]}


def test_a_form_posted_twice_acts_once_and_its_link_is_shown_once(users, signed_in):
    client = signed_in(users.admin)
    fields = get_submission_key(client, "/people/") | {"role": "user", "note": "Kim"}
    assert [client.post("/people/", fields)["Location"] for _ in range(2)] == ["/people/"] * 2
    assert Invitation.objects.count() == AuditEntry.objects.count() == 1
    assert "/join/" in client.get("/people/").text
    assert "/join/" not in client.get("/people/").text


def test_other_content_or_another_view_of_the_page_acts_again(users, signed_in):
    client = signed_in(users.user)
    first = get_submission_key(client, "/account/")
    for fields in first | {"name": "a"}, first | {"name": "b"}, get_submission_key(client, "/account/") | {"name": "a"}:
        client.post("/account/keys/", fields)
    assert ApiKey.objects.count() == 3


def test_a_repeat_does_not_kill_the_password_link_just_copied(users, signed_in):
    client = signed_in(users.admin)
    fields, url = get_submission_key(client, "/people/"), f"/people/{users.user.pk}/reset/"
    [token] = re.findall(r"/join/([\w-]+)/", client.post(url, fields, follow=True).text)
    client.post(url, fields)
    assert invitations.find_invitation(token).user == users.user


def test_a_refused_form_can_be_posted_again(users, signed_in):
    client = signed_in(users.admin)
    fields = get_submission_key(client, "/people/") | {"role": "user"}
    assert client.post(f"/people/{users.admin.pk}/", fields).status_code == 400
    assert not Receipt.objects.exists()
    client.post(f"/people/{users.other.pk}/", {"role": "admin"})
    assert client.post(f"/people/{users.admin.pk}/", fields).status_code == 302


@pytest.mark.django_db(transaction=True)
def test_posts_that_arrive_together_act_once(users, signed_in):
    clients = [signed_in(users.user) for _ in range(4)]

    def post(client):
        try:
            return client.post("/account/keys/", {"submission": "x"}).status_code
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(post, clients)) == [302] * 4
    assert ApiKey.objects.count() == 1


def test_a_retry_takes_over_from_a_process_that_died_but_not_from_a_slow_one(users, monkeypatch):
    monkeypatch.setattr(idempotency, "WAIT_SECONDS", 0.2)
    first = idempotency.claim(users.user, "key", "content")
    Receipt.objects.update(expires=timezone.now())
    idempotency.renew_leases()
    with pytest.raises(idempotency.IdempotencyConflictError, match="still being carried out"):
        idempotency.claim(users.user, "key", "content")
    Receipt.objects.update(expires=timezone.now())
    assert idempotency.claim(users.user, "key", "content").pk != first.pk
