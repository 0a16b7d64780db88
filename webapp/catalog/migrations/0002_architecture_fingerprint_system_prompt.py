from typing import Any

from django.db import migrations, models


def fill(apps: Any, schema_editor: Any) -> None:
    from inference.sources import fingerprint

    rows = apps.get_model("catalog", "LanguageModel").objects.using(schema_editor.connection.alias)
    rows.filter(is_ready=False).update(published=False)  # Adding publishes a model once it has answered.
    in_folders = rows.filter(stored="").exclude(kind__in=["ngram", "endpoint"])
    for location in set(in_folders.values_list("location", flat=True)):
        in_folders.filter(location=location).update(fingerprint=fingerprint(location))


class Migration(migrations.Migration):
    dependencies = [("catalog", "0001_initial")]

    operations = [
        migrations.AddField("languagemodel", "architecture", models.JSONField(default=dict)),
        migrations.AddField("languagemodel", "fingerprint", models.CharField(blank=True, max_length=64)),
        migrations.AddField("languagemodel", "system_prompt", models.TextField(blank=True)),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
