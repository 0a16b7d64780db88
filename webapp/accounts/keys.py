"""API keys. Only a hash is stored, so a key is shown once."""

import hashlib
import secrets
from datetime import timedelta

from django.utils import timezone

from inference.errors import Refused
from webapp.accounts.models import ApiKey, User


def hash_token(token: str) -> str:
    """Keys and link tokens are random and long, so a fast hash protects them."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def create(user: User, name: str) -> str:
    if not user.is_active:
        raise Refused(f"{user} is disabled, so a key would not work. Enable the account first.")
    key = f"wk-{secrets.token_urlsafe(32)}"
    ApiKey.objects.create(user=user, name=name, hint=key[:7], key_hash=hash_token(key))
    return key


def authenticate_header(authorization: str) -> User | None:
    scheme, _, key = authorization.partition(" ")
    return authenticate(key.strip()) if scheme.lower() == "bearer" else None


def authenticate(key: str) -> User | None:
    api_key = ApiKey.objects.select_related("user").filter(key_hash=hash_token(key), user__is_active=True).first()
    if api_key is None:
        return None
    now = timezone.now()
    if api_key.last_used is None or now - api_key.last_used > timedelta(minutes=10):
        ApiKey.objects.filter(pk=api_key.pk).update(last_used=now)
    return api_key.user
