import re
from typing import Any

from django.db import migrations, models


def start_counters(apps: Any, schema_editor: Any) -> None:
    """From the highest numbers in use. A withdrawn exchange's id may be left only inside frozen versions."""
    Block, IdCounter, SharedExchange, Version = (
        apps.get_model("datasets", name) for name in ("Block", "IdCounter", "SharedExchange", "Version")
    )
    latest = Version.objects.exclude(number=None).values_list("name").annotate(last=models.Max("number")).order_by()
    IdCounter.objects.bulk_create(IdCounter(name=f"versions of {name}", last=last) for name, last in latest)
    last = SharedExchange.objects.aggregate(last=models.Max("pk"))["last"] or 0
    for lines in Block.objects.values_list("lines", flat=True).iterator(chunk_size=16):
        last = max([last, *map(int, re.findall(rb'[{,]"exchange":(\d{1,12})[,}]', bytes(lines)))])
    if last:
        IdCounter.objects.create(name="exchanges", last=last)


class Migration(migrations.Migration):
    dependencies = [("datasets", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="IdCounter",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200, unique=True)),
                ("last", models.PositiveBigIntegerField(default=0)),
            ],
        ),
        migrations.RunPython(start_counters, migrations.RunPython.noop),
    ]
