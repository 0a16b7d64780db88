"""The (start, end) spans of phone numbers in a text, checked against libphonenumber's numbering plans.

Many runs of digits are a valid number in some country, so validity alone is not enough. A number also needs a country
code, a label such as "phone:", or the grouping in which its country writes numbers.
"""

import re
from collections.abc import Iterator

import phonenumbers
from phonenumbers import NumberParseException, PhoneNumber, PhoneNumberFormat, PhoneNumberType

from webapp.datasets.curation.detectors import Span

# The countries whose numbers are found without a country code or a label: those written with a leading 0, and others.
TRUNK_PREFIX_REGIONS = ("GB", "FR", "DE", "JP", "CN", "IN", "AU", "NL", "KR", "IT", "CH", "SE", "TR", "ZA")
OTHER_REGIONS = ("US", "CN", "BR")
MOBILE_REGIONS = ("GB", "FR", "DE", "JP")  # whose mobile numbers are also found without any grouping
MIN_DIGITS, MAX_DIGITS = 7, 15

_CANDIDATE = re.compile(
    r"""(?<![A-Za-z0-9_])(?<![0-9][.,/+*^-])
    (?P<number>(?:\(?\+\ ?)?\(?[0-9](?:(?:\)[ -]?|\ ?\(|[ \u00a0./-])?[0-9]){6,})
    (?P<extension>\ ?(?:x|ext\.?\ ?)[0-9]{1,6})?""",
    re.VERBOSE,
)
_LABEL = re.compile(
    r"""(?:phone|téléphone|telefone?|teléfono|telefono|mobile|(?<![a-z])(?:t[eé]l|cell|fax|handy|portable)|whatsapp|sms
          |(?P<verb>(?<![a-z])(?:call|dial|ring|text\ (?:me|us)|reach|contact))|电话|電話|手机|携帯|전화)
    (?:[\s_:：=#."'是はが-]|numbers?|num|no|nr|nummer|is|me|us|him|her|them|back|at|on|号码|号|番号){0,12}\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_DATE = re.compile(r"\d\d?([./-])\d\d?\1(?:19|20)\d\d(?!\d)|(?:19|20)\d\d([./-])\d\d?\2\d\d?(?!\d)")
_OPERATOR_BEFORE = re.compile(r"(?:[\d)] ?[-+*/×]|[$€£<]) ?\Z")
_OPERATOR_AFTER = re.compile(r" ?(?:=|%|[+*×] ?[\d(])|[A-Za-z_]|,\d{3}(?![\d.-])")
_CHINESE = re.compile("[\u4e00-\u9fff]")
_GROUP = re.compile("[0-9]+")


def find_phone_numbers(text: str) -> Iterator[Span]:
    for match in _CANDIDATE.finditer(text):
        start, number = match.start(), match["number"]
        before = text[max(start - 40, 0) : start]
        label = _LABEL.search(before)
        is_arithmetic = _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, match.end())
        if _DATE.match(number) or (is_arithmetic and not label):
            continue
        if number.startswith("(") and ")" not in number:  # The parenthesis encloses the number.
            start, number = start + 1, number[1:]
        has_noun_label = bool(label and not label["verb"])
        if length := _match_length(number, has_label=bool(label), has_noun_label=has_noun_label):
            yield start, match.end() if length == len(number) else start + length
        elif number.startswith("1") and _CHINESE.search(before) and _is_mobile(number, ("CN",)):
            yield start, match.end()


def _match_length(number: str, *, has_label: bool, has_noun_label: bool) -> int:
    """Return how many leading characters of `number` are a phone number, or 0. Other numbers may follow a space."""
    ends = [len(number), *reversed([match.start() for match in re.finditer(r"(?<=\d) ", number[:30])])]
    for end in ends:
        prefix = number[:end]
        if not MIN_DIGITS <= sum(map(str.isdigit, prefix)) <= MAX_DIGITS:
            continue
        if "+" in prefix:
            is_phone_number = _is_international(prefix)
        elif has_label:
            is_phone_number = any(_parse(prefix, region) for region in (*OTHER_REGIONS, *TRUNK_PREFIX_REGIONS))
        else:
            # In a list of numbers with spaces between them, some prefix would often be valid by chance.
            is_cut_from_list = end < len(number) and not re.search(r"[().-]", prefix)
            is_phone_number = not is_cut_from_list and _is_national(prefix)
        if is_phone_number and (has_noun_label or "+" in prefix or not _is_round(prefix)):
            return end
    digit_count = sum(map(str.isdigit, number))
    is_labelled = has_noun_label or (has_label and re.fullmatch(r"(?:\d{3}-){1,2}\d{4}", number))
    return len(number) if is_labelled and digit_count <= MAX_DIGITS else 0


def _is_round(number: str) -> bool:
    """Whether every group is a multiple of 10, as in the subtraction 500-200-1000."""
    return "(" not in number and all(group.endswith("0") and group[0] != "0" for group in _GROUP.findall(number))


def _is_international(number: str) -> bool:
    """A number in three or more groups need only have a possible length, as made-up numbers in examples do."""
    is_grouped = len(_GROUP.findall(number)) > 2 and not number.startswith("+ ")
    return _parse(number, None, must_be_valid=not is_grouped) is not None


def _is_national(number: str) -> bool:
    groups = _GROUP.findall(number)
    if len(groups) < 2:
        return number.startswith("0") and _is_mobile(number, MOBILE_REGIONS)
    if number.startswith("00") and len(groups[0]) <= 5:  # the international prefix of most countries
        return _parse(f"+{number[2:]}", None) is not None
    if groups[0].startswith("0"):
        return _has_trunk_grouping(number, groups)
    if not re.search(r"[()]|[.-]\d+[.-]", number):  # Spaces alone also separate the items of a list.
        return False
    if len(groups) == 4 and groups[0] == "1":
        groups = groups[1:]
    if [len(group) for group in groups] == [3, 3, 4]:  # North America's form, with a real area code or not
        return True
    return any(_format_groups(number, region) == groups for region in OTHER_REGIONS)


def _is_mobile(number: str, regions: tuple[str, ...]) -> bool:
    candidates = filter(None, (_parse(number, region) for region in regions))
    return any(phonenumbers.number_type(candidate) == PhoneNumberType.MOBILE for candidate in candidates)


def _has_trunk_grouping(number: str, groups: list[str]) -> bool:
    """Whether `number` begins with an area code of its country, and has no one-digit group as decimals and lists do."""
    if min(map(len, groups)) < 2 or sum(map(len, groups)) < 9:
        return False
    for region in TRUNK_PREFIX_REGIONS:
        formatted = _format_groups(number, region)
        if formatted == groups or (formatted[:1] == groups[:1] and len(groups) <= 3 and len(groups[-1]) > 2):
            return True
    return False


def _format_groups(number: str, region: str) -> list[str]:
    """Return the groups in which `region` writes `number`, or none if it is not valid there."""
    parsed = _parse(number, region)
    return _GROUP.findall(phonenumbers.format_number(parsed, PhoneNumberFormat.NATIONAL)) if parsed else []


def _parse(number: str, region: str | None, must_be_valid: bool = True) -> PhoneNumber | None:
    try:
        parsed = phonenumbers.parse(number, region)
    except NumberParseException:
        return None
    check = phonenumbers.is_valid_number if must_be_valid else phonenumbers.is_possible_number
    return parsed if check(parsed) else None
