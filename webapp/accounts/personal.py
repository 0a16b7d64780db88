"""A person's own data: handing it over, and erasing it."""

import json
import sqlite3
import zipfile
from contextlib import closing
from typing import IO

from django.core.serializers.json import DjangoJSONEncoder
from django.db import connection, transaction
from django.utils.module_loading import import_string

from webapp.accounts import actions, audit
from webapp.accounts.models import User

DATA_HANDLERS: dict[str, tuple[str, str | None]] = {}


def register(name: str, *, export: str, erase: str | None = None) -> None:
    """Dotted paths to functions that take a user: `export` yields JSON values for NAME.jsonl, `erase` deletes."""
    DATA_HANDLERS[name] = export, erase


def export(user: User, target: IO[bytes]) -> None:
    account = {"name": user.username, "role": user.role, "joined": user.joined}
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("account.json", json.dumps(account, cls=DjangoJSONEncoder))
        for name, (function, _) in DATA_HANDLERS.items():
            with archive.open(f"{name}.jsonl", "w", force_zip64=True) as member:
                for row in import_string(function)(user):
                    member.write(json.dumps(row, cls=DjangoJSONEncoder).encode() + b"\n")


def erase(user: User) -> None:
    """Delete all that is personal. Rankings and votes stay, under a name that says nothing."""
    actions.update_user(user, active=False)
    for _, function in reversed(DATA_HANDLERS.values()):
        if function:
            import_string(function)(user)
    anonymous = f"{actions.ERASED_PREFIX}{user.pk}"
    audit.replace_name(user.username, anonymous)
    user.set_unusable_password()
    user.username, user.erased = anonymous, True
    user.oidc_subject, user.last_login = "", None
    user.save()
    if connection.vendor == "sqlite":
        transaction.on_commit(_truncate_write_ahead_log)


def _truncate_write_ahead_log() -> None:
    """It still holds the pages as they were. Waiting for a long reader, such as a backup, would block all writers."""
    with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=1)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
