"""The lab's jobs."""

from typing import Any

from webapp.catalog import actions as catalog
from webapp.jobs.run import Run
from webapp.lab import actions, corpora
from webapp.lab.options import NgramJob, PerplexityJob, StudyJob


def train(run: Run) -> dict[str, Any]:
    options = run.get_options(NgramJob)
    model = run.job.made.first() or actions.train(
        options.name,
        corpora.from_job(options, "train"),
        options.to_ngram_options(),
        published=options.published,
        progress=run.report_progress,
        job=run.job,
        fenced=run.open_fenced_transaction,
    )
    return {"name": model.name, "ngrams": model.info["ngrams"]}


def compare_smoothing(run: Run) -> dict[str, Any]:
    options = run.get_options(StudyJob)
    corpus = corpora.from_job(options, "all")
    return {"trials": actions.compare_smoothing(corpus.text, options.to_ngram_options(), run.report_progress)}


def measure(run: Run) -> dict[str, Any]:
    options = run.get_options(PerplexityJob)
    corpus = corpora.from_job(options, "held-out")
    for name in options.models[run.state.get("measured", 0) :]:
        model = catalog.find_for_job(run, name)
        result = actions.evaluate(model, corpus.text, run.report_progress, owner=f"job:{run.job.pk}")
        with run.open_fenced_transaction():
            actions.record_measurement(model, corpus, result)
            run.save(measured=run.state.get("measured", 0) + 1, digest=corpus.digest)
    return {"digest": corpus.digest}
