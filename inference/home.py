"""The directory that holds an installation's data."""

import hashlib
import os
from pathlib import Path


def get_home() -> Path:
    return Path(os.environ.get("WHETSTONE_HOME") or "~/.whetstone").expanduser().absolute()


def get_cache_directory(purpose: str, identity: str) -> Path:
    """Return a path for files that can be regenerated, unique to `purpose` and `identity`. Its parent exists."""
    parent = get_home() / "cache" / purpose
    parent.mkdir(parents=True, exist_ok=True)
    return parent / hashlib.sha256(identity.encode()).hexdigest()[:24]
