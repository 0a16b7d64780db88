"""Start-up steps that the settings need: the generated secret, and checks with hints."""

import importlib.util
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured


def load_or_generate_secret(path: Path) -> str:
    if not path.exists():
        # A link appears whole or not at all, so processes that start together agree on the secret.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            temporary_file.write(secrets.token_urlsafe(50))
            temporary_file.flush()
            path.hardlink_to(temporary_file.name)
    return path.read_text().strip()


def require_team_extra(module: str, setting: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImproperlyConfigured(f'{setting} needs {module}. In the checkout, run: pip install ".[team]"')
