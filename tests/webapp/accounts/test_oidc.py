"""Against a small provider on loopback that signs real ID tokens."""

import html
import re
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
from django.test import Client
from joserfc import jwt
from joserfc.jwk import RSAKey
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.support.servers import serve_app
from webapp.accounts import invitations
from webapp.accounts.models import User

pytestmark = pytest.mark.django_db


class Provider:
    def __init__(self):
        self.key = RSAKey.generate_key(2048, {"kid": "1"})
        self.app = Starlette(routes=[Route("/{path:path}", self.answer, methods=["GET", "POST"])])

    def answer(self, request):
        if request.url.path == "/token":
            token = jwt.encode({"alg": "RS256", "kid": "1"}, self.claims, self.signer)
            return JSONResponse(
                {"access_token": "x", "token_type": "Bearer", self.claims.get("sent_as", "id_token"): token}
            )
        if request.url.path == "/keys":
            return JSONResponse({"keys": [self.key.as_dict(private=False)]})
        paths = {"authorization_endpoint": "/authorize", "token_endpoint": "/token", "jwks_uri": "/keys", "issuer": ""}
        return JSONResponse({name: self.url + path for name, path in paths.items()})

    def sign_in(self, client, invitation="", signer=None, state=None, **claims):
        page = client.post("/oidc/begin/", {"invitation": invitation}).text
        query = dict(parse_qsl(urlsplit(html.unescape(re.search(r'href="(http[^"]+authorize[^"]+)', page)[1])).query))
        now = int(time.time())
        standard = {"iss": self.url, "aud": "whetstone", "iat": now, "exp": now + 600, "nonce": query["nonce"]}
        self.claims = standard | {"sub": "17", "preferred_username": "member"} | claims
        self.signer = signer or self.key
        return client.get("/oidc/callback/", {"code": "x", "state": state or query["state"]})


@pytest.fixture(scope="module")
def running():
    provider = Provider()
    with serve_app(provider.app) as provider.url:
        yield provider


@pytest.fixture
def provider(running, settings):
    settings.OIDC_ISSUER, settings.OIDC_CLIENT_ID, settings.OIDC_CLIENT_SECRET = running.url, "whetstone", "secret"
    return running


def test_a_new_person_needs_an_invitation_and_is_known_afterwards(provider, client):
    assert "invitation" in provider.sign_in(client).text
    provider.sign_in(client, invitations.invite("annotator").split("/")[-2])
    assert User.objects.values_list("username", "role").get() == ("member", "annotator")
    again = Client()
    provider.sign_in(again, preferred_username="renamed")
    assert "member" in again.get("/account/").text


def test_a_matching_name_does_not_take_over_an_account(provider, client, users, settings):
    settings.OIDC_OPEN_SIGNUP = True
    assert "is taken" in provider.sign_in(client, preferred_username="admin").text
    assert provider.sign_in(client).status_code == 302
    assert User.objects.get(username="member").role == "user"


def test_an_existing_account_can_be_connected(provider, client, users, signed_in):
    provider.sign_in(signed_in(users.admin))
    provider.sign_in(client)
    assert client.get("/people/").status_code == 200


@pytest.mark.parametrize(
    "fault",
    [{"nonce": "old"}, {"aud": "else"}, {"iss": "else"}, {"exp": 1}, {"state": "else"}, {"sent_as": "else"}, {}],
)
def test_a_bad_token_signs_nobody_in(provider, client, settings, fault):
    settings.OIDC_OPEN_SIGNUP = True
    response = provider.sign_in(client, **fault or {"signer": RSAKey.generate_key(2048, {"kid": "1"})})
    assert "Single sign-on failed" in response.text
    assert not User.objects.exists()
