"""Masking e-mail addresses, phone numbers, card numbers and keys, in a text or in a whole record."""

from collections import Counter
from dataclasses import replace
from typing import Any

from training.records import Record, from_json, keep_identity, to_json
from webapp.datasets.curation import detectors, phone_numbers

# Each kind's name in counts, its placeholder and its detector. Of two spans that start together, the longer wins.
KINDS = (
    ("keys", "[KEY]", detectors.find_keys),
    ("e-mail addresses", "[EMAIL]", detectors.find_email_addresses),
    ("card numbers", "[CARD]", detectors.find_card_numbers),
    ("phone numbers", "[PHONE]", phone_numbers.find_phone_numbers),
)
MIN_MASKED_INTEGER = 10**6
MAX_KEY_CHARACTERS = 40  # of a JSON key that is read as the label of its value


def mask_text(text: str, counts: Counter[str] | None = None, label: str = "") -> str:
    """Return `text` with placeholders, and add what was masked to `counts` by its name in KINDS.

    `label` is the name of the argument or column that holds `text`. It is evidence, as in `phone: 4155552671`.
    """
    prefix = f"{label[-MAX_KEY_CHARACTERS:]}: " if label else ""
    labelled = prefix + text
    spans = [(start, end, name, placeholder) for name, placeholder, find in KINDS for start, end in find(labelled)]
    segments, position = [], len(prefix)
    for start, end, name, placeholder in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= position:
            segments += [labelled[position:start], placeholder]
            if counts is not None:
                counts[name] += 1
        position = max(position, end)
    return "".join(segments) + labelled[position:]


def mask_record(record: Record, counts: Counter[str] | None = None) -> Record:
    """Mask every text of `record`: its reasoning, tool calls, kept columns and annotators' comments too.

    The result keeps the record's split. A pair whose two responses become equal is no longer a pair.
    """
    stored = to_json(record)
    if (masked_json := _mask_value(stored, counts)) == stored:
        return record
    masked = from_json(masked_json)
    if masked.preferred:
        answers = [response.answer for response in masked.responses]
        masked = replace(masked, preferred=[(a, b) for a, b in masked.preferred if answers[a] != answers[b]])
    return keep_identity(masked, record)


def _mask_value(value: Any, counts: Counter[str] | None, label: str = "") -> Any:
    if isinstance(value, str):
        return mask_text(value, counts, label)
    if isinstance(value, dict):
        return {key: _mask_value(item, counts, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_value(item, counts, label) for item in value]
    if isinstance(value, int) and value >= MIN_MASKED_INTEGER:
        masked = mask_text(str(value), counts, label)
        return value if masked == str(value) else masked
    return value


def describe_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))
