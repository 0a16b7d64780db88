"""Text to sentences of numbered tokens, and back.

A text is first cut at white space into chunks, which are numbered. Python then looks only at each distinct chunk, and
numpy spreads the outcome over the text.
"""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from inference.ngram.arrays import THREADS, Array, concatenate_ranges, map_parallel

UNKNOWN, START, END = range(3)
SPECIAL = ["<unk>", "<s>", "</s>"]
MIN_ARROW_BYTES = 1_500_000  # below this, importing Arrow costs more than it saves

_LINE_BREAK = "\0"
# Text that spells a boundary token stays text, and ARPA files cannot hold white space in a token. No escape can be
# another token: `normalize` unescapes the first two, and a character is never that long.
ESCAPES = {
    "<s>": "<\xa0s>",
    "</s>": "<\xa0/s>",
    " ": "<space>",
    "\t": "<tab>",
    "\v": "<vt>",
    "\f": "<ff>",
    "\r": "<cr>",
}
ASCII_SPACES = " \t\n\v\f\r"  # The `whitespace` tokenizer splits at these alone, as KenLM does.
_UNESCAPES = {escaped: text for text, escaped in ESCAPES.items()}
_RESERVED = {*ESCAPES, _LINE_BREAK, SPECIAL[UNKNOWN]}


@dataclass
class Tokens:
    words: list[str]  # the distinct tokens, SPECIAL first
    ids: Array  # int32 indices into `words`; each sentence is START ... END
    size: int = 0  # of the text, in bytes

    def to_sentences(self) -> list[list[str]]:
        edges = [*np.flatnonzero(self.ids == START), len(self.ids)]
        return [[self.words[i] for i in self.ids[start + 1 : end - 1]] for start, end in pairwise(edges)]


def normalize(text: str, tokenizer: str) -> str:
    text = text.replace("\0", " ")
    if tokenizer == "whitespace":
        for boundary in SPECIAL[START:]:
            text = text.replace(ESCAPES[boundary], boundary)
    return unicodedata.normalize("NFC", text) if tokenizer == "words" else text


def tokenize(text: str, tokenizer: str) -> Tokens:
    data = text.encode(errors="replace")
    size, normal = len(data), normalize(text, tokenizer)
    if tokenizer == "characters":
        return Tokens(*_tokenize_characters(normal), size)
    chunks, ids = _index_chunks(data if normal == text else normal.encode(errors="replace"), tokenizer == "whitespace")
    ids, breaks = _drop_breaks(ids, chunks.index(_LINE_BREAK))
    if tokenizer == "words":
        return Tokens(*_tokenize_prose(chunks, ids, breaks), size)
    return Tokens(*_add_special_tokens(chunks, ids, np.flatnonzero(breaks)), size)


