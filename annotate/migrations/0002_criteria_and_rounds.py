from collections import Counter, defaultdict
from typing import Any

import django.db.models.deletion
from django.db import migrations, models

from annotate import tally
from annotate.models import in_batches


def recount(apps: Any, schema_editor: Any) -> None:
    """Totals follow from the rows, so they are counted again by today's rules."""
    Assignment, Project = (apps.get_model("annotate", name) for name in ("Assignment", "Project"))
    for project in Project.objects.all():
        if project.tally.get("answers") or project.tasks.exclude(settled_by=None).exists():
            totals = Counter[str]()
            for tasks in in_batches(project.tasks.all()):
                by_task = defaultdict(list)
                for assignment in Assignment.objects.filter(task__in=tasks):
                    by_task[assignment.task_id].append(assignment)
                for task in tasks:
                    totals.update(tally.of_task(task, by_task[task.pk]))
            Project.objects.filter(pk=project.pk).update(tally=dict(+totals))


def link_versions(apps: Any, schema_editor: Any) -> None:
    """Until now, a version named its project only in its list of sources."""
    projects = list(apps.get_model("annotate", "Project").objects.all())
    for version in apps.get_model("datasets", "Version").objects.exclude(number=None):
        for project in projects:
            if any(line.startswith(f"Annotation project “{project.name}” (") for line in version.sources[:1]):
                project.versions.add(version)


class Migration(migrations.Migration):
    dependencies = [
        ("annotate", "0001_initial"),
        ("catalog", "0001_initial"),
        ("datasets", "0001_initial"),
        ("jobs", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="project",
            name="archived",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="project",
            name="criteria",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="project",
            name="earlier",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="annotate.project"
            ),
        ),
        migrations.AddField(
            model_name="project",
            name="round_of",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="catalog.languagemodel"
            ),
        ),
        migrations.AddField(
            model_name="project",
            name="system_prompt",
            field=models.TextField(blank=True, max_length=20000),
        ),
        migrations.AddField(
            model_name="project",
            name="thinking",
            field=models.BooleanField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="project",
            name="versions",
            field=models.ManyToManyField(related_name="+", to="datasets.version"),
        ),
        migrations.AddField(
            model_name="task",
            name="dropped_from",
            field=models.CharField(max_length=10, null=True),
        ),
        migrations.CreateModel(
            name="JudgeAnswer",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("answer", models.JSONField(null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="jobs.job"
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="annotate.task"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("job", "task"), name="one_judge_answer_per_task")],
            },
        ),
        migrations.RunPython(recount, migrations.RunPython.noop),
        migrations.RunPython(link_versions, migrations.RunPython.noop),
    ]
