from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from django.core.management import CommandError
from django.test import Client
from django.utils import timezone

from webapp.accounts import invitations
from webapp.accounts.models import Invitation, User

PASSWORD = "a long enough phrase"
pytestmark = pytest.mark.django_db


def join(client, link, name, password=PASSWORD):
    return client.post(urlsplit(link).path, {"username": name, "password": password})


def sign_in(client, name, password=PASSWORD, path="/sign-in/", **options):
    return client.post(path, {"username": name, "password": password}, **options)


@pytest.fixture
def member(client):
    join(Client(), invitations.invite("annotator"), "Member")
    return User.objects.get()


def test_the_first_admin_link_works_once_and_voids_the_others(client):
    first_link, link = invitations.create_first_admin_link(), invitations.create_first_admin_link()
    assert join(client, link, "first").status_code == 302
    assert User.objects.get().is_admin
    assert client.get("/people/").status_code == 200
    assert [join(Client(), used, "second").status_code for used in (link, first_link)] == [404, 404]
    assert invitations.create_first_admin_link() is None


def test_a_link_is_stored_hashed_and_expires(client):
    link = invitations.invite("user")
    assert link.split("/")[-2] not in str(Invitation.objects.values().get())
    Invitation.objects.update(expires=timezone.now() - timedelta(seconds=1))
    assert "used or has expired" in join(client, link, "late").text


@pytest.mark.parametrize(
    ("name", "password", "message"),
    [
        ("MEMBER", PASSWORD, "is taken"),
        ("two words", PASSWORD, "cannot be a name"),
        ("deleted-7", PASSWORD, "cannot be a name"),
        ("new", "password", "too common"),
    ],
)
def test_a_refused_form_does_not_use_up_the_link(client, member, name, password, message):
    link = invitations.invite("user")
    assert message in join(client, link, name, password).text
    assert join(client, link, "new").status_code == 302


def test_signing_in_ignores_the_case_of_the_name_and_stays_on_this_site(client, member):
    assert sign_in(client, "member", path="/sign-in/?next=/account/").url == "/account/"
    assert sign_in(client, "member", path="/sign-in/?next=//elsewhere.example/").url == "/"


def test_guessing_is_throttled_without_locking_out_other_addresses(client, member):
    assert all("do not match" in sign_in(client, "member", "wrong").text for _ in range(10))
    assert "Too many wrong passwords" in sign_in(client, "Member").text
    assert sign_in(client, "member", REMOTE_ADDR="127.0.0.2").status_code == 302


def test_a_reset_link_sets_the_password_and_ends_other_sessions(client, member, signed_in):
    old = signed_in(member)
    join(client, invitations.create_password_link(member), "ignored", "another long phrase")
    assert old.get("/account/").status_code == 302
    assert sign_in(Client(), "Member", "another long phrase").status_code == 302


def test_changing_a_password_needs_the_current_one(member, signed_in):
    client = signed_in(member)
    assert "do not match" in client.post("/account/", {"current": "wrong", "password": "brand new phrase"}).text
    client.post("/account/", {"current": PASSWORD, "password": "brand new phrase"})
    assert User.objects.get().check_password("brand new phrase")
    assert client.get("/account/").status_code == 200


def test_a_post_without_the_csrf_token_is_refused(member):
    assert sign_in(Client(enforce_csrf_checks=True), "member").status_code == 403


def test_a_script_that_is_signed_out_is_told_so_and_not_redirected(client):
    assert client.get("/account/", headers={"HX-Request": "true"}).status_code == 401


def test_the_user_command_creates_and_updates(command):
    created = command("user", "someone", "--role", "admin")
    assert join(Client(), created["link"], "").status_code == 302
    assert command("user", "Someone", "--api-key")["role"] == "admin"
    with pytest.raises(CommandError, match="only admin"):
        command("user", "someone", "--role", "user")
