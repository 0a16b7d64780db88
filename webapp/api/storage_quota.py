"""Each user's quota of bytes in stored completions."""

from django.conf import settings
from django.db.models import F, Sum

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.api.models import StorageUsage, StoredCompletion


class StorageQuotaError(Refused):
    status = 403
    code = "storage_quota_exceeded"


def check_quota(user: User, byte_count: int) -> None:
    """Raise `StorageQuotaError` unless `user` can store `byte_count` more bytes."""
    max_used_bytes = settings.MAX_STORED_BYTES - byte_count
    if StorageUsage.objects.filter(user=user, byte_count__lte=max_used_bytes).exists():
        return
    used_bytes = StoredCompletion.objects.filter(user=user).aggregate(total=Sum("size"))["total"] or 0
    StorageUsage.objects.update_or_create(user=user, defaults={"byte_count": used_bytes})
    if used_bytes > max_used_bytes:
        raise StorageQuotaError(
            f"Your stored completions take {used_bytes >> 20:,} MB of a quota of {settings.MAX_STORED_BYTES >> 20:,} "
            "MB. Delete some, send the request without 'store', or ask an admin to raise MAX_STORED_MB."
        )


def add_usage(user: User, byte_count: int) -> None:
    StorageUsage.objects.filter(user=user).update(byte_count=F("byte_count") + byte_count)
