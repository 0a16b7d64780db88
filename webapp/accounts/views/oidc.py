"""Single sign-on with OpenID Connect.

The provider says who someone is. Whether they get an account is still decided by an invitation, unless
OIDC_OPEN_SIGNUP is set. Accounts are matched by the provider's subject alone, never by name or address.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts import actions, invitations
from webapp.accounts.access import Role, public
from webapp.accounts.models import User
from webapp.accounts.views.authentication import get_redirect_target
from webapp.runtime import addresses


@contextmanager
def _connect_provider() -> Iterator[Any]:
    if not settings.OIDC_ISSUER:
        raise Http404
    from authlib.common.errors import AuthlibBaseError
    from authlib.integrations.django_client import OAuth
    from joserfc.errors import JoseError

    try:
        yield OAuth().register(
            "oidc",
            client_id=settings.OIDC_CLIENT_ID,
            client_secret=settings.OIDC_CLIENT_SECRET,
            server_metadata_url=f"{settings.OIDC_ISSUER}/.well-known/openid-configuration",
            client_kwargs={"scope": "openid profile email", "code_challenge_method": "S256", "default_timeout": 10},
        )
    except (AuthlibBaseError, JoseError, OSError, RuntimeError) as error:  # The last for incomplete metadata.
        raise Refused(f"Single sign-on failed: {error}") from error


@public
@require_POST
def begin(request: HttpRequest) -> HttpResponse:
    with _connect_provider() as provider:
        url = provider.authorize_redirect(request, addresses.build_public_url(reverse("accounts:oidc_finish"))).url
    request.session["oidc"] = {"invitation": request.POST.get("invitation", ""), "next": get_redirect_target(request)}
    # A page and not a redirect, since the security policy lets forms lead to this site alone.
    return render(request, "accounts/leaving.html", {"url": url})


@public
def finish(request: HttpRequest) -> HttpResponse:
    with _connect_provider() as provider:
        claims = provider.authorize_access_token(request).get("userinfo")
    if claims is None:
        raise Refused("Single sign-on failed: the provider sent no ID token. Allow this client the openid scope.")
    intent = request.session.pop("oidc", {})
    user = _resolve_account(request, claims, intent.get("invitation", ""))
    if not user.is_active:
        raise Refused("This account is disabled.")
    auth.login(request, user)
    return redirect(intent.get("next", "/"))


def _resolve_account(request: HttpRequest, claims: dict[str, Any], token: str) -> User:
    subject = f"{claims['iss']} {claims['sub']}"
    if linked_user := User.objects.filter(oidc_subject=subject).first():
        return linked_user
    name = claims.get("preferred_username") or claims.get("email") or claims["sub"]
    if token:
        return invitations.accept(invitations.find_invitation(token), name, oidc_subject=subject)
    if isinstance(request.user, User):
        user = request.user
    elif settings.OIDC_OPEN_SIGNUP:
        user = actions.create_user(name, Role.USER)
    else:
        raise Refused("You have no account here yet. Ask an admin for an invitation.")
    user.oidc_subject = subject
    user.save(update_fields=["oidc_subject"])
    return user
