import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0006_remove_promoted"),
        ("documents", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="revision",
            name="collection",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="documents.collection"
            ),
        ),
    ]
