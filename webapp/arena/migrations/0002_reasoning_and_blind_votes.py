from typing import Any

from django.db import migrations, models

from webapp.replies.migrating import split_stored_reasoning


def fill(apps: Any, editor: Any) -> None:
    split_stored_reasoning(apps.get_model("compare", "Answer").objects.all())
    named = models.Q(counts_in="named") | models.Q(battle__blind=False)
    apps.get_model("compare", "Vote").objects.filter(named).update(blind=False)


class Migration(migrations.Migration):
    dependencies = [
        ("compare", "0001_initial"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="match",
            options={"verbose_name": "blind match", "verbose_name_plural": "blind matches"},
        ),
        migrations.AddField(
            model_name="answer",
            name="reasoning",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="answer",
            name="tool_calls",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="vote",
            name="blind",
            field=models.BooleanField(default=True),
        ),
        migrations.RunPython(fill),
    ]
