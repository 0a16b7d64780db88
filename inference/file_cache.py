"""This machine's copies of files in remote storage: bounded in size and age, and removable by storage key."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from inference.home import get_cache_directory, get_home

DEFAULT_MAX_GB = 200
MAX_IDLE_SECONDS = 30 * 24 * 3600
MIN_IDLE_SECONDS = 3600  # A more recently used entry may still be being read, so the size limit spares it.


def get_or_download(identity: str, key: str, download: Callable[[Path], None]) -> Path:
    """Return the cached directory for `identity`, which `download` fills if it is missing. `key` is its storage key."""
    directory = get_cache_directory("files", identity)
    with FileLock(directory.with_suffix(".lock")):
        directory.with_suffix(".key").write_text(key)  # Its modification time records the last use.
        if directory.exists():
            return directory
        partial = directory.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            download(partial)
            partial.rename(directory)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    enforce_limits()
    return directory


def remove_entries(should_remove: Callable[[str], bool]) -> None:
    """Remove the entries whose storage key `should_remove` accepts, and those whose key is unknown."""
    for directory, key, _ in _list_entries():
        if not key or should_remove(key):
            _remove_entry(directory)


def enforce_limits() -> None:
    """Remove idle entries, then the least recently used ones until the cache fits in FILE_CACHE_GB."""
    entries = sorted(_list_entries(), key=lambda entry: entry[2], reverse=True)
    sizes = {directory: sum(_iter_file_sizes(directory)) for directory, _, _ in entries}
    excess_bytes = sum(sizes.values()) - float(os.environ.get("FILE_CACHE_GB") or DEFAULT_MAX_GB) * 2**30
    for directory, _, idle_seconds in entries:
        if idle_seconds > MAX_IDLE_SECONDS or (excess_bytes > 0 and idle_seconds > MIN_IDLE_SECONDS):
            _remove_entry(directory)
            excess_bytes -= sizes[directory]


def _list_entries() -> list[tuple[Path, str, float]]:
    """Return each entry's directory, storage key and seconds since its last use. Version 0.2.0 recorded no key."""
    entries = []
    for directory in (get_home() / "cache" / "files").glob("*"):
        if directory.suffix:
            continue
        key_file = directory.with_suffix(".key")
        with suppress(FileNotFoundError), FileLock(directory.with_suffix(".lock")):
            key = key_file.read_text() if key_file.exists() else ""
            last_used = (key_file if key else directory).stat().st_mtime
            entries.append((directory, key, time.time() - last_used))
    return entries


def _iter_file_sizes(directory: Path) -> Iterator[int]:
    with suppress(FileNotFoundError):  # Another process may remove the entry meanwhile.
        yield from (path.stat().st_size for path in directory.rglob("*"))


def _remove_entry(directory: Path) -> None:
    with FileLock(directory.with_suffix(".lock")):
        shutil.rmtree(directory, ignore_errors=True)
        directory.with_suffix(".key").unlink(missing_ok=True)
