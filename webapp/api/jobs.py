"""The jobs of this app: stored completions into a dataset, and a fine-tuning job's files into a training job."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from inference.errors import Refused
from training.records import Record
from webapp.accounts.models import User
from webapp.api import stored as completions
from webapp.api.models import UploadedFile
from webapp.api.options import FineTuningFilesJob, FreezeCompletionsJob, MetadataFilter
from webapp.api.records import to_record
from webapp.api.stored_lists import iter_oldest_first
from webapp.datasets import actions as datasets
from webapp.datasets import formats, versions
from webapp.datasets.models import Labels, Version
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.storage import files
from webapp.tuning import actions as tuning

LISTED_ROWS = 20


def submit_freeze_job(name: str, conditions: MetadataFilter, user: User, test_set: bool = False) -> Job:
    """Queue a job that makes the next version of the dataset `name` from the completions that meet `conditions` now."""
    versions.check_name(name)
    newest = completions.select(**dict(conditions)).values_list("pk", flat=True).first()
    if newest is None:
        raise Refused("No stored completion meets these conditions.")
    options = FreezeCompletionsJob(name=name, conditions=conditions, newest=newest, test_set=test_set)
    return jobs.submit("completions-freeze", f"Freeze {name}", options, user=user)


def freeze_completions(run: Run) -> dict[str, Any]:
    options = run.get_options(FreezeCompletionsJob)
    conditions = {name: value for name, value in options.conditions if value}
    selected = completions.select(**conditions).filter(pk__lte=options.newest)
    total = selected.count()

    def iter_records() -> Iterator[Record]:
        for done, stored in enumerate(iter_oldest_first(selected)):
            run.report_progress(done, total, "Reading")
            yield versions.fill_labels(
                to_record(stored), Labels.PEOPLE if stored.rating or stored.correction else Labels.MODEL
            )

    version = versions.freeze(
        options.name,
        iter_records(),
        sources=["Completions that were stored through the API"],
        filters=[f"Selected by {name}: {value}" for name, value in conditions.items()],
        user=run.job.user,
        test_set=options.test_set,
    )
    return {**version.summary(), "version_id": version.pk}


def prepare_fine_tuning(run: Run) -> dict[str, Any]:
    """Import the files as datasets, and queue the training behind this job."""
    if not run.job.followers.exists():  # An earlier attempt may have died just after queueing it.
        options = run.get_options(FineTuningFilesJob)
        data = [_import(run, file) for file in (options.training_file, options.validation_file) if file]
        recipe = tuning.build_recipe(options.method, options.name, options.model, data[:1], data[1:], **options.options)
        rate = recipe.settings.learning_rate * options.learning_rate_multiplier  # The default depends on the data.
        recipe = replace(recipe, settings=replace(recipe.settings, learning_rate=rate))
        tuning.start(recipe, run.job.user, after=run.job)
    run.log("The files are valid, and the training is queued.")
    return {}


def _import(run: Run, file_id: str) -> Version:
    file = UploadedFile.objects.filter(public_id=file_id).first()
    if file is None:
        raise Refused(f"The file {file_id} has been deleted.")
    imported = datasets.import_files(
        file.public_id,
        [files.get_local_path(file.stored)],
        formats.ImportOptions(),
        source=file.filename,
        user=run.job.user,
        progress=lambda fraction: run.report_progress(fraction, 1, f"Reading {file}"),
    )
    for row, reason in imported.skipped[:LISTED_ROWS]:
        run.log(f"Skipped row {row} of {file}: {reason}")
    run.log(f"Read {imported.version.records:,} examples from {file}, and skipped {len(imported.skipped):,} rows.")
    return imported.version
