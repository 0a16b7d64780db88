import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("api", "0001_initial"),
        ("catalog", "0004_deployments"),
    ]

    operations = [
        migrations.AddField(
            model_name="storedcompletion",
            name="revision",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
        migrations.AddField(
            model_name="storedcompletion",
            name="shadow_agrees",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="storedcompletion",
            name="shadow_json",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="storedcompletion",
            name="shadow_revision",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
    ]
