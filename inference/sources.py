"""Getting a model's files onto this machine, and checking that they are the expected ones."""

import hashlib
import json
import logging
import shutil
from functools import lru_cache, partial
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from inference import file_cache
from inference.errors import NotFound, Refused, Unavailable
from inference.protocol import ModelSource

log = logging.getLogger(__name__)
SAMPLE_BYTES = 1024
MAX_HEADER_BYTES = 100 * 2**20  # safetensors' own limit


def fetch(source: ModelSource) -> Path:
    """The local directory (or single file) of `source`, downloaded first if need be."""
    if source.files:
        directory = file_cache.get_or_download(source.identity, source.location, partial(_download_files, source.files))
        name = source.location.rpartition("/")[2]
        return directory / name if name in source.files else directory
    path = Path(source.location)
    if not path.is_absolute():
        from inference import hub  # The Hub's client takes a third of a second to import.

        return hub.download(source)
    if not path.exists():
        log.warning("A model's files are missing: there is nothing at %s", path)
        raise NotFound("The model's files are missing from the server.")
    check_fingerprint(source)
    return path


def check_fingerprint(source: ModelSource) -> str:
    """The fingerprint of the weights that are there now, which must be those that `source` names, if it does."""
    current = fingerprint(source.location)
    if current and source.fingerprint and current != source.fingerprint:
        raise Refused(
            "The weights of the base model have been replaced since this was made from them. "
            "Put the earlier weights back, or tune again."
        )
    return current


def fingerprint(location: str) -> str:
    """A digest of the weights at a local path. Empty for other sources, whose files never change.

    It covers each tensor's name, shape and a sample of its bytes, so it is quick, and copying leaves it the same.
    """
    if not (path := Path(location)).is_absolute():
        return ""
    try:
        files = [path] if path.is_file() else sorted([*path.glob("*.safetensors"), *path.glob("*.gguf")])
        stamps = tuple((file, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in files)
        return _compute_digest(stamps) if files else ""
    except OSError:  # Whatever reads them next says what is wrong.
        return ""


@lru_cache(maxsize=256)
def _compute_digest(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    samples = []
    for path, size, _ in stamps:
        with path.open("rb", buffering=0) as file:
            for label, start, end in _list_tensor_ranges(path, size):
                file.seek(max(start, (start + end - SAMPLE_BYTES) // 2))
                samples.append(label.encode() + file.read(min(SAMPLE_BYTES, end - start)))
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()


def _list_tensor_ranges(path: Path, size: int) -> list[tuple[str, int, int]]:
    """A label and the byte range of each tensor. A file that is not in safetensors' format is cut into even parts."""
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8 if start < MAX_HEADER_BYTES else 0))
            header.pop("__metadata__", None)
            return [
                (f"{name} {entry['shape']}", start + entry["data_offsets"][0], start + entry["data_offsets"][1])
                for name, entry in header.items()
            ]
        except (ValueError, LookupError, TypeError, AttributeError):
            return [(f"{size} {i}", size * i // 256, size * (i + 1) // 256) for i in range(256)]


def _download_files(urls: dict[str, str], directory: Path) -> None:
    for name, url in urls.items():
        _download_file(url, directory / name)


def _download_file(url: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with urlopen(url, timeout=60) as response, target.open("wb") as file:
            shutil.copyfileobj(response, file, 2**20)
            if response.length:  # the bytes that were announced and did not come
                raise ConnectionError
    except (OSError, HTTPException) as error:
        # The error's own text may hold the signed URL.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise Unavailable(f"Could not download {target.name} from file storage ({reason}).") from None
