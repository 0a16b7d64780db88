"""One-time links: the first admin, invitations and password resets."""

import secrets
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from inference.errors import NotFound, Refused
from webapp.accounts import actions, audit
from webapp.accounts.keys import hash_token
from webapp.accounts.models import Invitation, Role, User
from webapp.runtime import addresses

LIFETIME = timedelta(days=7)
_EXPIRED_MESSAGE = "This link has been used or has expired. Ask an admin for a new one."


def _create_link(**fields: object) -> str:
    token = secrets.token_urlsafe(24)
    Invitation.objects.create(token_hash=hash_token(token), expires=timezone.now() + LIFETIME, **fields)
    return addresses.build_public_url(
        f"/join/{token}/"
    )  # Spelled out, since loading every view would slow each command.


def invite(role: str, note: str = "") -> str:
    return _create_link(role=role, note=note)


def create_password_link(user: User) -> str:
    """Replaces the person's earlier link."""
    if not user.is_active:
        raise Refused(f"{user} is disabled, so a password link would not work. Enable the account first.")
    Invitation.objects.filter(user=user).delete()
    return _create_link(user=user)


def create_first_admin_link() -> str | None:
    """None once an admin can sign in. Links from earlier starts stay good until then."""
    return None if _can_admin_sign_in() else _create_link(role=Role.ADMIN, first_admin=True)


def _can_admin_sign_in() -> bool:
    return any(admin.has_usable_password() or admin.oidc_subject for admin in User.objects.filter_by_role(Role.ADMIN))


def find_invitation(token: str) -> Invitation:
    invitation = Invitation.objects.filter(token_hash=hash_token(token), expires__gt=timezone.now()).first()
    if invitation is None or (invitation.user and not invitation.user.is_active):
        raise NotFound(_EXPIRED_MESSAGE)
    if invitation.first_admin and _can_admin_sign_in():
        raise NotFound(_EXPIRED_MESSAGE)
    return invitation


def accept(invitation: Invitation, username: str, *, password_hash: str = "", oidc_subject: str = "") -> User:
    with transaction.atomic():
        deleted, _ = Invitation.objects.filter(pk=invitation.pk).delete()
        if not deleted:
            raise NotFound(_EXPIRED_MESSAGE)
        user = invitation.user or actions.create_user(username, invitation.role)
        user.password = password_hash or user.password
        user.oidc_subject = oidc_subject or user.oidc_subject
        user.save()
        if not invitation.user:
            audit.record(user, "Joined by invitation", f"role={user.role}", subject=user)
        return user
