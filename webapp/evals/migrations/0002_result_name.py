from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("evals", "0001_initial"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="evaluation",
            options={"ordering": ["-pk"], "verbose_name": "benchmark result"},
        ),
    ]
