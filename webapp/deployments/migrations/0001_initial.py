import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("api", "0004_measure_completions"),
        ("catalog", "0008_answer_format"),
        ("jobs", "0003_outage_started"),
    ]

    operations = [
        migrations.CreateModel(
            name="RefreshRecipe",
            fields=[
                (
                    "deployment",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="recipe",
                        serialize=False,
                        to="catalog.deployment",
                    ),
                ),
                ("base_model", models.CharField(blank=True, max_length=100)),
                ("schedule", models.CharField(blank=True, max_length=100)),
                ("next_run", models.DateTimeField(null=True)),
                ("webhook", models.CharField(blank=True, max_length=1000)),
            ],
        ),
        migrations.CreateModel(
            name="RefreshRun",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "outcome",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("offered", "Offered"),
                            ("refused", "Refused"),
                            ("unchanged", "Unchanged"),
                            ("failed", "Failed"),
                        ],
                        max_length=16,
                    ),
                ),
                ("message", models.TextField(blank=True)),
                ("dismissed", models.BooleanField(default=False)),
                (
                    "deployment",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="refresh_runs",
                        to="catalog.deployment",
                    ),
                ),
                (
                    "job",
                    models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="jobs.job"),
                ),
            ],
            options={
                "ordering": ["-pk"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("outcome", "")), fields=("deployment",), name="one_refresh_at_a_time"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ReplyScore",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rubric", models.CharField(max_length=120)),
                ("passed", models.BooleanField(null=True)),
                (
                    "completion",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="reply_scores",
                        to="api.storedcompletion",
                    ),
                ),
                (
                    "revision",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="catalog.revision"
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("completion", "revision", "rubric"), name="one_score_per_reply_and_rubric"
                    )
                ],
            },
        ),
    ]
