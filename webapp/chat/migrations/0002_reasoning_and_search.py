from typing import Any

from django.db import migrations, models

from webapp.chat import search_index
from webapp.replies.migrating import split_stored_reasoning


def split_reasoning(apps: Any, editor: Any) -> None:
    split_stored_reasoning(apps.get_model("chat", "Message").objects.filter(role="assistant"))


class Migration(migrations.Migration):
    dependencies = [
        ("chat", "0001_initial"),
    ]

    operations = [
        migrations.RunPython(search_index.uninstall),
        migrations.AddField(
            model_name="message",
            name="reasoning",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="message",
            name="tool_calls",
            field=models.JSONField(default=list),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(fields=["owner", "created"], name="conversation_created"),
        ),
        migrations.RunPython(search_index.install),
        migrations.RunPython(split_reasoning),
    ]
