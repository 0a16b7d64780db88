"""The prompts that a model answers before and after training, and the check of its answers. Imports no torch."""

import heapq
from collections.abc import Mapping, Sequence

from evaluation.scoring.expected import get_expected, match_expected
from inference.messages import make_assistant_message
from training.records import Record, compute_split_point
from training.verdict import COMPARED_ANSWERS, AnswerPair

CHECKED_FACTOR = 4  # times as many answers are generated where they can be checked, since they give the verdict
MAX_SAMPLES = CHECKED_FACTOR * COMPARED_ANSWERS
MAX_EXPECTED_WORDS, MAX_EXPECTED_CHARACTERS = 6, 100  # JSON may have more words


def get_checkable_answer(record: Record) -> str:
    """Return the record's expected answer if code can check a reply against it: a label, a short answer or JSON."""
    expected = get_expected(record) if record.context and len(record.responses) <= 1 else []
    if not expected or expected[0].tool_calls or expected[0].reasoning:
        return ""
    text = expected[0].text.strip()
    is_short = len(text.split()) <= MAX_EXPECTED_WORDS or text.startswith(("{", "["))
    return text if is_short and len(text) <= MAX_EXPECTED_CHARACTERS else ""


def has_checkable_answers(records: Sequence[Record]) -> bool:
    """Return whether most of `records` have a checkable answer."""
    return 2 * sum(bool(get_checkable_answer(record)) for record in records) > len(records)


def select_sample_records(held_out: Sequence[Record], training: Sequence[Record]) -> list[Record]:
    """Return the candidates for sample answers. Training records are used only when too few are held out."""
    records = list(held_out[:MAX_SAMPLES])
    return records + heapq.nsmallest(max(COMPARED_ANSWERS - len(records), 0), training, key=compute_split_point)


def format_sample_prompt(record: Record) -> str:
    """Return the text that stands for `record` beside its answers. Plain text is continued from its first words."""
    return record.context[-1]["content"] if record.context else " ".join(record.prompt[:200].split()[:8])


def pair_answers(
    before: Mapping[str, str], after: Mapping[str, str], held_out: Sequence[Record], *, check: bool = True
) -> list[AnswerPair]:
    """Pair the answers by prompt, and mark the prompts that are not in `held_out`.

    With `check`, the answers to the others are compared with their expected answers, where those are checkable.
    """
    records = {format_sample_prompt(record): record for record in held_out[:MAX_SAMPLES]}
    is_checked = check and has_checkable_answers(list(records.values()))
    pairs = []
    for prompt in filter(before.__contains__, after):
        texts, record = (before[prompt], after[prompt]), records.get(prompt)
        if record and is_checked and (expected := get_checkable_answer(record)):
            outcomes = match_expected([(record, make_assistant_message(text)) for text in texts])
            before_correct, after_correct = (None, None) if None in outcomes else outcomes
            pairs.append(AnswerPair(prompt, *texts, False, expected, before_correct, after_correct))
        else:
            pairs.append(AnswerPair(prompt, *texts, trained_on=record is None and len(held_out) < COMPARED_ANSWERS))
    return pairs
