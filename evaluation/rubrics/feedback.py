"""Drafts candidate criteria from comments, rewrites and rankings."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from evaluation.judge import Judge
from evaluation.rubrics.drafts import NEGATION, generate_drafts, make_name, quote_text
from evaluation.rubrics.questions import build_prompt_query, run_queries
from evaluation.rubrics.schema import Calibration, Criterion
from inference.messages import Message, format_answer
from training.records import Record

T = TypeVar("T")
MAX_COMMENTS, MAX_PAIRS = 6, 3
MAX_EXCERPT_LENGTH = 400
GENERAL_QUESTIONS = {
    "good-answer": "Is the reply a good answer to the message?",
    "correct": "Is the reply correct?",
    "well-written": "Is the reply well written?",
}
_ABSENCE = re.compile(rf"{NEGATION.pattern}|\b(?:forg[eo]t|fail|lack|miss|omit)", re.IGNORECASE)
_SENTIMENT_QUESTIONS = "Is the writer pleased?", "Is the writer displeased?"


def draft_from_feedback(records: Sequence[Record], judge: Judge, *, with_pairs: bool) -> list[Criterion]:
    """Return candidate questions from the comments in `records` and, `with_pairs`, from rewrites and rankings."""
    counts = Counter(comment for record in records for comment in _iter_comments(record))
    repeated = [comment for comment, count in counts.most_common(MAX_COMMENTS) if count > 1]
    comments = repeated + _sample_evenly([text for text in counts if counts[text] == 1], MAX_COMMENTS - len(repeated))
    inputs = [f"Comment: {quote_text(comment[:MAX_EXCERPT_LENGTH])}" for comment in comments]
    rankings = [record for record in records if with_pairs and any(record.pairs())]
    rewritten = [record for record in rankings if any(answer.get("rewrite") for answer in _list_answers(record))]
    for record in _sample_evenly(rewritten, MAX_PAIRS) + _sample_evenly(rankings, MAX_PAIRS):
        pair = max(record.pairs(), key=lambda pair: record.responses[pair[1]].rank - record.responses[pair[0]].rank)
        better, worse = (format_answer(record.responses[index].message)[:MAX_EXCERPT_LENGTH] for index in pair)
        inputs.append(f"Worse: {quote_text(worse)}\nBetter: {quote_text(better)}")
    generated = generate_drafts(judge, [("feedback", text) for text in inputs])
    generated[: len(comments)] = list(map(_check_polarity, comments, generated, _detect_praise(judge, comments)))
    drafts = {draft["question"]: draft["expect"] for draft in generated if draft}
    return [
        Criterion(name=make_name(question, is_negated=not expect), question=question, expect=expect, fitted=True)
        for question, expect in drafts.items()
    ]


def _detect_praise(judge: Judge, comments: Sequence[str]) -> list[bool]:
    """Return whether each comment is praise. Two opposite questions cancel a small judge's bias toward Yes."""
    records = [Record([Message(role="user", content=comment[:MAX_EXCERPT_LENGTH])]) for comment in comments]
    queries = [build_prompt_query(record, text, Calibration()) for record in records for text in _SENTIMENT_QUESTIONS]
    values = [judgment.probability or 0.0 for judgment in run_queries(judge, queries)]
    return [praise > complaint for praise, complaint in zip(values[::2], values[1::2], strict=True)]


def _check_polarity(comment: str, draft: dict[str, Any], is_praise: bool) -> dict[str, Any]:
    """Return `draft` if its good answer fits the comment's sentiment, and else a question that quotes the comment."""
    if not draft:
        return draft
    yes_confirms_comment = bool(_ABSENCE.search(comment)) == bool(_ABSENCE.search(draft["question"]))
    if draft["expect"] == (is_praise == yes_confirms_comment):
        return draft
    return {"question": f"Is this true of the reply: {quote_text(comment[:MAX_EXCERPT_LENGTH])}?", "expect": is_praise}


def _sample_evenly(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _list_answers(record: Record) -> list[dict[str, Any]]:
    """Return the raw answers of the record's annotators."""
    answers = record.meta.get("rankings")
    return [answer for answer in answers if isinstance(answer, dict)] if isinstance(answers, list) else []


def _iter_comments(record: Record) -> Iterator[str]:
    for source in [record.meta, *_list_answers(record)]:
        for key in ("comment", "feedback", "reason"):
            if isinstance(source.get(key), str) and source[key].strip():
                yield " ".join(source[key].split())
