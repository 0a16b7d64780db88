"""Bringing the database up to date, cheaply enough to check before every command."""

from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from inference.errors import Refused

_POSTGRES_LOCK = 0x57484554


def list_known_migrations() -> set[tuple[str, str]]:
    return {
        (app.label, file.stem) for app in apps.get_app_configs() for file in Path(app.path).glob("migrations/0*.py")
    }


def list_applied_migrations() -> set[tuple[str, str]]:
    with connection.cursor() as cursor:
        if "django_migrations" not in connection.introspection.table_names(cursor):
            return set()
        cursor.execute("SELECT app, name FROM django_migrations")
        return set(cursor.fetchall())


def ensure_current() -> None:
    known_names, applied = list_known_migrations(), list_applied_migrations()
    if applied - known_names:
        raise Refused("This database was made by a newer Whetstone. Upgrade this installation.")
    if known_names == applied:
        return
    from filelock import FileLock

    with FileLock(settings.HOME / "migrate.lock"), connection.cursor() as cursor:
        shared = connection.vendor == "postgresql"  # with processes on other machines
        if shared:
            cursor.execute("SELECT pg_advisory_lock(%s)", [_POSTGRES_LOCK])
        elif not list_applied_migrations():  # So that the space of deleted rows can go back to the disk.
            cursor.execute("PRAGMA auto_vacuum=INCREMENTAL")
            cursor.execute("VACUUM")
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        if shared:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [_POSTGRES_LOCK])
