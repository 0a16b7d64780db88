from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from webapp.runtime import commands
from webapp.site.backup.writing import create_backup


class Command(commands.Command):
    help = "Copy the database and files into one file, while the server runs or not."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path)

    def handle(self, *args: Any, file: Path, **options: Any) -> None:
        with self.show_progress() as progress:
            manifest = create_backup(file, progress)
        self.report(manifest, f"Wrote {sum(manifest['rows'].values()):,} rows and {manifest['files']} files to {file}.")
