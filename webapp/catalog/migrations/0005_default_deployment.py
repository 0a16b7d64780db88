from typing import Any

from django.db import migrations


def convert_promotions(apps: Any, schema_editor: Any) -> None:
    """Make each promoted model a revision of the default deployment, in the order of their promotions."""
    alias = schema_editor.connection.alias
    models = apps.get_model("catalog", "LanguageModel").objects.using(alias)
    promoted = list(models.filter(archived=False).exclude(promoted=None).order_by("promoted"))
    if not promoted:
        return
    deployment = apps.get_model("catalog", "Deployment").objects.using(alias).create(name="default")
    for number, model in enumerate(promoted, 1):
        deployment.live = deployment.revisions.create(
            number=number,
            model=model,
            model_name=model.name,
            created=model.promoted,
            activated=model.promoted,
            previous=deployment.live,
        )
    deployment.save()


class Migration(migrations.Migration):
    dependencies = [("catalog", "0004_deployments")]

    operations = [migrations.RunPython(convert_promotions, migrations.RunPython.noop)]
