"""Whether a reply plainly states an answer, as opposed to denying it or listing it among candidates.

The rules read English, and know only the commonest words for "not" and "or" in a few other languages.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

ALTERNATIVES = ("or", "nor", "vs", "versus", "maybe", "perhaps", "possibly", "oder", "ou", "或")
MAX_REPLY_LENGTH = 20_000  # A longer reply states nothing plainly.
MAX_LEADING_CLAUSES = 3  # The answer is stated in one of these, or in the last clause.
MAX_NEW_WORDS = 2  # beside an answer that the question itself contains
_NEGATIONS = {"not", "no", "never", "neither", "nor", "none", "nothing", "except", "unlike", "without", "instead"}
_NEGATIONS |= {"nicht", "kein", "keine", "pas", "ni", "não", "不", "没", "非"}
_HEARSAY = re.compile(r"\b(?:many|some|most|people)\b.{0,20}\b(?:think|believe|say|assume)\b", re.IGNORECASE)
_HEDGES = {"if", "whether", "either", "unsure", "might", "could"}
_ARTICLES = {"a", "an", "the"}
_FUNCTION_WORD_LIST = (
    "a an the is are was were be it its that this they he she i you of in on at by to for with what which who whom "
    "where when how why do does did has have yes sure well so ok okay course certainly indeed think believe answer"
)
_FUNCTION_WORDS = set(_FUNCTION_WORD_LIST.split())
_TITLES = {"mr", "mrs", "ms", "dr", "sir", "mount", "mt", "river", "lake", "president", "king", "queen", "option"}
_POLARITIES = {"yes": True, "true": True, "no": False, "false": False}
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # Each Chinese or Japanese character is a token.
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[-.'/]\w+)*[+#]*|[,/]")
_CLAUSE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[MD]r\.)(?<!\b[MS]t\.)\s+|\n+|;\s|\b(?:but|although|though|whereas|while|because)\b"
)
_LIST_ITEM = re.compile(r"^ *(?:[-*•]|\d+[.)]) +(.*)", re.MULTILINE)
_DENIAL_AFTER = re.compile(
    r"\W*(?:\w+ )?(?:is|was|are|were|would be|does|did|can) (?:not|never|wrong|incorrect|false)\b"
)


@lru_cache(maxsize=64)
def split_clauses(text: str) -> list[str]:
    """Split `text` at sentence ends, line ends and contrasting conjunctions. The result must not be changed."""
    return [clause for clause in _CLAUSE_END.split(text) if clause.strip()]


def is_denied(clause: str, start: int, end: int) -> bool:
    """Return whether `clause` negates or doubts its span from `start` to `end`."""
    before = re.split(r"[,:(] ?", _expand_contractions(clause[max(start - 200, 0) : start]))[-1]
    words = _TOKEN.findall(re.sub(r"no doubt|not only|none other than", "", before.casefold()))
    if not _NEGATIONS.isdisjoint(words) or "than" in words[-2:]:
        return True
    return bool(_DENIAL_AFTER.match(_expand_contractions(clause[end : end + 60]).casefold()))


def has_negation(text: str) -> bool:
    return not _NEGATIONS.isdisjoint(_fold(_tokenize(text)))


def is_same_text(reply: str, expected: str) -> bool:
    """Compare ignoring case, articles, surrounding punctuation, and underscores in place of spaces."""
    return _get_key_words(reply.replace("_", " ")) == _get_key_words(expected.replace("_", " "))


def states_answer(reply: str, expected: str, question: str) -> bool:
    """Return whether `reply` asserts `expected` as its one answer to `question`."""
    expected_words = _get_key_words(expected)
    reply = _expand_contractions(unicodedata.normalize("NFKC", reply))
    if len(expected_words) == 1 and expected_words[0] in _POLARITIES:
        return _read_polarity(reply) is _POLARITIES[expected_words[0]]
    if len(reply) > MAX_REPLY_LENGTH or expected_words[0] not in reply.casefold():
        return False
    if _is_list_item(reply, expected_words):
        return False
    question_words = _get_key_words(question)
    clauses = [reply] if len(split_clauses(expected)) > 1 else split_clauses(reply)
    mentions = {index: spans for index, clause in enumerate(clauses) if (spans := _find_spans(clause, expected_words))}
    if not mentions or MAX_LEADING_CLAUSES <= min(mentions) < len(clauses) - 1:
        return False
    first, last = min(mentions), max(mentions)
    if _has_rival_answer(clauses[:first], clauses[first], question_words):
        return False
    if _contains_sequence(question_words, expected_words) and not _selects_from(clauses[first], question_words):
        return False
    if last > first and is_denied(clauses[last], *mentions[last][-1]):
        return False
    return _is_asserted(clauses[first], *mentions[first][0], set(question_words))


def _expand_contractions(text: str) -> str:
    text = text.replace("’", "'").replace("can't", "can not").replace("cannot", "can not")
    return text.replace("won't", "will not").replace("n't", " not").replace("'s", " is")


def _tokenize(text: str) -> list[str]:
    return _TOKEN.findall(_expand_contractions(unicodedata.normalize("NFKC", text)))


def _fold(tokens: list[str]) -> list[str]:
    return [token.casefold() for token in tokens if token not in ",/"]


@lru_cache(maxsize=64)
def _get_key_words(text: str) -> list[str]:
    """The result is shared between callers, and must not be changed."""
    words = _fold(_tokenize(text))
    return [word for word in words if word not in _ARTICLES] or words or [text.strip()]


def _read_polarity(reply: str) -> bool | None:
    """Return the yes or no that opens or ends `reply`, unless it has both."""
    pattern = r"(?:^\W*|[.!?]\s+|\b(?:is|or|and)\W+)(yes|true|false|no(?! +(?!it|the|i\b|or\b|and\b)\w))\b"
    polarities = {_POLARITIES[word] for word in re.findall(pattern, reply.casefold())}
    return polarities.pop() if len(polarities) == 1 else None


def _find_spans(clause: str, words: list[str]) -> list[tuple[int, int]]:
    """Return the character spans of `clause` that spell `words`."""
    tokens = [match for match in _TOKEN.finditer(clause) if match[0] not in ",/"]
    if words[0] not in _ARTICLES:
        tokens = [match for match in tokens if match[0].casefold() not in _ARTICLES]
    else:  # The choice "A" is a capital that no word follows.
        tokens = [
            match for match in tokens if match[0].isupper() and not re.match(r" (?!is\b)\w", clause[match.end() :])
        ]
    starts = _iter_starts([match[0].casefold() for match in tokens], words)
    return [(tokens[start].start(), tokens[start + len(words) - 1].end()) for start in starts]


def _iter_starts(words: list[str], sequence: list[str]) -> Iterator[int]:
    candidates = (index for index, word in enumerate(words) if word == sequence[0])
    return (index for index in candidates if words[index : index + len(sequence)] == sequence)


def _contains_sequence(words: list[str], sequence: list[str]) -> bool:
    return next(_iter_starts(words, sequence), None) is not None


def _is_list_item(reply: str, expected_words: list[str]) -> bool:
    """Return whether the answer is one of several list items, or of lines or clauses that hold little else."""
    clauses = [words for text in split_clauses(reply) if not _FUNCTION_WORDS.issuperset(words := _get_key_words(text))]
    if len(set(map(tuple, clauses))) > 1 and all(len(words) <= len(expected_words) for words in clauses):
        return True
    lines = [line for line in reply.splitlines() if line.strip()]
    items = _LIST_ITEM.findall(reply) or [line for line in lines if len(line.split()) <= len(expected_words) + 1]
    first_mention = next((line for line in lines if _contains_sequence(_get_key_words(line), expected_words)), "")
    return len(items) > 1 and any(item and first_mention.endswith(item) for item in items)


def _has_rival_answer(earlier_clauses: list[str], clause: str, question_words: list[str]) -> bool:
    """Return whether an earlier clause restates the question, so answering it, and `clause` only adds a remark."""
    topic = set(question_words) - _FUNCTION_WORDS
    if len(topic) < 2 or topic <= set(_get_key_words(clause)):
        return False
    statements = (text for text in earlier_clauses if not has_negation(text) and not text.rstrip().endswith(("?", ":")))
    return any(topic <= set(_get_key_words(text)) for text in statements)


def _selects_from(clause: str, question_words: list[str]) -> bool:
    """Return whether `clause` picks words out of the question, and neither echoes it nor discusses them."""
    words = _get_key_words(clause)
    is_echo = len(words) > 3 and _contains_sequence(question_words, words)
    return not is_echo and len(set(words) - set(question_words) - _FUNCTION_WORDS) <= MAX_NEW_WORDS


def _is_asserted(clause: str, start: int, end: int, question_words: set[str]) -> bool:
    before, after = _TOKEN.findall(clause[:start]), _TOKEN.findall(clause[end:])
    if clause.rstrip().endswith("?") or is_denied(clause, start, end) or not _HEDGES.isdisjoint(_fold(before)):
        return False
    if _HEARSAY.search(clause[:start]) or any(word in ALTERNATIVES for word in _fold(before)[-2:] + _fold(after)[:4]):
        return False
    familiar_words = question_words | _FUNCTION_WORDS | _TITLES | _NEGATIONS
    is_capitalized = clause[start].isupper()
    adjacent = after[:1] if clause[end : end + 1] == " " else []
    if "who" not in question_words and clause[start - 1 : start] == " ":  # A first name may stand before a surname.
        adjacent += before[-1:]
    if is_capitalized and any(token[0].isupper() and token.casefold() not in familiar_words for token in adjacent):
        return False  # "York" is not "New York".
    peers = _list_peers(after, familiar_words, is_capitalized, 1) + _list_peers(
        before, familiar_words, is_capitalized, -1
    )
    is_qualified_location = (
        is_capitalized and peers == [","] and after[:1] == [","] and bool(before)
    )  # "in Paris, France"
    return not peers or is_qualified_location


def _list_peers(tokens: list[str], familiar_words: set[str], is_capitalized: bool, direction: int) -> list[str]:
    """Return the separator of each short item that is listed next to the answer, reading `tokens` in `direction`."""
    items: list[list[str]] = []
    for token in tokens[::direction]:
        if token in (",", "/", "and"):
            items.append([token])
        elif not items:
            break
        else:
            items[-1].append(token)
    separators = []
    for separator, *words in filter(lambda item: len(item) > 1, items):
        new_words = [word for word in words if word.casefold() not in familiar_words]
        if len(words) > 2 or not new_words or new_words[0][0].isupper() != is_capitalized:
            break
        if not _NEGATIONS.isdisjoint(_fold(words)):
            break
        separators.append(separator)
    return separators
