"""Naming the languages of a translation, so that its prompt can ask for one."""

import re

from evaluation.languages import LANGUAGE_NAMES
from webapp.datasets.formats.base import Fields, ImportOptions


def get_language_name(code_or_name: str) -> str:
    spelled = code_or_name.strip()
    return LANGUAGE_NAMES.get(spelled.lower(), spelled)


def parse_language_pair(name: str) -> tuple[str, str]:
    """The languages that "en-de" or "mqm_ted_ende.tsv" names, or two empty strings."""
    for origin, target in reversed(re.findall(r"(?<![a-z])(?=([a-z]{2})[-_]?([a-z]{2})(?![a-z]))", name.lower())):
        if origin != target and origin in LANGUAGE_NAMES and target in LANGUAGE_NAMES:
            return LANGUAGE_NAMES[origin], LANGUAGE_NAMES[target]
    return "", ""


def get_language_pair(row: Fields, options: ImportOptions) -> tuple[str, str]:
    """What the row says of itself comes before what was said of the file."""
    origin, target = parse_language_pair(str(row.get("lp") or row.get("language_pair") or ""))
    return (
        get_language_name(str(origin or row.get("source_language") or row.get("src_lang") or options.source_language)),
        get_language_name(str(target or row.get("target_language") or row.get("tgt_lang") or options.target_language)),
    )
