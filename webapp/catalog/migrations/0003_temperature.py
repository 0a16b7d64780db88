from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("catalog", "0002_architecture_fingerprint_system_prompt")]

    operations = [migrations.AddField("languagemodel", "temperature", models.FloatField(null=True))]
