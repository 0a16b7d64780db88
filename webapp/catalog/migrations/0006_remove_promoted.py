from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("catalog", "0005_default_deployment")]

    operations = [migrations.RemoveField("languagemodel", "promoted")]
