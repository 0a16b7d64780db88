from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from webapp.runtime import commands
from webapp.site.backup.restoring import restore


class Command(commands.Command):
    help = "Bring a backup back, into SQLite or PostgreSQL."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path)
        parser.add_argument("--replace", action="store_true", help="discard the data that this installation holds")

    def handle(self, *args: Any, file: Path, replace: bool, **options: Any) -> None:
        with self.show_progress() as progress:
            manifest = restore(file, progress, replace=replace)
        self.report(manifest, f"Restored {sum(manifest['rows'].values()):,} rows and {manifest['files']} files.")
