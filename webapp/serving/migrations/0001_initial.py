import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("accounts", "0002_receipts_and_log_subjects"),
    ]

    operations = [
        migrations.CreateModel(
            name="KeyLimit",
            fields=[
                (
                    "key",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="limit",
                        serialize=False,
                        to="accounts.apikey",
                    ),
                ),
                ("requests_per_minute", models.PositiveIntegerField(null=True)),
                ("monthly_budget", models.FloatField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="UsageCount",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "period",
                    models.CharField(choices=[("hour", "Hour"), ("day", "Day"), ("month", "Month")], max_length=8),
                ),
                ("start", models.DateTimeField()),
                ("deployment", models.CharField(blank=True, max_length=100)),
                ("revision", models.PositiveIntegerField(default=0)),
                ("rollout", models.PositiveIntegerField(default=0)),
                ("model", models.CharField(max_length=100)),
                ("key_id", models.BigIntegerField(default=0)),
                ("shadow", models.BooleanField(default=False)),
                ("requests", models.BigIntegerField(default=0)),
                ("errors", models.BigIntegerField(default=0)),
                ("fallbacks", models.BigIntegerField(default=0)),
                ("covered_errors", models.BigIntegerField(default=0)),
                ("prompt_tokens", models.BigIntegerField(default=0)),
                ("completion_tokens", models.BigIntegerField(default=0)),
                ("cost", models.FloatField(default=0)),
                ("latency", models.JSONField(default=dict)),
                ("first_token", models.JSONField(default=dict)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("period", "start", "key_id", "deployment", "revision", "rollout", "model", "shadow"),
                        name="one_usage_count_per_period",
                    )
                ],
            },
        ),
    ]
