from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0002_time_run"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="outage_started",
            field=models.DateTimeField(null=True),
        ),
    ]