def _index_chunks(data: bytes, ascii_spaces_only: bool) -> tuple[list[str], Array]:
    """The distinct runs between white space, and the text as indices into them. A line break is a run too."""
    if len(data) < MIN_ARROW_BYTES:
        marked = _mark_breaks(data)
        return _assign_ids(map(bytes.decode, marked.split()) if ascii_spaces_only else marked.decode().split())

    import pyarrow as pa
    import pyarrow.compute as pc

    from inference.ngram import arrow

    split_words = pc.ascii_split_whitespace if ascii_spaces_only else pc.utf8_split_whitespace

    def split(span: tuple[int, int]) -> pa.Array:
        block = _mark_breaks(data[span[0] + 1 : span[1]])
        # A mark at each end keeps empty strings out, and the first is not a break in the text.
        return split_words(arrow.from_slices(block, [0, len(block)])).values[1:].dictionary_encode()

    step = min(max(len(data) // THREADS, 1), 1 << 25)
    cuts = sorted({-1, *(data.find(b"\n", offset) for offset in range(step, len(data) - step // 2, step)), len(data)})
    blocks = pa.chunked_array(map_parallel(split, list(pairwise(cuts)))).unify_dictionaries().chunks
    numbered = blocks[0].dictionary.to_pylist(), np.concatenate([arrow.to_numpy(block.indices) for block in blocks])
    del blocks
    pa.default_memory_pool().release_unused()
    return numbered


def _assign_ids(items: Iterable[str]) -> tuple[list[str], Array]:
    numbers: dict[str, int] = {}
    ids = np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int32)
    return list(numbers), ids


def _mark_breaks(lines: bytes) -> bytes:
    mark = _LINE_BREAK.encode()
    return b"%b %b %b" % (mark, lines.replace(b"\n", b" %b " % mark), mark)


def _drop_breaks(ids: Array, line_break: int) -> tuple[Array, Array]:
    """The other chunks, and how many line breaks came before each: at most two, and two before the first."""
    is_break = np.concatenate([[True, True], ids == line_break])
    is_token, after_one = ~is_break[2:], is_break[1:-1]
    return ids[is_token], (after_one.view(np.int8) + (after_one & is_break[:-2]))[is_token]


def _tokenize_characters(text: str) -> tuple[list[str], Array]:
    lines = "".join(line + _LINE_BREAK for line in text.split("\n") if line.strip()) + _LINE_BREAK
    points = np.frombuffer(lines.encode("utf-32-le", errors="replace"), np.int32)
    present = np.bincount(points) > 0
    ids, breaks = _drop_breaks((np.cumsum(present, dtype=np.int32) - 1).take(points), line_break=0)
    return _add_special_tokens(list(map(chr, np.flatnonzero(present).tolist())), ids, np.flatnonzero(breaks))


def _tokenize_prose(chunks: list[str], ids: Array, breaks: Array) -> tuple[list[str], Array]:
    """Replace each chunk by its words and marks. A sentence ends at a blank line or a closing mark."""
    from inference.ngram import prose

    tokens: list[str] = []
    features: list[int] = []
    for chunk in chunks:
        chunk_tokens = [chunk] if chunk.isalpha() else prose.split_tokens(chunk)
        features += len(tokens), len(chunk_tokens), prose.classify_ending(chunk_tokens), chunk[0].islower()
        tokens += chunk_tokens
    offsets, sizes, endings, lower_case = np.array(features, np.int32).reshape(-1, 4).T.copy()
    starts = breaks > 1
    starts[1:] |= endings.take(ids[:-1]) > lower_case.take(ids[1:])
    words, numbers = _assign_ids(tokens)
    lengths = sizes.take(ids)
    return _add_special_tokens(
        words, numbers.take(concatenate_ranges(offsets.take(ids), lengths)), (np.cumsum(lengths) - lengths)[starts]
    )


def _add_special_tokens(distinct_tokens: list[str], body: Array, openings: Array) -> tuple[list[str], Array]:
    """Put the special tokens first among the distinct ones, and round the sentences that begin at `openings`."""
    is_word = np.ones(len(distinct_tokens), bool)
    reserved = {distinct_tokens.index(text): text for text in _RESERVED.intersection(distinct_tokens)}
    words = SPECIAL + distinct_tokens
    for index, text in sorted(reserved.items(), reverse=True):
        if text in ESCAPES:
            words[len(SPECIAL) + index] = ESCAPES[text]
        else:
            del words[len(SPECIAL) + index]
            is_word[index] = False
    numbers = np.where(is_word, np.cumsum(is_word, dtype=np.int32) + END, UNKNOWN)
    return words, insert_boundaries(numbers.take(body), openings)


def insert_boundaries(body: Array, openings: Array) -> Array:
    """Word ids with START and END round each of the sentences, which begin at `openings`."""
    openings = openings + 2 * np.arange(len(openings))
    ids = np.zeros(len(body) + 2 * len(openings), np.int32)
    ids[openings] = START
    ids[openings - 1] = END  # the first wraps round to close the last sentence
    ids[ids == 0] = body
    return ids


def get_open_sentence(text: str, tokenizer: str) -> list[str]:
    """The tokens of the sentence that `text` leaves unfinished: none if the next token begins a new one."""
    tokens = tokenize(text[-4000:] + ("X" if tokenizer == "characters" else " X"), tokenizer)
    start = np.flatnonzero(tokens.ids == START)[-1]
    return [tokens.words[i] for i in tokens.ids[start + 1 : -2].tolist()]


def unescape_token(word: str) -> str:
    return _UNESCAPES.get(word, word)


def get_separator(before: str, after: str, tokenizer: str) -> str:
    """What stands between two tokens of a sentence in written text."""
    if tokenizer == "words":
        from inference.ngram import prose

        return " " * prose.is_spaced(before, after)
    return " " * (tokenizer == "whitespace")


def locate_tokens(text: str, words: list[str], tokenizer: str) -> list[tuple[int, int]]:
    """Where each of `words`, the tokens of the normalized `text`, stands in it."""
    spans, offset = [], 0
    for word in words:
        if tokenizer == "characters":
            offset = text.find(unescape_token(word), offset)
        else:
            while text[offset] in ASCII_SPACES or (tokenizer == "words" and text[offset].isspace()):
                offset += 1
        length = len(word if text.startswith(word, offset) and tokenizer != "characters" else unescape_token(word))
        spans.append((offset, offset + length))
        offset += length
    return spans
