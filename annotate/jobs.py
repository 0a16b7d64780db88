"""The background jobs. Each can be run again after a crash without doubling anything."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from django.db.models import Exists, OuterRef

from annotate import intake, ledger, results, rounds, sampling
from annotate.content import as_record
from annotate.models import Assignment, Project, Source, Task, in_batches
from annotate.options import AddTasksJob, FreezeJob, ImproveJob, ProjectJob
from inference.errors import NotFound, Refused
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.datasets import formats, versions
from webapp.datasets.models import Version
from webapp.jobs.run import Run
from webapp.storage import files


def _get_project(run: Run) -> Project:
    if project := Project.objects.filter(pk=run.get_options(ProjectJob).project).first():
        return project
    raise NotFound("The project was deleted.")


def add_tasks(run: Run) -> dict[str, Any]:
    options = run.get_options(AddTasksJob)
    source = _get_project(run).sources.get(pk=options.source)
    if "report" not in run.state:
        report = intake.add_rows(
            source,
            _iter_rows(run, options),
            options.responses,
            lambda done, total: run.report_progress(1 + done / total, 2, "Adding tasks"),
        )
        if not sampling.get_waiting_tasks(source).exists():  # so that no dataset card credits models that wrote nothing
            Source.objects.filter(pk=source.pk).update(samplers=[])
        run.save(report=asdict(report))
    sampling.sample_responses(source, run)
    return run.state["report"]


def _iter_rows(run: Run, options: AddTasksJob) -> Iterator[intake.Row]:
    run.report_progress(0, 0, "Reading")
    if options.file is not None:
        yield from _iter_file_rows(run, options.file, is_gold=options.responses == intake.GOLD)
    elif options.version is not None:
        version = Version.objects.published().filter(pk=options.version).first()
        if version is None:
            raise NotFound("The dataset version was deleted.")
        yield from enumerate((versions.inherit_labels(record, version) for record in versions.read(version)), 1)
    elif options.tasks is not None:
        tasks = Task.objects.filter(pk__in=options.tasks).order_by("pk")
        yield from enumerate((as_record(task.content, []) for task in tasks), 1)
    else:
        yield from enumerate((Record([{"role": "user", "content": text}]) for text in options.prompts or ()), 1)


def _iter_file_rows(run: Run, key: str, is_gold: bool) -> Iterator[intake.Row]:
    """A file's own ranking, and who made it, matter only for gold tasks."""
    options = formats.ImportOptions(lines="prompts", unranked=not is_gold)
    try:
        file = formats.read(files.get_local_path(key), options, progress=lambda p: run.report_progress(p, 2, "Reading"))
        for row in file:
            if isinstance(row, formats.Skipped):
                yield row.row, row.reason
            else:
                yield row.number, versions.fill_labels(row.record, file.shape.labels)
    except formats.UnrecognizedFormatError as error:
        raise Refused(f"{error.cause} Import it as a dataset, where its columns can be mapped, and add that.") from None


def recompute_task_states(run: Run) -> dict[str, Any]:
    """Work out again which tasks need more answers. Those that nobody has touched are open whatever the overlap."""
    project_id = run.get_options(ProjectJob).project
    touched = _get_project(run).tasks.filter(Exists(Assignment.objects.filter(task=OuterRef("pk"))))
    done, total = 0, touched.count()
    for page in in_batches(touched.only("pk"), 50):
        with ledger.lock_project(project_id) as project:
            for task in Task.objects.filter(pk__in=[task.pk for task in page]).order_by("pk"):
                with ledger.update_task(project, task):
                    done += 1
        run.report_progress(done, total, "Checking tasks")
    return {"tasks": done}


def freeze_project(run: Run) -> dict[str, Any]:
    options, progress = run.get_options(FreezeJob), partial(run.report_progress, note="Freezing")
    version = results.freeze(_get_project(run), options.name, options.selection, run.job.user, progress)
    return results.summarize_version(version)


def start_improve(run: Run) -> dict[str, Any]:
    if "started" not in run.state:
        run.report_progress(0, 0, "Freezing")
        model, project = catalog.find_for_job(run, run.get_options(ImproveJob).models[0]), _get_project(run)
        start = rounds.freeze_for_improve(project, run.job.user)
        with run.open_fenced_transaction():
            run.save(started=start(model).pk)
    return {"job": run.state["started"]}
