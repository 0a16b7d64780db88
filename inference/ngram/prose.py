"""The rules of written prose that the `words` tokenizer follows, for any script that puts spaces between words."""

import regex

NEVER, UNLESS_LOWER_CASE, ALWAYS = range(3)  # whether a sentence ends after a chunk

# Scripts that put no space between words, and the letters of all others. These need the flag (?V1).
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
LETTER = rf"[\w--{UNSPACED}]"

_TITLES = "Mr|Mrs|Ms|Mme|Mlle|Messrs|Dr|Prof|St|Sr|Sra|Jr|Capt|Col|Gen|Lt|Sgt|Rev|Hon|Mt|Fig|Vol|vs|cf|viz|pp|bzw"
_ABBREVIATION = rf"(?:(?:{_TITLES})\.|(?:\p{{L}}\.){{2,}}|(?!I)\p{{Lu}}\.)(?![\w.])"
_WORD = r"\w+(?:(?:['’./@&-]|(?<=\d)[,:](?=\d))\w+)*"
_TOKEN = regex.compile(rf"{_ABBREVIATION}|etc\.|{_WORD}|\.{{2,}}|-{{2,}}|.\p{{M}}*")
_TERMINAL = regex.compile(r"\p{Sentence_Terminal}")
_OPENING = regex.compile(r"[\p{Ps}\p{Sc}“‘«‹¿¡#]|[—/]|--+")
_CLOSING = regex.compile(r"[\p{Pe}\p{Terminal_Punctuation}”’»›%…°]|\.\.+|[—/]|--+")
_QUOTES = {'"': "“”", "'": "‘’"}
_WRAPPERS = "\"'”’“»«)]}_*"


def split_tokens(chunk: str) -> list[str]:
    """The words and marks of a run of characters without spaces. Each is as long as the text that it stands for.

    Straight quotes become opening and closing ones, which is what lets generated text be spaced properly.
    """
    tokens = _TOKEN.findall(chunk)
    for i, token in enumerate(tokens):
        if token in _QUOTES:
            opens = i + 1 < len(tokens) and (
                i == 0 or (_OPENING.fullmatch(tokens[i - 1]) and tokens[i + 1][0].isalnum())
            )
            tokens[i] = _QUOTES[token][not opens]
        elif len(token) > 1:
            tokens[i] = token.replace("’", "'")
    return tokens


def classify_ending(tokens: list[str]) -> int:
    """Whether a sentence ends after a chunk with these pieces."""
    if tokens[-1].isalpha():
        return NEVER
    for wrapped, token in enumerate(reversed(tokens)):
        if token.strip(_WRAPPERS):
            if token in ("etc.", "…") or token.startswith(".."):
                return UNLESS_LOWER_CASE
            if _TERMINAL.match(token):
                return UNLESS_LOWER_CASE if wrapped else ALWAYS  # “Why?” he asked.
            break
    return NEVER


def find_partial_word(text: str) -> str:
    """The unfinished word at the end of a text, if there is one."""
    match = regex.match(rf"(?rV1)(?:{LETTER}+['’]?)*", text)
    return match[0] if match else ""


def find_word(word: str, text: str) -> tuple[int, int] | None:
    """Where a word first stands in a text, in any case. In a script without spaces it may stand anywhere."""
    before, after = (regex.match(f"(?V1){LETTER}", edge) for edge in (word[:1], word[-1:]))
    pattern = f"(?<!{LETTER})" * bool(before) + regex.escape(word) + f"(?!{LETTER})" * bool(after)
    match = regex.search(f"(?iV1){pattern}", text)
    return match.span() if match else None


def is_spaced(before: str, after: str) -> bool:
    return not (_OPENING.fullmatch(before) or _CLOSING.fullmatch(after))
