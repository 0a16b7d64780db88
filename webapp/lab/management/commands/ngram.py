from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from django.core.management.base import CommandParser

from inference import ngram
from inference.ngram.options import Options
from webapp.accounts import audit
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.lab import actions, corpora
from webapp.runtime import commands

if TYPE_CHECKING:
    from webapp.lab.options import CountingJob


class Command(commands.Command):
    help = "Train an n-gram model, export one as ARPA, or compare orders and smoothing on a corpus."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True, parser_class=commands.LazyParser)
        verbs.add_parser("train", help="train a model and enter it in the catalog", configure=_add_train_arguments)
        export = verbs.add_parser("export", help="write an ARPA file, gzipped if PATH ends in .gz")
        export.add_argument("name")
        export.add_argument("path", type=Path)
        study_help = "entropy and next-word accuracy for each smoothing, up to an order"
        verbs.add_parser("study", help=study_help, configure=partial(_add_job_arguments, verb="study"))

    def handle(self, *args: Any, verb: str, **arguments: Any) -> None:
        if verb == "export":
            ngram.write_arpa(actions.open_ngram(catalog.find_model(arguments["name"])), arguments["path"])
            return self.report({"path": str(arguments["path"])}, f"Wrote {arguments['name']} to {arguments['path']}.")
        options = _get_schema(verb).parse(arguments | {"files": None}).to_ngram_options()
        if verb == "train":
            catalog.check_name(arguments["name"])
        files, datasets = (
            [(str(path), path) for path in arguments["files"]],
            list(map(versions.find, arguments["dataset"])),
        )
        corpus = corpora.gather(files, datasets, "train" if verb == "train" else "all")
        if verb == "train":
            self.train(arguments["name"], corpus, options, published=not (datasets or arguments["unpublished"]))
        else:
            self.compare_smoothing(corpus, options)

    def train(self, name: str, corpus: corpora.CorpusSource, options: Options, published: bool) -> None:
        with self.show_progress() as progress:
            model = actions.train(name, corpus, options, published=published, progress=progress)
        audit.record(None, "ngram train", name)
        counts = model.info["ngrams"]
        listed = ", ".join(f"{count:,} {n}-grams" for n, count in enumerate(counts, 1))
        value = {"name": name, "ngrams": counts, "bytes": model.info["memory_bytes"], "published": published}
        self.report(value, f"{name} is ready, with {listed}.")

    def compare_smoothing(self, corpus: corpora.CorpusSource, options: Options) -> None:
        with self.show_progress() as progress:
            trials = actions.compare_smoothing(corpus.text, options, progress)
        rows = [
            [
                t["smoothing"],
                t["order"],
                "inf" if t["entropy"] is None else f"{t['entropy']:.3f}",
                f"{t['top1']:.1%}",
                f"{t['top3']:.1%}",
            ]
            for t in trials
        ]
        self.report(trials, commands.format_table(["Smoothing", "Order", "Bits per token", "Top 1", "Top 3"], rows))


def _get_schema(verb: str) -> "type[CountingJob]":
    from webapp.lab.options import NgramJob, StudyJob  # They load pydantic, which `export` does without.

    return NgramJob if verb == "train" else StudyJob


def _add_job_arguments(parser: CommandParser, verb: str) -> None:
    from webapp.jobs.arguments import add_option_arguments

    add_option_arguments(parser, _get_schema(verb), exclude=["published"])
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="plain text in UTF-8")
    parser.add_argument("--dataset", action="append", default=[], help="NAME or NAME@VERSION; may be repeated")


def _add_train_arguments(parser: CommandParser) -> None:
    _add_job_arguments(parser, "train")
    parser.add_argument("--unpublished", action="store_true", help="for admins only, as a model of a dataset is")
