import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0003_temperature"),
        ("jobs", "0002_time_run"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="CatalogStamp",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("token", models.CharField(max_length=16)),
            ],
        ),
        migrations.CreateModel(
            name="Deployment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=100, unique=True)),
                ("published", models.BooleanField(default=True)),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                ("traffic", models.FloatField(default=0)),
                ("shadow", models.BooleanField(default=False)),
                ("test_set", models.CharField(blank=True, max_length=120)),
                ("rubric", models.CharField(blank=True, max_length=120)),
                ("judge", models.CharField(blank=True, max_length=120)),
                ("margin", models.FloatField(default=0.02)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.AddField(
            model_name="languagemodel",
            name="input_price",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="languagemodel",
            name="output_price",
            field=models.FloatField(null=True),
        ),
        migrations.CreateModel(
            name="Revision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("note", models.CharField(blank=True, max_length=200)),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                ("model_name", models.CharField(max_length=100)),
                ("fallback_name", models.CharField(blank=True, max_length=100)),
                ("system_prompt", models.TextField(blank=True)),
                ("sampling", models.JSONField(default=dict)),
                ("tools", models.JSONField(default=list)),
                ("timeout_seconds", models.FloatField(default=30)),
                ("min_accuracy", models.FloatField(null=True)),
                ("min_confidence", models.FloatField(null=True)),
                ("calibration", models.JSONField(default=dict)),
                ("gate", models.JSONField(default=dict)),
                ("activated", models.DateTimeField(null=True)),
                (
                    "author",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "deployment",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="revisions", to="catalog.deployment"
                    ),
                ),
                (
                    "fallback",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="catalog.languagemodel",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="jobs.job"
                    ),
                ),
                (
                    "model",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="catalog.languagemodel",
                    ),
                ),
                (
                    "previous",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
                    ),
                ),
            ],
            options={
                "ordering": ["number"],
            },
        ),
        migrations.AddField(
            model_name="deployment",
            name="candidate",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
        migrations.AddField(
            model_name="deployment",
            name="live",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
        migrations.AddConstraint(
            model_name="revision",
            constraint=models.UniqueConstraint(fields=("deployment", "number"), name="one_revision_per_number"),
        ),
    ]
