import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0003_receipt_job"),
        ("api", "0002_deployments"),
        ("catalog", "0007_revision_collection"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="DeletedCompletion",
            fields=[
                ("public_id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("position", models.BigIntegerField()),
                ("deleted", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="StorageUsage",
            fields=[
                (
                    "user",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                ("byte_count", models.BigIntegerField()),
            ],
        ),
        migrations.AddField(
            model_name="storedcompletion",
            name="search_text",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="storedcompletion",
            name="size",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddIndex(
            model_name="storedcompletion",
            index=models.Index(fields=["user", "id", "size"], name="api_storedc_user_id_579a82_idx"),
        ),
        migrations.AddIndex(
            model_name="storedcompletion",
            index=models.Index(fields=["created"], name="api_storedc_created_8fe48e_idx"),
        ),
    ]
