import time

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.hashers import make_password
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.utils import timezone

from inference.errors import Refused
from webapp.accounts import idempotency
from webapp.accounts.models import Counter, Invitation, Receipt, Role, User

ERASED_PREFIX = "deleted-"


def create_user(username: str, role: str) -> User:
    user = User(username=User.normalize_username(username), role=role, password=make_password(None))
    try:
        user.clean_fields()
        if username.lower().startswith(ERASED_PREFIX):
            raise ValidationError("reserved")
        with transaction.atomic():
            user.save()
    except ValidationError:
        rule = f"up to 64 letters, digits and @ . + - _, and does not start with {ERASED_PREFIX}"
        raise Refused(f"“{username}” cannot be a name. A name has {rule}") from None
    except IntegrityError:
        raise Refused(f"The name {username} is taken.") from None
    return user


@transaction.atomic
def update_user(user: User, *, role: str | None = None, active: bool | None = None) -> None:
    """Set a person's role, or disable or enable them. Disabling ends their sessions, keys and links for good."""
    admins = list(User.objects.filter_by_role(Role.ADMIN).select_for_update())
    if admins == [user] and (role not in (None, Role.ADMIN) or active is False):
        raise Refused(f"{user} is the only admin. Make someone else an admin first.")
    user.role = role or user.role
    # On enabling too: a sign-in may have raced with the disabling, and version 0.1.0 left these in place.
    if active is not None and active != user.is_active:
        _revoke_access(user)
        user.is_active = active
    user.save(update_fields=["role", "is_active"])


def _revoke_access(user: User) -> None:
    user.api_keys.all().delete()
    Invitation.objects.filter(user=user).delete()
    Receipt.objects.filter(user=user).delete()
    sessions = [row.pk for row in Session.objects.iterator() if row.get_decoded().get(SESSION_KEY) == str(user.pk)]
    Session.objects.filter(pk__in=sessions).delete()


def delete_expired_rows() -> None:
    Session.objects.filter(expire_date__lt=timezone.now()).delete()
    Invitation.objects.filter(expires__lt=timezone.now()).delete()
    idempotency.delete_expired_receipts()
    Counter.objects.filter(expires__lt=time.time()).delete()
