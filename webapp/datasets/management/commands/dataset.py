"""The file formats, and the actions that use them, are imported where needed: `dataset list` starts sooner without."""

import re
import tempfile
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from inference.errors import Refused
from training.records import to_json
from webapp.accounts import audit
from webapp.datasets import card, versions
from webapp.datasets.models import Version
from webapp.http.pages import format_count
from webapp.runtime import commands

SPLIT_NAMES = {"held_out": "held-out", "heldout": "held-out", "test": "held-out", "validation": "held-out"}


def _parse_mapping(argument: str) -> tuple[str, str]:
    field, _, column = argument.partition("=")
    if not (field and column):
        raise ArgumentTypeError(f"{argument} is not FIELD=COLUMN")
    return field, column


def _parse_numbers(argument: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", argument):
        raise ArgumentTypeError(f"{argument} is not a list of record numbers, such as 3,17")
    return [int(number) for number in argument.split(",")]


def _parse_replacement(argument: str) -> tuple[str, Path]:
    if not (match := re.fullmatch(r"0*([0-9]{1,9})=(.+)", argument)):
        raise ArgumentTypeError(f"{argument} is not N=FILE")
    return match[1], Path(match[2])


def _read_single_record(path: Path) -> dict[str, Any]:
    from webapp.datasets import formats

    items = formats.read(path).preview()
    if len(items) != 1:
        raise Refused(f"{path.name} must hold exactly one record.")
    if isinstance(items[0], formats.Skipped):
        raise Refused(f"{path.name} gives no record: {items[0].reason}.")
    return to_json(items[0].record)


def _parse_hub_name(file: str) -> str:
    """What can only be a dataset on the hub. A mistyped file name must not become a request to it."""
    from webapp.datasets.formats import tables

    if file.startswith("hf:"):
        return file.removeprefix("hf:")
    is_local = tables.get_suffix(file) in tables.SUFFIXES or Path(file).parent.exists()
    return file if re.fullmatch(r"\w[\w.-]*/[\w.-]+", file) and not is_local else ""


def _describe_version(version: Version) -> str:
    amounts = ", ".join(filter(None, [format_count(version.records, "record"), format_count(version.pairs, "pair")]))
    return f"{version} ({version.kind}{', test set' if version.is_test_set else ''}) has {amounts}"


def _add_import_arguments(parser: CommandParser) -> None:
    from webapp.datasets.formats import templates
    from webapp.datasets.options import HubOptions, NamingOptions, ReadingOptions  # They load pydantic.
    from webapp.jobs.arguments import add_option_arguments

    add_option_arguments(parser, NamingOptions)
    parser.add_argument("file", help="A file, or OWNER/NAME on the Hugging Face Hub.")
    parser.add_argument("--map", type=_parse_mapping, action="append", default=[], metavar="FIELD=COLUMN")
    label_names_help = ReadingOptions.model_fields["label_names"].description
    parser.add_argument("--label-names", type=templates.parse_label_names, metavar="A,B,...", help=label_names_help)
    add_option_arguments(parser, ReadingOptions, exclude=("mapping", "label_names"))
    add_option_arguments(parser, HubOptions, exclude=("repository",))


def _add_derive_arguments(parser: CommandParser) -> None:
    from webapp.datasets.options import DeriveOptions, NamedOptions
    from webapp.jobs.arguments import add_option_arguments

    add_option_arguments(parser, NamedOptions)
    add_option_arguments(parser, DeriveOptions, exclude=("remove",))
    parser.add_argument("--remove", type=_parse_numbers, action="extend", metavar="N,N,...")
    replace_help = "Replace record N by the one record in FILE."
    parser.add_argument(
        "--replace", type=_parse_replacement, action="append", default=[], metavar="N=FILE", help=replace_help
    )


def _add_export_arguments(parser: CommandParser) -> None:
    from webapp.datasets.formats import writers

    parser.add_argument("name")
    parser.add_argument("--format", choices=writers.FORMATS, default="trl")
    parser.add_argument("--split", choices=versions.SPLITS, default="all", type=lambda s: SPLIT_NAMES.get(s, s))
    parser.add_argument("--rows", choices=writers.ROWS, default="", help="what each row holds")


class Command(commands.Command):
    help = "Import, derive, export, list, describe or delete datasets."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True, parser_class=commands.LazyParser)
        import_help = "freeze a file, or a dataset from the hub, as the next version of NAME"
        verbs.add_parser("import", help=import_help, configure=_add_import_arguments)
        derive_help = "filter, clean or mix datasets into the next version of NAME"
        verbs.add_parser("derive", help=derive_help, configure=_add_derive_arguments)
        export_help = "write NAME or NAME@VERSION to standard output"
        verbs.add_parser("export", help=export_help, configure=_add_export_arguments)

        mark = verbs.add_parser(
            "test-set", help="make a dataset a test set, which is scored whole and never trained on"
        )
        mark.add_argument("name")
        mark.add_argument("--undo", action="store_true", help="make it an ordinary dataset again")

        verbs.add_parser("list", help="every version")
        verbs.add_parser("card", help="print a version's dataset card").add_argument("name")
        verbs.add_parser("delete", help="delete NAME@VERSION, or the latest version of NAME").add_argument("name")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        getattr(self, f"_{verb.replace('-', '_')}")(**options)

    def _import(self, name: str, file: str, **arguments: Any) -> None:
        from webapp.datasets import actions
        from webapp.datasets.options import ReadingOptions

        versions.check_name(name)
        options = ReadingOptions.parse(arguments | {"mapping": dict(arguments["map"])}).to_import_options()
        with self.show_progress() as bar, tempfile.TemporaryDirectory() as scratch:
            paths, source = [Path(file)], ""
            if repository := _parse_hub_name(file):
                from webapp.datasets.formats import hub  # It loads `datasets`, which is slow.

                where = Path(scratch), arguments["subset"] or "", arguments["split"] or ""
                paths, source = hub.download(repository, *where, lambda done: bar(done, 1, "Fetching"))
            imported = actions.import_files(
                name,
                paths,
                options,
                source=source,
                labels=arguments["labels"] or "",
                progress=lambda done: bar(done, 1, "Reading"),
            )
        version, skipped = imported.version, imported.skipped
        audit.record(None, "dataset import", str(version))
        lines = [f"Skipped row {row}: {reason}" for row, reason in skipped]
        lines.append(f"{_describe_version(version)}, read as {imported.format}.")
        if unused := imported.unused_columns:
            lines.append(f"Kept with each record, but not trained on: {', '.join(unused)}. Use --map for one that is.")
        listed = [{"row": row, "reason": reason} for row, reason in skipped]
        facts = {"format": imported.format, "skipped": listed, "unused_columns": unused, "warnings": imported.warnings}
        self.report(version.summary() | facts, "\n".join(lines + imported.warnings))

    def _derive(self, name: str, **arguments: Any) -> None:
        from webapp.datasets import actions
        from webapp.datasets.options import DeriveOptions

        edits = {number: _read_single_record(path) for number, path in arguments["replace"]}
        derivation = DeriveOptions.parse(arguments).to_derivation(edits=edits)
        with self.show_progress() as bar:
            version, dropped = actions.derive(name, derivation, progress=lambda done: bar(done, 1, "Deriving"))
        audit.record(None, "dataset derive", str(version))
        facts = {"format": "Derived", "skipped": [], "unused_columns": [], "warnings": [], "dropped": dropped}
        self.report(version.summary() | facts, "\n".join([*version.filters, f"{_describe_version(version)}."]))

    def _export(self, name: str, format: str, split: str, rows: str, **_: Any) -> None:
        from webapp.datasets import actions

        export = actions.export(versions.find(name), format, split, rows)
        chunks = export.iter_array_chunks() if self.json else export.iter_lines()
        if binary := getattr(self.stdout, "buffer", None):  # UTF-8 whatever the locale
            binary.writelines(chunks)
            binary.flush()
        else:
            for chunk in chunks:
                self.stdout.write(chunk.decode(), ending="")
        if export.masked_history_count:
            self.stderr.write(
                f"In {format_count(export.masked_history_count, 'record')}, an answer in history has no loss. Trainers "
                "ignore history_weights: turn on their mask_history, or choose another format."
            )
        for reason, count in export.omitted.items():
            self.stderr.write(
                f"{format_count(count, 'record')} gave no such row: {reason}. The rankings format holds all."
            )

    def _test_set(self, name: str, undo: bool, **_: Any) -> None:
        from webapp.datasets import test_sets

        version = versions.find(name)
        test_sets.set_test_set(version, not undo)
        audit.record(None, "dataset test-set", f"{version.name}: {not undo}")
        self.report(version.summary(), f"{version.name} is now {'an ordinary dataset' if undo else 'a test set'}.")

    def _list(self, **_: Any) -> None:
        published = Version.objects.published().defer("statistics")
        rows = [
            (version, version.kind, version.records, version.pairs, version.content_hash[:12]) for version in published
        ]
        text = commands.format_table(["Dataset", "Kind", "Records", "Pairs", "Hash"], rows)
        self.report([version.summary() for version in published], text if rows else "There is no dataset yet.")

    def _card(self, name: str, **_: Any) -> None:
        version = versions.find(name)
        text = card.render_markdown(version)
        self.report({**version.summary(), "card": text}, text)

    def _delete(self, name: str, **_: Any) -> None:
        from webapp.datasets import actions

        version = versions.find(name)
        actions.delete(version)
        audit.record(None, "dataset delete", str(version))
        self.report(version.summary(), f"Deleted {version}.")
