"""The `whetstone` command."""

import ast
import gc
import os
import sys
from pathlib import Path

from inference.garbage_collection import reduce_collection_frequency


def main() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
    gc.disable()  # Importing Django makes no garbage, and looking for some takes a tenth of its time.
    import django
    from django.core.exceptions import ImproperlyConfigured
    from django.core.management import execute_from_command_line

    try:
        if sys.argv[1:] in ([], ["help"], ["--help"], ["-h"]):
            return _print_help()
        django.setup()
    except (ImproperlyConfigured, OSError) as error:
        sys.exit(f"Error: {error}")
    gc.freeze()
    gc.enable()
    if sys.argv[1:2] != ["web"]:  # It would keep the garbage of large requests for longer.
        reduce_collection_frequency()
    execute_from_command_line(["whetstone", *sys.argv[1:]])


def _print_help() -> None:
    """List the project's commands, without loading any model. As in Django, an earlier app's command wins."""
    from django.apps import AppConfig
    from django.conf import settings

    apps = [AppConfig.create(entry) for entry in settings.INSTALLED_APPS if not entry.startswith("django")]
    paths = {path.stem: path for app in reversed(apps) for path in Path(app.path).glob("management/commands/[!_]*.py")}
    print("usage: whetstone COMMAND [--help]\n")
    print("\n".join(f"  {name:<13}{_read_command_help(path)}" for name, path in sorted(paths.items())))


def _read_command_help(path: Path) -> str:
    """Read from the command's source, since importing every command would load all that any of them needs."""
    classes = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]
    assignments = [node for class_node in classes for node in class_node.body if isinstance(node, ast.Assign)]
    return next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "help")
