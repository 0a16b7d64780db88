"""A model as a directory of memory-mapped arrays."""

import json
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import TypeVar

import numpy as np

from inference.errors import Refused
from inference.ngram.model import Model
from inference.ngram.options import Options
from inference.ngram.table import NgramTable
from inference.ngram.vocabulary import StoredVocabulary, Vocabulary, WordIndex

FORMAT = 2  # 1 has no index of the words, so loading it reads them all
MANIFEST, WORDS = "ngram.json", "words.txt"
Part = TypeVar("Part", NgramTable, WordIndex)


def save(model: Model, directory: str | PathLike[str]) -> None:
    """The manifest is written last, so a directory that has one is whole."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MANIFEST).unlink(missing_ok=True)

    def prepare_path(name: str) -> Path:
        """Writing over a file would pull the pages from under whoever has it mapped."""
        (directory / name).unlink(missing_ok=True)
        return directory / name

    prepare_path(WORDS).write_bytes(model.vocabulary.text)
    for prefix, part in [("words", model.vocabulary.index), *enumerate(model.tables, 1)]:
        for name, array in vars(part).items():
            np.save(prepare_path(f"{prefix}.{name}.npy"), array, allow_pickle=False)
    manifest = {"format": FORMAT, "options": asdict(model.options), "ngrams": model.ngrams}
    (directory / MANIFEST).write_text(json.dumps(manifest, indent=2))


def load(path: str | PathLike[str]) -> Model:
    """The model that `save` wrote to a directory, or the one in an ARPA file."""
    path = Path(path)
    if not path.is_dir():
        from inference.ngram.arpa import read_arpa

        return read_arpa(path)
    if not (path / MANIFEST).exists():
        raise Refused(f"{path} is not an n-gram model: it has no {MANIFEST}.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] not in (1, FORMAT):
            raise Refused(f"{path} is in format {manifest['format']}, and this release reads {FORMAT}. Upgrade it.")
        options = Options(**manifest["options"])
        tables = [_map_arrays(NgramTable, path, n) for n in range(1, options.order + 1)]
        if manifest["format"] == 1:
            vocabulary = Vocabulary((path / WORDS).read_bytes().decode().split("\n"))
        else:
            vocabulary = StoredVocabulary(np.memmap(path / WORDS, np.uint8, "r"), _map_arrays(WordIndex, path, "words"))
        model = Model(vocabulary, tables, options)
        if model.ngrams != manifest["ngrams"] or len(vocabulary) != model.ngrams[0]:
            raise ValueError("its files disagree on how many n-grams there are")
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise Refused(f"The n-gram model in {path} is damaged: {error}.") from None
    return model


def _map_arrays(kind: type[Part], directory: Path, prefix: object) -> Part:
    # A plain view of the mapping is several times quicker to slice than numpy's memmap class.
    return kind(
        *(np.asarray(np.load(directory / f"{prefix}.{field.name}.npy", mmap_mode="r")) for field in fields(kind))
    )
