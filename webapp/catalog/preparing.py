"""The job that fetches a model, finds out what it is, and proves that it answers."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any

from inference import hub
from inference.errors import NotFound, Refused, Unavailable
from inference.protocol import Describe, ModelSource
from inference.sources import fetch, fingerprint
from webapp.catalog.models import Kind, LanguageModel
from webapp.jobs.run import Run
from webapp.runtime import engine
from webapp.storage import files


def prepare(run: Run) -> dict[str, Any]:
    model = LanguageModel.objects.filter(job=run.job).first()
    if model is None:
        raise NotFound("The model has been deleted.")
    if model.kind == Kind.NGRAM:
        _build_ngram(run, model)
    elif model.kind != Kind.ENDPOINT:
        _fetch_weights(run, model)
    _save(run, model, "kind", "location", "revision", "stored", "quantize", "architecture", "fingerprint")
    run.report_progress(0, 0, "Loading it in the engine")
    try:
        info = engine.get_client().query(Describe(model=model.to_spec()))
    except Unavailable as error:
        if model.kind == Kind.ENDPOINT:  # Most likely a wrong address, which trying again will not mend.
            raise Refused(str(error)) from None
        raise
    model.info, model.is_ready, model.published = info.model_dump(), True, True
    model.remote_name = model.remote_name or info.remote_name
    _save(run, model, "info", "is_ready", "published", "remote_name")
    return {"name": model.name}


def _save(run: Run, model: LanguageModel, *fields: str) -> None:
    with run.open_fenced_transaction():
        model.save(update_fields=fields)


def _build_ngram(run: Run, model: LanguageModel) -> None:
    from inference import ngram
    from inference.ngram.starter import load_python_docs

    if model.stored:
        return
    run.report_progress(0, 0, "Reading the n-grams")
    built = ngram.read_arpa(Path(model.location)) if model.location else ngram.train(load_python_docs(), order=3)
    with tempfile.TemporaryDirectory() as directory:
        ngram.save(built, Path(directory, "model"))
        model.stored = files.store(Path(directory, "model"), "models")


def _fetch_weights(run: Run, model: LanguageModel) -> None:
    on_disk = Path(model.location).is_absolute()
    if on_disk and not (model.stored or Path(model.location).exists()):
        raise NotFound(f"There is no file or directory at {model.location} on the worker's machine.")
    path = fetch(model.to_spec().source) if on_disk else _download(run, model)
    if model.kind != Kind.GGUF:
        _detect_kind(model, path)
    if model.kind != Kind.CAUSAL:
        model.quantize = "none"
    if on_disk and not model.stored and not files.is_local():
        run.report_progress(0, 0, "Copying it to file storage")
        model.stored = files.store(path, "models")
    model.fingerprint = "" if model.stored else fingerprint(model.location)


def _download(run: Run, model: LanguageModel) -> Path:
    try:
        source, size = hub.pin_revision(model.location)
        model.revision = model.revision or source.revision
        with ThreadPoolExecutor(1) as pool:
            download = pool.submit(hub.download, ModelSource(location=model.location, revision=model.revision))
            while not wait([download], timeout=0.5).done:
                done = min(hub.count_downloaded_bytes(model.location), size)
                run.report_progress(done, size, f"Downloading: {done >> 20:,} of {size >> 20:,} MB")
        return download.result()
    except Unavailable as error:  # With no network, say so now and not after three attempts.
        raise Refused(str(error)) from None


def _detect_kind(model: LanguageModel, directory: Path) -> None:
    """Set its kind and architecture."""
    from inference.llm.loading import measure  # Other kinds of model need no torch.

    try:
        model_type = json.loads((directory / "config.json").read_bytes()).get("model_type")
    except (OSError, ValueError, AttributeError):
        raise Refused(f"{model.location} is not a model: it has no readable config.json.") from None
    if model_type == "elmo":  # Our own format, which transformers does not know.
        model.kind = Kind.ENCODER
        return
    architecture = measure(model.to_spec().source)
    model.architecture = asdict(architecture)
    if (directory / "classifier.json").exists():  # as `train classify` exports it
        model.kind = Kind.CLASSIFIER
        return
    model.kind = Kind.REWARD if architecture.reward_head else Kind.ENCODER if architecture.encoder else Kind.CAUSAL
