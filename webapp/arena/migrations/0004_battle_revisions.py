import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0008_answer_format"),
        ("compare", "0003_match_baseline"),
    ]

    operations = [
        migrations.AddField(
            model_name="battle",
            name="a_revision",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
        migrations.AddField(
            model_name="battle",
            name="b_revision",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
    ]
