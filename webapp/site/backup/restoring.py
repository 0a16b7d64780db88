"""Bringing a backup back: into the schema that it was made with, which is then migrated as any database is."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from django.apps import apps
from django.conf import settings
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, DataError, IntegrityError, connection, connections, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.models import JSONField, Model
from filelock import FileLock, Timeout

from inference.errors import Refused
from webapp.jobs.models import Worker
from webapp.runtime.commands import Progress
from webapp.site.backup import layout
from webapp.storage import files, schema

_NUL = re.compile(rb"(?<!\\)((?:\\\\)*)\\u0000")


def restore(source: Path, progress: Progress, *, replace: bool) -> dict[str, Any]:
    """The database changes in one transaction, after every file is in place. Returns the backup's manifest."""
    with _open_archive(source) as archive:
        manifest = _read_manifest(archive, source)
        _check_target(replace)
        keys = [name.removeprefix(layout.FILES) for name in archive.namelist() if name.startswith(layout.FILES)]
        present = set(files.walk())
        for done, key in enumerate(keys):
            progress(done, len(keys), "Restoring files")
            if key not in present:
                with archive.open(layout.FILES + key) as member:
                    files.write(key, member)
        secret = archive.read(layout.SECRET) if layout.SECRET in archive.namelist() else None
        with connection.constraint_checks_disabled(), transaction.atomic():
            _drop_tables()
            _load_tables(archive, manifest, progress)
    if secret:
        (settings.HOME / layout.SECRET).touch(mode=0o600)
        (settings.HOME / layout.SECRET).write_bytes(secret)
    for key in present - set(keys) if replace else ():
        files.delete(key)
    schema.ensure_current()
    return manifest


@contextmanager
def _open_archive(source: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(source) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, DataError, IntegrityError) as error:
        raise Refused(f"{source} is not a whole Whetstone backup ({error}). The database is unchanged.") from error


def _read_manifest(archive: zipfile.ZipFile, source: Path) -> dict[str, Any]:
    manifest = json.loads(archive.read(layout.MANIFEST))
    if manifest["format"] > layout.FORMAT or set(map(tuple, manifest["migrations"])) - schema.list_known_migrations():
        raise Refused(f"{source} was made by a newer Whetstone. Upgrade this installation first.")
    return manifest


def _check_target(replace: bool) -> None:
    running = Refused("Whetstone is running on this database. Stop it before you restore.")
    try:
        with FileLock(settings.HOME / "serve.lock", timeout=0):
            if Worker.objects.filter_alive().exists():
                raise running
    except Timeout:
        raise running from None
    if not replace and any(model._base_manager.exists() for model in layout.list_backup_models(apps)):
        raise Refused("This installation holds data. Restore into a new WHETSTONE_HOME, or pass --replace to lose it.")


def _drop_tables() -> None:
    table_prefixes = ("django_", *(f"{app.label}_" for app in apps.get_app_configs()))
    cascade = " CASCADE" if connection.vendor == "postgresql" else ""
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            if table.startswith(table_prefixes):
                cursor.execute(f"DROP TABLE IF EXISTS {connection.ops.quote_name(table)}{cascade}")


def _load_tables(archive: zipfile.ZipFile, manifest: dict[str, Any], progress: Progress) -> None:
    executor = MigrationExecutor(connection)
    every = executor.migration_plan(executor.loader.graph.leaf_nodes())
    state = executor.migrate(
        [], [step for step in every if [step[0].app_label, step[0].name] in manifest["migrations"]]
    )
    models = layout.list_backup_models(state.apps)
    if connection.vendor == "postgresql":  # Adding a foreign key column makes its check immediate in this transaction.
        with connection.cursor() as cursor:
            cursor.execute("SET CONSTRAINTS ALL DEFERRED")
    for done, model in enumerate(models):
        progress(done, len(models), "Restoring the database")
        with archive.open(layout.get_table_path(model)) as member:
            _load_table(model, member)
    connection.check_constraints()
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)


def _load_table(model: type[Model], lines: IO[bytes]) -> None:
    """Plain INSERTs, since saving through the model would stamp new times on the rows."""
    database = connections[DEFAULT_DB_ALIAS]
    by_name = {field.attname: field for field in layout.list_backup_fields(model)}
    fields = [by_name[name] for name in json.loads(next(lines))]
    quote = database.ops.quote_name
    columns = ", ".join(quote(str(field.column)) for field in fields)
    insert = f"INSERT INTO {quote(model._meta.db_table)} ({columns}) VALUES ({', '.join(['%s'] * len(fields))})"

    def prepare_row(line: bytes) -> list[Any]:
        if database.vendor == "postgresql" and rb"\u0000" in line:  # It cannot store that character.
            line = _NUL.sub(rb"\1\\ufffd", line)
        return [
            field.get_db_prep_save(value if isinstance(field, JSONField) else field.to_python(value), database)
            for field, value in zip(fields, json.loads(line), strict=True)
        ]

    with database.cursor() as cursor:
        while batch := [prepare_row(line) for line in islice(lines, 200)]:
            cursor.executemany(insert, batch)
