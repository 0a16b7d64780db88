"""What a backup holds: manifest.json, the generated secret, tables/APP.MODEL.jsonl and files/KEY."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db.models import Field, Model

FORMAT = 1
MANIFEST = "manifest.json"
SECRET = "secret"
FILES = "files/"
KEY_FIELDS = {"stored", "adapter"}
_TRANSIENT = {"accounts.counter", "accounts.receipt", "jobs.worker"}


def list_backup_models(registry: Any) -> list[type[Model]]:
    """Our own tables, from today's registry of models or from that of a migration state."""
    labels = {app.label for app in apps.get_app_configs() if not app.name.startswith("django")}
    return [
        model
        for model in registry.get_models(include_auto_created=True)
        if model._meta.app_label in labels
        and model._meta.label_lower not in _TRANSIENT
        and model._meta.managed
        and not model._meta.proxy
    ]


def list_backup_fields(model: type[Model]) -> list[Field]:
    return [field for field in model._meta.concrete_fields if not getattr(field, "generated", False)]


def get_table_path(model: type[Model]) -> str:
    """Return the archive path of the model's table: a line of column names, then a line for each row, as JSON lists."""
    return f"tables/{model._meta.label_lower}.jsonl"


def iter_referenced_files() -> Iterator[tuple[str, str]]:
    """What needs a stored file or directory, and its key. Fields that hold a key are named as in `KEY_FIELDS`."""
    for model in list_backup_models(apps):
        for name in KEY_FIELDS & {field.name for field in list_backup_fields(model)}:
            for row in model._base_manager.exclude(**{name: ""}).iterator():
                yield f"the {model._meta.verbose_name} “{row}”", getattr(row, name)
