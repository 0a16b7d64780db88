import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

from webapp.chat import search_index


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0007_revision_collection"),
        ("chat", "0002_reasoning_and_search"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RunPython(search_index.uninstall, search_index.install),
        migrations.AddField(
            model_name="message",
            name="answered_by",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="message",
            name="passages",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="message",
            name="revision",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.revision"
            ),
        ),
        migrations.AddField(
            model_name="message",
            name="selected",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="message",
            name="role",
            field=models.CharField(
                choices=[("user", "User"), ("assistant", "Assistant"), ("tool", "Tool")], max_length=10
            ),
        ),
        migrations.CreateModel(
            name="Attachment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("passages", models.JSONField()),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "message",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="attachments",
                        to="chat.message",
                    ),
                ),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
        ),
        migrations.RunPython(search_index.install, search_index.uninstall),
    ]
