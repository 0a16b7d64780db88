"""The (start, end) spans of keys, e-mail addresses and card numbers in a text.

The patterns use ASCII boundaries instead of `\\b`, which finds none between a Chinese character and a letter or digit.
"""

import re
from collections.abc import Iterator
from functools import cache

import regex
from publicsuffixlist import PublicSuffixList
from stdnum import luhn

Span = tuple[int, int]

_KEY_HINT = re.compile(r"k-|[a-z]_|Bearer|://|-----|A[KS]IA|AIza|xox|eyJ|glpat")
_KEY = re.compile(
    r"""(?<![A-Za-z0-9_-])(?:
        [sw]k-(?=[\w-]*[A-Z0-9])[\w-]{24,}                          # OpenAI, Anthropic, Whetstone
      | (?:hf|gh[pousr]|gsk|npm|[sr]k_(?:live|test))_[A-Za-z0-9]{24,}  # Hugging Face, GitHub, Groq, npm, Stripe
      | (?:github_pat_|glpat-|xox[abeprs]-)[\w-]{20,}               # GitHub, GitLab, Slack
      | A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])                          # AWS
      | AIza[\w-]{35}                                               # Google
      | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}                       # a JSON Web Token
      | (?<=Bearer\ )(?=[\w.~+/-]{0,200}\d)[\w.~+/-]{19,}[\w=]=*    # a bearer token
      | [a-z][a-z0-9+]{1,20}://[^\s:/@]{0,200}:[^\s/@]{1,200}@[^\s"'<>`]*[\w/]  # a URL with a password
    )
    | -----BEGIN[A-Z ]{0,20}PRIVATE\ KEY[A-Z ]{0,10}-----(?:[^-]|-(?!----)){0,20000}-----END[A-Z ]{0,40}-----
    """,
    re.VERBOSE | re.ASCII,
)

# Scripts without spaces are left out, since the words around an address would otherwise be part of it.
_LETTER = r"[\p{Latin}\p{Cyrillic}\p{Greek}\p{M}0-9]"
_LOCAL = rf"[{_LETTER}_%+-]"
_EMAIL = regex.compile(
    rf"(?<!{_LOCAL})(?P<user>{_LOCAL}{{1,64}}+(?:[.']{_LOCAL}{{1,64}}+){{0,8}})"
    rf"@(?P<domain>[{_LETTER}-]{{1,63}}+(?:\.[{_LETTER}-]{{1,63}}+){{1,8}})",
    regex.VERSION1,
)
_PRIVATE_SUFFIXES = frozenset(("example", "test", "invalid", "local", "internal", "corp", "lan"))
_REMOTE_USERS = frozenset(("git", "hg", "svn"))

_CARD = re.compile(
    r"""(?<![A-Za-z0-9_])(?<![0-9][.,])(?:
        [0-9]{12,19}
      | [0-9]{4}(?P<separator>[ \u00a0.-])(?:[0-9]{4}(?P=separator)[0-9]{4}(?P=separator)[0-9]{4}
                                           | [0-9]{6}(?P=separator)[0-9]{4,5})
    )(?![A-Za-z0-9_]|[.,][0-9]{3})""",
    re.VERBOSE,
)
_CARD_LABEL = re.compile(r"card|visa|amex|carte|karte|tarjeta|卡|カード", re.IGNORECASE)
_ISSUER = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})"  # Visa
    r"|(?:5[0-8]|2[2-7]|35|6\d)\d{14}|62\d{15,17}"  # Mastercard, Maestro, Mir, JCB, Discover, UnionPay
    r"|3[47]\d{13}|3[0689]\d{12}"  # American Express, Diners Club
    r"|(?:5018|5020|5038|5893|6304|6759|676[1-3])\d{8,15}|(?:1800|2131)\d{11}"  # other lengths of Maestro and JCB
)


def find_keys(text: str) -> Iterator[Span]:
    if _KEY_HINT.search(text):
        yield from (match.span() for match in _KEY.finditer(text))


def find_email_addresses(text: str) -> Iterator[Span]:
    """An address needs a real top-level domain, which `logo@2x.png` and `W@x.reshape` lack."""
    if "@" not in text:
        return
    for match in _EMAIL.finditer(text):
        start, end = match.span()
        is_remote = match["user"] in _REMOTE_USERS or text.endswith("://", 0, start)
        is_code = text.startswith((":/", ":~"), end) or re.match(r"\([\w)-]{1,3}[,)]|\(\)", text[end : end + 5])
        if is_remote or is_code or re.match(r"\dx\.", match["domain"]):
            continue
        labels = match["domain"].split(".")
        while len(labels) > 1 and not _is_known_suffix(labels[-1]):  # The next sentence may follow without a space.
            labels.pop()
        if len(labels) > 1:
            yield start, match.start("domain") + len(".".join(labels))


def _is_known_suffix(label: str) -> bool:
    return label.lower() in _PRIVATE_SUFFIXES or _load_suffixes().is_public(label)


@cache
def _load_suffixes() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False, only_icann=True)


def find_card_numbers(text: str) -> Iterator[Span]:
    """A card has an issuer's prefix and length, and a Luhn check digit. An expiry date or a CVV may follow it."""
    for match in _CARD.finditer(text):
        start, end = match.span()
        digits = re.sub(r"\D", "", match[0])
        if not (_ISSUER.fullmatch(digits) and luhn.is_valid(digits)):
            continue
        before, after = text[max(start - 30, 0) : start], text[end : end + 10]
        is_in_list = match["separator"] and (re.search(r"\d.\Z", before) or re.match(r".\d{4}|.\d{1,3} \d{3}", after))
        if not is_in_list or _CARD_LABEL.search(before):
            yield start, end
