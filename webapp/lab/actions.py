"""What the lab's commands, jobs and pages do. The n-gram library loads numpy, so it is imported where it is used."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from django.core.files.uploadedfile import UploadedFile

from inference import ngram
from inference.errors import Unsupported
from inference.ngram.options import SMOOTHINGS, Options
from inference.perplexity import PerplexityResult
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets.models import Version
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.lab.corpora import CorpusSource
from webapp.lab.models import Measurement
from webapp.runtime import engine
from webapp.storage import files

if TYPE_CHECKING:
    from inference.protocol import Continuation
    from webapp.lab.options import CorpusJob

Progress = Callable[[float, float, str], None]
CHUNK_CHARACTERS = 16_000  # that an LLM scores in one request
OVERLAP_CHARACTERS = 2_000  # before them, that it sees as context


def submit(
    kind: str,
    title: str,
    uploads: Sequence[UploadedFile],
    datasets: Sequence[Version],
    user: User,
    options: "CorpusJob",
) -> Job:
    """Store `uploads`, and queue a job whose corpus is those files and `datasets`."""
    stored = [(upload.name, files.store_upload(upload)) for upload in uploads]
    options = options.model_copy(update={"files": stored, "datasets": list(map(str, datasets))})
    return jobs.submit(kind, title, options, user=user)


def train(
    name: str,
    corpus: CorpusSource,
    options: Options,
    *,
    published: bool,
    progress: Progress,
    job: Job | None = None,
    fenced: Callable[[], AbstractContextManager] = nullcontext,
) -> LanguageModel:
    progress(0, 0, "Counting n-grams")
    ngram_model = ngram.train(corpus.text, **asdict(options))
    progress(0, 0, "Saving the model")
    with tempfile.TemporaryDirectory() as directory:
        ngram.save(ngram_model, directory)
        key = files.store(Path(directory), "models")
    info = {"parameters": sum(ngram_model.ngrams), "memory_bytes": ngram_model.nbytes, "ngrams": ngram_model.ngrams}
    method = f"{options.order}-gram, {SMOOTHINGS[options.smoothing]}"
    try:
        with fenced():
            catalog_fields: dict[str, Any] = {"stored": key, "method": method, "info": info, "published": published}
            return catalog.register(name, Kind.NGRAM, versions=corpus.datasets, job=job, **catalog_fields)
    except BaseException:
        if not LanguageModel.objects.filter(stored=key).exists():
            files.delete(key)
        raise


def open_ngram(model: LanguageModel) -> "ngram.Model":
    if model.kind != Kind.NGRAM:
        raise Unsupported(f"{model} is not an n-gram model.")
    return ngram.load(files.get_local_path(model.stored))


def evaluate(model: LanguageModel, text: str, progress: Progress, owner: str = "") -> PerplexityResult:
    """An n-gram model is read from its files, so it needs no engine."""
    if model.kind == Kind.NGRAM:
        progress(0, 0, f"Scoring with {model}")
        return ngram.evaluate(open_ngram(model), text)
    if not model.is_generative:
        raise Unsupported(f"{model} gives no probability to a text, so it has no perplexity.")
    from inference.protocol import Score

    logprob, tokens, done = 0.0, 0, 0
    for chunk in _split_chunks(text):
        progress(done, len(text), f"Scoring with {model}")
        [scored] = engine.get_client().query(Score(model=model.to_spec(), items=[chunk], owner=owner))
        logprob, tokens, done = logprob + scored.logprob, tokens + scored.length, done + len(chunk.text)
    return PerplexityResult.from_logprob(logprob, tokens, len(text.encode()))


def _split_chunks(text: str) -> Iterator["Continuation"]:
    """Cut before a space, where tokenizers cut too."""
    from inference.protocol import Continuation

    start = 0
    while start < len(text):
        stop = start + CHUNK_CHARACTERS
        if stop < len(text) and (space := text.rfind(" ", start + CHUNK_CHARACTERS // 2, stop)) > 0:
            stop = max(start + len(text[start:space].rstrip()), start + CHUNK_CHARACTERS // 2)
        yield Continuation(context=text[max(start - OVERLAP_CHARACTERS, 0) : start], text=text[start:stop])
        start = stop


def record_measurement(model: LanguageModel, corpus: CorpusSource, result: PerplexityResult) -> Measurement:
    shared = {field.name for field in fields(result)} & {field.name for field in Measurement._meta.fields}
    values = {name: getattr(result, name) for name in shared} | {
        "text_name": corpus.name,
        "unseen": result.unseen or "",
    }
    return Measurement.objects.update_or_create(model=model, digest=corpus.digest, defaults=values)[0]


def compare_smoothing(text: str, options: Options, progress: Progress, guesses: int = 2000) -> list[dict[str, Any]]:
    """One row for each smoothing and order. JSON has no infinity, so that is None."""
    from inference.ngram.study import run_trials as trials

    rows: list[dict[str, Any]] = []
    progress(0, 0, "Counting n-grams")
    for trial in trials(text, options, guesses):
        rows.append({name: None if value == math.inf else value for name, value in asdict(trial).items()})
        progress(len(rows), len(SMOOTHINGS) * options.order, f"Testing {SMOOTHINGS[trial.smoothing]}")
    return rows
