from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0002_receipts_and_log_subjects"),
    ]

    operations = [
        migrations.AddField(
            model_name="receipt",
            name="job_id",
            field=models.BigIntegerField(null=True),
        ),
    ]
