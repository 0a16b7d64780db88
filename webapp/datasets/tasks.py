"""The jobs of this app."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from inference.errors import Refused
from webapp.datasets import actions, formats
from webapp.datasets.options import DeriveJob, FeedbackOptions, HubOptions, ImportJob
from webapp.jobs.run import Run
from webapp.storage import files


def import_upload(run: Run) -> dict[str, Any]:
    job = run.get_options(ImportJob)
    try:
        imported = actions.import_files(
            job.name,
            job.upload.get_paths(),
            job.options.to_import_options(),
            source=job.upload.source,
            labels=job.labels,
            user=run.job.user,
            progress=lambda fraction: run.report_progress(fraction, 1, "Reading"),
        )
    except formats.UnrecognizedFormatError as error:
        raise Refused(error.cause) from None
    notes = {"unused_columns": imported.unused_columns, "warnings": imported.warnings}
    return {**imported.version.summary(), "version_id": imported.version.pk, "skipped": len(imported.skipped), **notes}


def derive(run: Run) -> dict[str, Any]:
    job = run.get_options(DeriveJob)
    version, dropped = actions.derive(
        job.name,
        job.derivation,
        user=run.job.user,
        progress=lambda fraction: run.report_progress(fraction, 1, "Deriving"),
    )
    return {**version.summary(), "version_id": version.pk, "dropped": dropped}


def download_from_hub(run: Run) -> dict[str, Any]:
    """Only fetches the files, since the admin sees a preview before anything is imported."""
    from webapp.datasets.formats import hub  # It loads `datasets`, which is slow.

    options = run.get_options(HubOptions)
    name = options.repository
    with tempfile.TemporaryDirectory() as scratch:
        paths, source = hub.download(
            name, Path(scratch), options.subset, options.split, lambda done: run.report_progress(done, 1, "Fetching")
        )
        shutil.rmtree(Path(scratch, ".cache"), ignore_errors=True)
        directory = files.store(Path(scratch), "uploads")
    keys = [f"{directory}/{path.relative_to(scratch).as_posix()}" for path in paths]
    return {"upload": {"keys": keys, "source": source, "name": name.rpartition("/")[2]}}


def freeze_feedback(run: Run) -> dict[str, Any]:
    options = run.get_options(FeedbackOptions)
    version = actions.freeze_feedback(options.name, options.kinds, unreviewed=options.unreviewed, user=run.job.user)
    return {**version.summary(), "version_id": version.pk}
