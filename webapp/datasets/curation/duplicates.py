"""Exact and near duplicates among records. Case, spacing, sentence punctuation and reasoning are not compared.

Two records can be near duplicates only if they have the same key: their system prompts, tools, labels, loss masks,
numbers, operators and negations. `similarity` then decides from their tokens.
"""

import hashlib
import re
import tempfile
import unicodedata
import zlib
from array import array
from collections.abc import Iterable

import numpy as np
import orjson

from inference.messages import format_answer
from training.records import Record
from webapp.datasets import texts
from webapp.datasets.curation.similarity import ANSWER, END, OTHER_ANSWERS, START, TokenizedCorpus

_TOKEN = re.compile(
    r"""
      \.?\d+(?:[.,:]\d+)*!?                 # a number with its separators, or a factorial
    | [^\W\u3040-\u30ff\u4e00-\u9fff]+      # a word
    | !==?                                  # an operator that begins with sentence punctuation
    | [^\s.,;:!?'"‘’“”…。，！？]              # a symbol, or a character of a script without spaces
    """,
    re.VERBOSE,
)
# In space-separated tokens, those that change what a text states however long it is. `t` is the end of "isn't".
_FACT = re.compile(
    r" ((?:- )?\.?\d\S*|!==?|[=<>+*/%^&|×÷≠≤≥−]|not|never|cannot|t|true|false"
    r"|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|hundred|thousand|half|twice)(?= )"
)
NO_ORIGINAL = -1


class DuplicateFinder:
    """Holds about 150 bytes a record and 2 to 4 a token in memory. The tokens themselves go to a temporary file."""

    def __init__(self) -> None:
        self._digests, self._keys, self._offsets = array("q"), array("I"), array("q", [0])
        self._token_file = tempfile.TemporaryFile()  # noqa: SIM115 (`find_originals` closes it)

    def add(self, record: Record) -> None:
        ranked = sorted(
            (response.rank, response.bad, _normalize(texts.get_answer_text(response))) for response in record.responses
        )
        answers = [answer for _, _, answer in ranked]
        prompt = " <turn> ".join(_normalize(format_answer(turn)) for turn in record.context if turn["role"] != "system")
        other_answers = " <answer> ".join(answers[1:])
        text = f"{START} {prompt} {ANSWER} {''.join(answers[:1])} {OTHER_ANSWERS} {other_answers} {END}"
        system = [turn["content"] for turn in record.context if turn["role"] == "system"]
        labels = [[(rank, bad) for rank, bad, _ in ranked], len(list(record.pairs())), record.trained_turns]
        key = orjson.dumps([system, record.tools, labels, _FACT.findall(text)])
        encoded = text.encode()
        self._keys.append(zlib.crc32(key))
        self._digests.append(int.from_bytes(hashlib.blake2b(key + encoded, digest_size=8).digest(), signed=True))
        tokens = array("I", map(zlib.crc32, encoded.split()))
        self._token_file.write(tokens)
        self._offsets.append(self._offsets[-1] + len(tokens))

    def find(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each record whether it repeats an earlier one exactly, and whether it does so only nearly."""
        originals, is_exact = self.find_originals()
        return is_exact, (originals != NO_ORIGINAL) & ~is_exact

    def find_originals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each record the index of an earlier duplicate or NO_ORIGINAL, and whether that one is exact.

        Call it once, after the last `add`.
        """
        with self._token_file as token_file:
            _, first_indices, inverse = np.unique(np.asarray(self._digests), return_index=True, return_inverse=True)
            originals = first_indices[inverse]
            is_exact = originals != np.arange(len(originals))
            originals[~is_exact] = NO_ORIGINAL
            corpus = TokenizedCorpus(token_file, np.asarray(self._offsets), np.flatnonzero(~is_exact))
            for earlier, later in corpus.iter_candidates(np.asarray(self._keys)):
                if originals[later] == NO_ORIGINAL and corpus.is_similar(earlier, later):
                    originals[later] = earlier
        return originals, is_exact


def find_duplicates(records: Iterable[Record]) -> list[int | None]:
    """Return for each record the index of an earlier exact or near duplicate, or None."""
    finder = DuplicateFinder()
    for record in records:
        finder.add(record)
    originals, _ = finder.find_originals()
    return [None if index == NO_ORIGINAL else index for index in originals.tolist()]


def _normalize(text: str) -> str:
    """Return the tokens of `text` with one space between them."""
    return " ".join(_TOKEN.findall(unicodedata.normalize("NFC", text).casefold()))
