"""An empty, migrated SQLite database for sites to copy, since migrating one takes longer than most tests."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
DATABASE_NAME = "whetstone.sqlite3"


@cache
def get_migrated_database():
    """Return its path. Test processes share it for as long as the code that builds the schema is unchanged."""
    patterns = "annotate/migrations/*.py", "webapp/*/migrations/*.py", "webapp/storage/*.py", "webapp/*/search_index.py"
    sources = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    database = Path(tempfile.gettempdir(), f"whetstone-tests-{os.getuid()}-{digest}.sqlite3")
    with FileLock(database.with_suffix(".lock")):
        if not database.exists():
            with tempfile.TemporaryDirectory() as home:
                environment = {"WHETSTONE_HOME": home, "DJANGO_SETTINGS_MODULE": "webapp.settings", "DATABASE_URL": ""}
                command = [sys.executable, "-m", "webapp", "job", "list"]
                subprocess.run(command, env=os.environ | environment, cwd=ROOT, check=True, capture_output=True)
                shutil.move(Path(home, DATABASE_NAME), database)
    return database
