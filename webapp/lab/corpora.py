"""The text that a model is trained or measured on, from files and datasets."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from inference.errors import Refused
from inference.textfiles import decode_text, read_bytes
from training.records import Record
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.storage import files

if TYPE_CHECKING:
    from webapp.lab.options import CorpusJob

MAX_BYTES = 512 * 2**20
DIGEST_BLOCK = 2**16  # characters; encoding a long text whole takes longer than hashing it


@dataclass
class CorpusSource:
    name: str
    text: str
    datasets: Sequence[Version] = ()

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for start in range(0, len(self.text), DIGEST_BLOCK):
            digest.update(self.text[start : start + DIGEST_BLOCK].encode())
        return digest.hexdigest()


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Refused(f"That is {size / 2**20:,.0f} MB of text, and the limit is {MAX_BYTES >> 20:,} MB.")


def gather(paths: Sequence[tuple[str, Path]], datasets: Sequence[Version], split: str) -> CorpusSource:
    """Whole files, each with the name that people know it by, and one split of each dataset."""
    if not paths and not datasets:
        raise Refused("Give a text file or a dataset.")
    check_size(sum(path.stat().st_size for _, path in paths if path.is_file()) + sum(v.size for v in datasets))
    texts = [decode_text(read_bytes(path), name) for name, path in paths]
    texts += [_read_dataset_text(version, split) for version in datasets]
    names = [*(Path(name).name for name, _ in paths), *(f"{version} ({split})" for version in datasets)]
    return CorpusSource(", ".join(names)[:200], "\n\n".join(texts), datasets)


def from_job(options: "CorpusJob", split: str) -> CorpusSource:
    uploads = [(name, files.get_local_path(key)) for name, key in options.files]
    return gather(uploads, [versions.find(reference) for reference in options.datasets], split)


def _read_dataset_text(version: Version, split: str) -> str:
    text = "\n\n".join(passage for record in versions.read(version, split) for passage in _iter_passages(record))
    if not text.strip():
        raise Refused(f"The {split} split of {version} holds no text.")
    return text


def _iter_passages(record: Record) -> Iterator[str]:
    """The conversation and its best responses. A system prompt is left out, as most records repeat the same one."""
    yield from (message["content"] for message in record.context if message["role"] != "system")
    best = min((response.rank for response in record.responses), default=0)
    yield from (response.text for response in record.responses if response.rank == best and not response.bad)
