from typing import ClassVar

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.contrib.auth.validators import UnicodeUsernameValidator
from django.db import models
from django.db.models.functions import Lower
from django.utils import timezone
from django.utils.text import capfirst


class Role(models.TextChoices):
    """Each role can do all that those before it can."""

    USER = "user"
    ANNOTATOR = "annotator"
    ADMIN = "admin"


class UserManager(BaseUserManager["User"]):
    def get_by_natural_key(self, username: str | None) -> "User":
        return self.get(username__iexact=username)

    def filter_by_role(self, role: str) -> "models.QuerySet[User]":
        """Active people who have `role` or a higher one."""
        return self.filter(is_active=True, role__in=Role.values[Role.values.index(role) :]).order_by("username")


class User(AbstractBaseUser):
    username = models.CharField(max_length=64, unique=True, validators=[UnicodeUsernameValidator()])
    role = models.CharField(max_length=16, choices=Role, default=Role.USER)
    is_active = models.BooleanField(default=True)
    # The row of a deleted account stays, with nothing personal in it, for its rankings and votes to point to.
    erased = models.BooleanField(default=False)
    oidc_subject = models.CharField(max_length=600, blank=True, db_index=True)
    joined = models.DateTimeField(default=timezone.now)

    objects: ClassVar[UserManager] = UserManager()
    USERNAME_FIELD = "username"

    class Meta:
        constraints = [models.UniqueConstraint(Lower("username"), name="username_in_any_case")]

    def has_role(self, role: str) -> bool:
        return Role.values.index(self.role) >= Role.values.index(role)

    @property
    def is_admin(self) -> bool:
        return self.role == Role.ADMIN

    @property
    def status_description(self) -> str:
        """Such as "an active annotator"."""
        return f"{'an active' if self.is_active else 'a disabled'} {self.role}"


class Invitation(models.Model):
    """A one-time link that creates an account with `role`, or sets the password of `user`."""

    token_hash = models.CharField(max_length=64, unique=True)
    role = models.CharField(max_length=16, choices=Role, default=Role.USER)
    user = models.ForeignKey(User, models.CASCADE, null=True, related_name="+")
    note = models.CharField(max_length=100, blank=True)
    first_admin = models.BooleanField(default=False)
    expires = models.DateTimeField()

    def __str__(self) -> str:
        return self.note or f"Invitation {self.pk}"


class ApiKey(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="api_keys")
    name = models.CharField(max_length=100)
    hint = models.CharField(max_length=16)
    key_hash = models.CharField(max_length=64, unique=True)
    created = models.DateTimeField(default=timezone.now)
    last_used = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name


class Counter(models.Model):
    """How often something happened in one window of time."""

    key = models.CharField(max_length=64, primary_key=True)
    count = models.IntegerField()
    expires = models.FloatField()

    def __str__(self) -> str:
        return self.key


class Receipt(models.Model):
    """The response to a request that must not be carried out twice. See `idempotency`."""

    user = models.ForeignKey(User, models.CASCADE, related_name="+", db_index=False)
    key = models.CharField(max_length=64)
    keyless = models.BooleanField()  # The request had no key, so its fingerprint serves as one.
    fingerprint = models.CharField(max_length=64)
    response = models.JSONField(null=True)  # None while the request is being carried out
    job_id = models.BigIntegerField(null=True)  # of the first job that it queued, set in that job's transaction
    expires = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "keyless", "key"], name="one_receipt_per_key")]

    def __str__(self) -> str:
        return self.key


class AuditEntry(models.Model):
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")  # None: the command line
    action = models.CharField(max_length=100)
    subject = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")  # whose account it changed
    detail = models.TextField(blank=True)
    at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        """The action in words. That of a page or an API call is stored as its route's name, "catalog:add"."""
        words = self.action.replace(":", ": ").replace("_", " ")
        return f"API{words[3:]}" if words.startswith("api:") else capfirst(words)
