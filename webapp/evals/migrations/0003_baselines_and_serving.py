from typing import Any

import django.db.models.deletion
from django.db import migrations, models


def assume_current_system_prompts(apps: Any, schema_editor: Any) -> None:
    """Earlier releases recorded no system prompt. Taking today's makes their results stale at its next change."""
    evaluations = apps.get_model("evals", "Evaluation").objects.using(schema_editor.connection.alias)
    for model_id, system_prompt in set(evaluations.values_list("model", "model__system_prompt")):
        evaluations.filter(model=model_id).update(serving={"system_prompt": system_prompt})


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0007_revision_collection"),
        ("evals", "0002_result_name"),
    ]

    operations = [
        migrations.AddField(
            model_name="evaluation",
            name="deployment",
            field=models.CharField(blank=True, max_length=120),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="has_chosen_baseline",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="margin",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="previous",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="evals.evaluation"
            ),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="previous_change",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="rubric",
            field=models.CharField(blank=True, max_length=120),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="selection",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="serving",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="item",
            name="degenerate",
            field=models.BooleanField(null=True),
        ),
        migrations.RunPython(assume_current_system_prompts, migrations.RunPython.noop),
    ]
