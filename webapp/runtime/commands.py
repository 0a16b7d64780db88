"""What all commands share: a migrated home, --json, progress on a terminal, and one clear line on bad input."""

import json
import os
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder
from django.db import OperationalError

from inference.errors import Refused
from webapp.runtime.outages import describe_outage
from webapp.storage import schema

Progress = Callable[[float, float, str], None]


class Command(BaseCommand):
    """Subclasses define `add_arguments` and `handle`, and end with `self.report(value, text)`."""

    requires_system_checks: list[str] = []
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--settings", "--pythonpath", "--traceback", "--no-color", "--force-color")
    }
    needs_database = True
    json = False
    _called_from_command_line: bool

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        _add_shared_behaviour(parser)
        return parser

    def execute(self, *args: Any, **options: Any) -> Any:
        self.json = options.get("json", False)
        try:
            if self.needs_database:
                schema.ensure_current()
            return super().execute(*args, **options)
        except BrokenPipeError:  # The reader of our output, such as `head`, has exited.
            os._exit(141)
        except (Refused, OSError, OperationalError) as error:
            if not self._called_from_command_line:
                raise CommandError(str(error)) from error
            sys.exit(f"Error: {_format_error(error)}")
        except KeyboardInterrupt:
            sys.exit(130)
        except Exception as error:
            if message := describe_outage(error):
                sys.exit(f"Error: {message}")
            raise

    def report(self, value: Any, text: str) -> None:
        self.stdout.write(json.dumps(_encode_non_finite(value), cls=DjangoJSONEncoder) if self.json else text)

    @contextmanager
    def show_progress(self) -> Iterator[Progress]:
        """A bar on standard error, if that is a terminal. Call what this gives with (done, total, note)."""
        if not sys.stderr.isatty():
            yield lambda done, total, note: None
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress as Bar

        with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, total, note: bar.update(
                task, completed=done, total=total or None, description=escape(note)
            )


class LazyParser(CommandParser):
    """A subcommand's parser that calls `configure` only if it is chosen, so that the others import no schema."""

    def __init__(self, *, configure: Callable[[CommandParser], None] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._configure = configure

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if configure := self._configure:
            self._configure = None
            configure(self)
        return super().parse_known_args(args, namespace)


def format_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [["" if cell is None else str(cell) for cell in row] for row in [headings, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _add_shared_behaviour(parser: ArgumentParser) -> None:
    """--json may stand before or after a subcommand, and a wrong argument gets one line."""
    parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print one JSON value")
    if getattr(parser, "called_from_command_line", False):

        def exit_with_error(message: str) -> NoReturn:
            parser.exit(2, f"Error: {message} (see {parser.prog} --help)\n")

        parser.error = exit_with_error  # type: ignore[method-assign]
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                if isinstance(child, ArgumentParser):
                    _add_shared_behaviour(child)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    prefix = "The database failed: " if isinstance(error, OperationalError) else ""
    return prefix + " ".join(str(error).split())


def _encode_non_finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become the strings "Infinity" and "NaN", which `float` reads."""
    if isinstance(value, dict):
        return {key: _encode_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_non_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and value - value != 0 else value
