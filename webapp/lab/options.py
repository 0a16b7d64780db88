"""The options of the lab's jobs, from which their forms and commands are made."""

from dataclasses import fields
from typing import Any

from inference.ngram.options import MAX_ORDER, SMOOTHINGS, TOKENIZERS, Options
from webapp.jobs.options import JobOptions, define_option


def _define_order(default: int, label: str, help: str | None = None) -> Any:
    return define_option(default, label=label, help=help, ge=1, le=MAX_ORDER)


def _define_k(default: float) -> Any:
    return define_option(default, label="k, for add-k", gt=0, le=1e9)


def _define_min_count(default: int) -> Any:
    return define_option(default, label="Minimum count", help="Rarer words become the unknown word.", ge=1)


class CorpusJob(JobOptions):
    files: list[tuple[str, str]] = define_option([], internal=True)  # each upload's name and storage key
    datasets: list[str] = define_option([], internal=True, refers_to="dataset")


class CountingJob(CorpusJob):
    """A job that counts n-grams. Its subclasses add other fields of `Options`."""

    tokenizer: str = define_option(Options.tokenizer, label="Tokens", choices=TOKENIZERS, metavar="|".join(TOKENIZERS))

    def to_ngram_options(self) -> Options:
        options = Options(**self.model_dump(include={field.name for field in fields(Options)}))
        options.check()
        return options

    @classmethod
    def migrate_stored(cls, params: dict[str, Any]) -> dict[str, Any]:
        return params | params.get("options", {})


class StudyJob(CountingJob):
    order: int = _define_order(5, "Highest order")
    k: float = _define_k(0.01)
    min_count: int = _define_min_count(2)


class NgramJob(CountingJob):
    name: str = define_option(positional=True)
    order: int = _define_order(Options.order, "Order", "3 to 5 suits words, 6 to 10 characters.")
    smoothing: str = define_option(Options.smoothing, choices=SMOOTHINGS, metavar="|".join(SMOOTHINGS))
    k: float = _define_k(Options.k)
    min_count: int = _define_min_count(Options.min_count)
    published: bool = define_option(
        False, label="Publish it at once", help="Whoever can use it can make it recite its corpus."
    )


class PerplexityJob(CorpusJob):
    models: list[str] = define_option(refers_to="model")
