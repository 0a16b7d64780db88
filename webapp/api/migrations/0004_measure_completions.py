from typing import Any

from django.db import migrations
from django.db.models.functions import Length

from webapp.storage.search_terms import normalize_text

BATCH_SIZE = 500


def fill_columns(apps: Any, schema_editor: Any) -> None:
    """Sizes are counted in characters here, which is close enough to bytes for a quota."""
    rows = apps.get_model("api", "StoredCompletion").objects.using(schema_editor.connection.alias)
    rows.update(size=Length("request_json") + Length("completion_json"))
    last_pk = 0
    while batch := list(rows.filter(pk__gt=last_pk).order_by("pk").only("prompt")[:BATCH_SIZE]):
        for stored in batch:
            stored.search_text = normalize_text(stored.prompt)
        rows.bulk_update(batch, ["search_text"])
        last_pk = batch[-1].pk


class Migration(migrations.Migration):
    dependencies = [("api", "0003_completion_sizes")]
    operations = [migrations.RunPython(fill_columns, migrations.RunPython.noop)]
