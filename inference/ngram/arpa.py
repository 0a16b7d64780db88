"""ARPA files, the text format that n-gram toolkits exchange."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inference.errors import Refused
from inference.ngram import arrow
from inference.ngram.arrays import Array, map_parallel
from inference.ngram.importing import DuplicateNgramError, Entries, build_model
from inference.ngram.model import Model
from inference.ngram.options import TOKENIZERS, Options
from inference.ngram.tokenizing import SPECIAL, START, UNKNOWN
from inference.textfiles import decode_text, read_bytes

LOG_ZERO = -99  # how ARPA files write the logarithm of zero
UNLISTED_LOGPROB = -100  # what KenLM gives a special token that the file leaves out
_COMMENT = "# whetstone "
_BATCH = 1 << 18
# Only spaces and tabs separate fields, but Arrow and `bytes.split` also cut at these. No text holds a NUL.
_WHITESPACE_ESCAPES = {"\v": "\0v", "\f": "\0f"}


def iter_arpa_chunks(model: Model) -> Iterator[bytes]:
    """The file, a piece at a time. A comment in its first line records how the model tokenizes."""
    counts = "".join(f"ngram {n}={count}\n" for n, count in enumerate(model.ngrams, 1))
    yield f"{_COMMENT}{json.dumps(asdict(model.options))}\n\n\\data\\\n{counts}".encode()
    words, keys = arrow.from_strings(model.words), [table.get_keys() for table in model.tables]
    space, tab, newline, empty = arrow.from_strings([" ", "\t", "\n", ""])

    def format_logarithms(logarithms: Array) -> pa.Array:
        return arrow.from_numpy(np.nan_to_num(logarithms, neginf=LOG_ZERO)).cast(pa.large_string())

    for n, table in enumerate(model.tables, 1):
        yield f"\n\\{n}-grams:\n".encode()
        for start in range(0, len(table), _BATCH):
            batch = slice(start, start + _BATCH)
            ranks, columns = np.arange(*batch.indices(len(table))), []
            for level in reversed(keys[:n]):
                columns.append(words.take(arrow.from_numpy(level[ranks] & (1 << model.word_bits) - 1)))
                ranks = level[ranks] >> model.word_bits
            fields = [format_logarithms(table.logprobs[batch]), pc.binary_join_element_wise(*reversed(columns), space)]
            if n < model.order:
                fields.append(format_logarithms(table.get_backoffs(batch)))
            lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*fields, tab), empty, newline)
            _, offsets, data = lines.buffers()
            yield data[: int(np.frombuffer(offsets, np.int64)[len(lines)])].to_pybytes()
    yield b"\n\\end\\\n"


def write_arpa(model: Model, path: str | PathLike[str]) -> None:
    """Gzipped if the name ends in .gz."""
    try:
        with gzip.open(path, "wb", compresslevel=1) if Path(path).suffix == ".gz" else open(path, "wb") as file:
            file.writelines(iter_arpa_chunks(model))
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}.") from None


@dataclass
class _File:
    name: str
    data: bytes
    offsets: Array  # where each line starts, and the last one ends

    def get_line(self, index: int) -> str:
        return _unescape_whitespace(self.data[self.offsets[index] : self.offsets[index + 1]].decode()).strip()

    def make_error(self, index: int, reason: str) -> Refused:
        return Refused(f"{self.name}, line {index + 1}: {reason}: “{self.get_line(index)[:80]}”.")


def read_arpa(path: str | PathLike[str], name: str = "") -> Model:
    """Plain or gzipped. Errors call the file `name`, which is its path unless given."""
    file = _open(path, name or str(path))
    first_bytes = np.frombuffer(file.data, np.uint8)[file.offsets[:-1]]
    indented = np.flatnonzero(np.isin(first_bytes, list(b"\\ \t"))).tolist()
    marks = [(i, file.get_line(i)) for i in indented if file.get_line(i).startswith("\\")]
    titles = [title for _, title in marks]
    if "\\data\\" not in titles:
        raise Refused(f"{file.name} is not an ARPA file: it has no \\data\\ line.")
    if "\\end\\" not in titles[titles.index("\\data\\") :]:
        raise Refused(f"{file.name} is cut short: it has no \\end\\ line.")
    marks = marks[titles.index("\\data\\") : titles.index("\\end\\", titles.index("\\data\\")) + 1]
    declared = _parse_declared_counts(file, marks[0][0], marks[1][0])
    expected = [*(f"\\{n}-grams:" for n in range(1, len(declared) + 1)), "\\end\\"]
    for (index, actual_title), expected_title in zip(marks[1:], expected, strict=False):
        if actual_title != expected_title:
            raise file.make_error(index, f"expected {expected_title}")

    words: list[str] = []
    sections = []
    for n, ((title, _), (stop, _)) in enumerate(pairwise(marks[1:]), 1):
        if n == 1:
            words = _parse_vocabulary(file, title + 1, stop)
        batches = [(start, min(start + _BATCH, stop)) for start in range(title + 1, max(stop, title + 2), _BATCH)]
        section = Entries.join(map_parallel(partial(_parse, file, n, arrow.from_strings(words)), batches))
        if len(section.lines) != declared[n - 1]:
            raise file.make_error(title, f"the header declares {declared[n - 1]} but {len(section.lines)} follow")
        sections.append(section)
    return _finish(file, words, sections)


def _open(path: str | PathLike[str], name: str) -> _File:
    data = read_bytes(path)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error):
            raise Refused(f"{name} is a damaged or incomplete gzip file.") from None
    data = (_replace_all(decode_text(data, name), _WHITESPACE_ESCAPES.items()) + "\n").encode()
    return _File(name, data, np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1))


def _replace_all(text: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text


def _unescape_whitespace(text: str) -> str:
    return _replace_all(text, ((new, old) for old, new in _WHITESPACE_ESCAPES.items())) if "\0" in text else text


def _parse_declared_counts(file: _File, title: int, stop: int) -> list[int]:
    counts: list[int] = []
    for index in range(title + 1, stop):
        if line := file.get_line(index):
            match = re.fullmatch(rf"ngram\s+{len(counts) + 1}\s*=\s*(\d{{1,15}})", line)
            if not match:
                raise file.make_error(index, f"expected “ngram {len(counts) + 1}=COUNT”")
            counts.append(int(match[1]))
    if not counts or not counts[0]:
        raise file.make_error(title, "the header declares no words")
    return counts


def _parse_vocabulary(file: _File, start: int, stop: int) -> list[str]:
    rows = [line.split() for line in file.data[file.offsets[start] : file.offsets[stop]].split(b"\n")]
    words = [row[1].decode() for row in rows if len(row) > 1]
    special = ["<UNK>" if "<UNK>" in words and SPECIAL[UNKNOWN] not in words else SPECIAL[UNKNOWN], *SPECIAL[START:]]
    return list(dict.fromkeys([*special, *words]))


def _parse(file: _File, n: int, words: pa.Array, span: tuple[int, int]) -> Entries:
    trimmed = pc.ascii_trim_whitespace(arrow.from_slices(file.data, file.offsets[span[0] : span[1] + 1]))
    rows = pc.ascii_split_whitespace(trimmed)
    filled = np.flatnonzero(arrow.to_numpy(pc.binary_length(trimmed)))
    edges = arrow.to_numpy(rows.offsets)
    lines, starts, widths = filled + span[0], edges[filled], np.diff(edges)[filled]

    def require(is_valid: Array, line_indices: Array, reason: str) -> None:
        if not is_valid.all():
            raise file.make_error(int(line_indices[is_valid.argmin()]), reason)

    def parse_numbers(indices: Array, line_indices: Array, label: str) -> Array:
        texts = rows.values.take(arrow.from_numpy(indices))
        try:
            values = arrow.to_numpy(texts.cast(pa.float32()))
        except pa.ArrowInvalid:
            wellformed = pc.match_substring_regex(texts, r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)$")
            values = np.where(wellformed.to_pylist(), 0, np.nan)
        require(values < np.inf, line_indices, f"the {label} is not a number")
        return values

    require((widths == n + 1) | (widths == n + 2), lines, f"expected a log-probability and a {n}-gram")
    logprobs = parse_numbers(starts, lines, "log-probability")
    require(logprobs <= 0, lines, "the log-probability is above 0")
    weighted, backoffs = widths == n + 2, np.zeros(len(lines), np.float32)
    backoffs[weighted] = parse_numbers(starts[weighted] + n + 1, lines[weighted], "back-off weight")
    word_ids = pc.index_in(rows.values.take(arrow.from_numpy((starts[:, None] + np.arange(1, n + 1)).ravel())), words)
    if word_ids.null_count:
        raise file.make_error(int(lines[word_ids.to_pylist().index(None) // n]), "a word is not among the 1-grams")
    return Entries(arrow.to_numpy(word_ids).reshape(-1, n), logprobs, backoffs, lines)


def _finish(file: _File, words: list[str], sections: list[Entries]) -> Model:
    options = replace(_parse_options(file), order=len(sections))
    absent = np.setdiff1d(np.arange(len(SPECIAL), dtype=np.int32), sections[0].ngrams)
    sections[0] = Entries.join([sections[0], Entries.from_unlisted(absent[:, None], UNLISTED_LOGPROB)])
    sections[0].logprobs[sections[0].ngrams[:, 0] == START] = -np.inf
    if options.smoothing != "imported":  # we wrote it, so we know that these stand for zero
        for section in sections:
            section.logprobs[section.logprobs == LOG_ZERO] = -np.inf
            section.backoffs[section.backoffs == LOG_ZERO] = -np.inf
    if not np.isfinite(sections[0].logprobs[sections[0].ngrams[:, 0] >= len(SPECIAL)]).any():
        raise Refused(f"{file.name} gives no word a probability above 0, so it cannot predict or write.")
    try:
        return build_model([*SPECIAL, *map(_unescape_whitespace, words[len(SPECIAL) :])], sections, options)
    except DuplicateNgramError as repeated:
        raise file.make_error(repeated.line, "this n-gram is listed twice") from None


def _parse_options(file: _File) -> Options:
    if not file.get_line(0).startswith(_COMMENT):
        return Options(smoothing="imported", tokenizer="whitespace")
    try:
        options = Options(**json.loads(file.get_line(0).removeprefix(_COMMENT)))
        if options.tokenizer in TOKENIZERS:
            return options
    except (ValueError, TypeError):
        pass
    raise file.make_error(0, "these are not the options of a model")
