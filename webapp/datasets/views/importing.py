import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect, render

from inference.errors import Refused
from training.records import Record
from webapp.accounts.access import Request, Role, requires
from webapp.datasets import actions, formats
from webapp.datasets.formats import base, tables
from webapp.datasets.formats.reading import make_no_records_error
from webapp.datasets.forms import HubForm, NamingForm, ReadingForm, UploadForm
from webapp.datasets.models import MAX_NAME
from webapp.datasets.options import ImportJob, ReadingOptions
from webapp.datasets.uploads import Upload
from webapp.datasets.views.display import build_record_context
from webapp.http.forms import report_errors_on
from webapp.jobs import actions as jobs
from webapp.storage import files

PREVIEWED = 5


@requires(Role.ADMIN)
def choose_file(request: Request) -> HttpResponse:
    from_hub = "repository" in request.POST
    hub_form = HubForm(request.POST if from_hub else None)
    file_form = UploadForm(request.POST, request.FILES) if request.method == "POST" and not from_hub else UploadForm()
    if hub_form.is_valid():
        title = f"Fetch {hub_form.cleaned_data['repository']}"
        return redirect(jobs.submit("dataset-download", title, hub_form.get_options(), user=request.user))
    if file_form.is_valid():
        with report_errors_on(file_form):
            return redirect(_store_upload(file_form.cleaned_data["file"]))
    return render(request, "datasets/import.html", {"file_form": file_form, "hub_form": hub_form})


def _store_upload(file: Any) -> Upload:
    key = files.store_upload(file)
    try:
        with suppress(formats.UnrecognizedFormatError):  # The preview asks for what is missing.
            formats.read(files.get_local_path(key), name=file.name)
    except Refused:
        files.delete(key)
        raise
    name = re.sub(r"[^\w.-]+", "-", Path(file.name.removesuffix(".gz")).stem).strip("-.")
    return Upload([key], file.name, name[:MAX_NAME])


@requires(Role.ADMIN)
def preview(request: Request) -> HttpResponse:
    """A GET shows what the choices so far would give, and a POST starts the import."""
    data = request.POST if request.method == "POST" else request.GET
    upload = Upload.from_token(data.get("upload", ""))
    [path] = upload.get_paths(first=1)
    separator: Any = data.get("separator", "")
    layout = ReadingOptions.parse({"separator": separator if separator in base.SEPARATORS else ""}).to_import_options()
    plain = None
    with suppress(formats.UnrecognizedFormatError):
        plain = formats.read(path, layout)
    form = ReadingForm(data, plain, delimited=tables.detect_container(path, path.name) == "delimited")
    naming = NamingForm(request.POST or None, initial={"name": upload.name})
    context = {"upload": upload, "token": data["upload"], "form": form, "naming": naming}
    context |= _build_cells_context(plain) if plain else {}
    try:
        reading_options = form.build_options()
        options = reading_options.to_import_options()
        context |= _build_preview_context(plain if plain and options == layout else formats.read(path, options))
    except formats.UnrecognizedFormatError as error:
        context["problem"] = error.cause
    except Refused as error:
        context["problem"] = str(error)
    if naming.is_valid() and "problem" not in context:
        job_options = ImportJob(**dict(naming.get_options()), options=reading_options, upload=upload)
        return redirect(actions.submit_import(job_options, request.user))
    context["mapping_open"] = "problem" in context or any(field.value() for field in form.column_fields)
    return render(request, "datasets/preview.html", context)


def _build_cells_context(reading: formats.FileImport) -> dict[str, Any]:
    columns = reading.columns[:30]
    return {
        "columns": columns,
        "cells": [[str(row.get(name, ""))[:200] for name in columns] for row in reading.sample[:3]],
    }


def _build_preview_context(reading: formats.FileImport) -> dict[str, Any]:
    items = reading.preview()
    rows = [item for item in items if isinstance(item, formats.Row)]
    skipped = [item for item in items if isinstance(item, formats.Skipped)]
    if reading.shape.grouped and reading.has_more:  # A source's other outputs may come later in the file.
        skipped = []
    elif not rows and not reading.has_more:
        raise make_no_records_error(reading.name, skipped)
    return {
        "format": reading.shape.name,
        "has_more": reading.has_more,
        "count": len(rows),
        "records": [(number, build_record_context(record)) for number, record in rows[:PREVIEWED]],
        "skipped": skipped,
        "unused": reading.unused_columns,
        "warnings": reading.warnings,
        "unranked": any(len(row.record.responses) > 1 for row in rows)
        and not any(_has_preference(row.record) for row in rows),
    }


def _has_preference(record: Record) -> bool:
    return any(record.pairs()) or any(response.bad for response in record.responses)
