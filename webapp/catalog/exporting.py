"""Taking a model away: as a directory, as a download or as a repository on the Hugging Face Hub."""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.template.loader import render_to_string

from inference import hub
from inference.errors import Refused
from inference.export import checkpoints, gguf_file, ollama
from inference.home import get_cache_directory
from inference.llm import loading
from inference.sources import fetch
from webapp.catalog import actions, measuring
from webapp.catalog.models import Kind, LanguageModel
from webapp.catalog.options import ExportOptions
from webapp.jobs.run import Run
from webapp.storage import files


def export(model: LanguageModel, path: Path, form: str) -> None:
    """Write one of `options.EXPORT_FORMS` into a new directory: all of it, or nothing."""
    actions.check_export(model, form)
    path = path.expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Refused(f"{path} already exists. Name a new or empty directory.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        _write(model, directory := Path(scratch, "model"), form, path)
        directory.replace(path)


def push(model: LanguageModel, repository: str, form: str, public: bool = False) -> str:
    """Upload the model in the format `form` to `repository`, and return the repository's URL."""
    actions.check_export(model, form, repository)
    with _write_temporary(model, form) as directory:
        return hub.upload(directory, repository, public, f"Add {model}")


def run_export(run: Run) -> dict[str, Any]:
    """The job behind the model's page. A download is kept with the uploads, which are deleted after a week."""
    options = run.get_options(ExportOptions)
    model, form = actions.find_for_job(run, options.model), options.form
    run.report_progress(0, 0, f"Writing {model}")
    if options.repository:
        return {"url": push(model, options.repository, form, options.public)}
    with _write_temporary(model, form) as directory:
        archive = directory.with_name(f"{_make_file_stem(model)}-{form}.zip")
        with zipfile.ZipFile(archive, "w") as zipped:  # Weights do not compress.
            for file in sorted(directory.rglob("*")):
                zipped.write(file, archive.stem / file.relative_to(directory))
        return {"download": files.store(archive, "uploads"), "bytes": archive.stat().st_size}


@contextmanager
def _write_temporary(model: LanguageModel, form: str) -> Iterator[Path]:
    """In the home's cache, since the system's temporary directory may be in memory."""
    with tempfile.TemporaryDirectory(dir=get_cache_directory("exports", "").parent) as scratch:
        _write(model, directory := Path(scratch, "model"), form)
        yield directory


def _write(model: LanguageModel, directory: Path, form: str, destination: Path | None = None) -> None:
    """`destination` is where the directory will lie on this machine. One that leaves it names no path of the server."""
    spec = model.to_spec()
    directory.mkdir()
    gguf_name = f"{_make_file_stem(model)}-{form}.gguf" if form in gguf_file.QUANTIZATIONS else ""
    is_adapter = form == "adapter"
    if gguf_name:
        chat = loading.load_format(spec.source)
        chat.sampling_defaults = spec.merge_sampling_defaults(chat.sampling_defaults)
        gguf_file.write(spec, chat, directory / gguf_name, form)
        modelfile = ollama.render_modelfile(gguf_name, chat, model.system_prompt)
        (directory / "Modelfile").write_text(modelfile, encoding="utf-8")
    elif not is_adapter:
        checkpoints.write_merged(spec, directory, _get_original_dtype(model))
    elif model.stored:  # Its base exists nowhere but in our storage.
        checkpoints.copy_files(fetch(spec.source), directory / "base", checkpoints.MODEL_FILES)
        checkpoints.write_adapter(spec, directory, str((destination or Path()) / "base"))
    else:
        base = Path(model.location)
        checkpoints.write_adapter(
            spec, directory, base.name if base.is_absolute() and not destination else model.location
        )
    (directory / "README.md").write_text(_render_model_card(model, is_adapter, gguf_name), encoding="utf-8")


def _get_original_dtype(model: LanguageModel) -> str:
    """Tuning all weights stores them in float32, whatever they came in. Empty where the stored type stands."""
    origin = model.get_lineage()[-1]
    if model.kind in (Kind.ENCODER, Kind.CLASSIFIER) or origin.stored == model.stored:
        return ""
    with suppress(Refused):  # The files that it came from may be gone.
        return origin.architecture.get("dtype") or measuring.get_architecture(origin).dtype
    return ""


def _make_file_stem(model: LanguageModel) -> str:
    return re.sub(r"[^\w.-]", "-", model.name)


def _render_model_card(model: LanguageModel, is_adapter: bool, gguf_name: str) -> str:
    lineage = model.get_lineage()
    origin = lineage[-1]
    stages = [
        {"model": stage, "settings": (stage.job.params.get("settings") or {}) if stage.job else {}}
        for stage in reversed(lineage)
        if stage.method
    ]
    context = {
        "model": model,
        "adapter": is_adapter,
        "gguf_name": gguf_name,
        "stages": stages,
        "hub_name": "" if Path(origin.location).is_absolute() else origin.location,
        "origin": origin,
    }
    return render_to_string("catalog/card.md", context)
