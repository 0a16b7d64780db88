"""Tasks on training records, in which the model writes no answer of its own."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean
from typing import Any

from evaluation.benchmarks.base import Benchmark, ItemScore, MetricSpec, Question
from evaluation.judge import Judge
from evaluation.model import Unanswered
from evaluation.transcripts import format_transcript
from inference.errors import Refused
from inference.messages import extract_reasoning, format_answer, make_assistant_message
from inference.protocol import Continuation, RewardRequest
from training.records import Record, Response


class _RecordBenchmark(Benchmark):
    """An item is a record, however many pairs it has, since those are not independent."""

    def is_usable(self, record: Record) -> bool:
        return any(record.pairs())

    def prepare(self) -> list[Question]:
        questions: list[Question] = []
        for record in filter(self.is_usable, self.setup.records or ()):
            key = self.make_key([record.context, list(map(_serialize_response, record.responses)), record.preferred])
            if len(questions) != self.settings.limit:
                passages = [record.prompt, *(response.text for response in record.responses)]
                # Nothing of a shared chat is kept here, where withdrawing it would not reach.
                texts = (
                    ("A shared chat", "")
                    if "exchange" in record.meta
                    else (format_transcript(record.context), _get_text(_get_best_response(record)))
                )
                questions.append(Question(key, *texts, passages, {"record": record}))
        return questions

    def build_record(self, question: Question) -> Record:
        return question.doc["record"]

    def build_continuation(self, record: Record, response: Response) -> Continuation:
        """A response's reasoning is context for its answer, and is not scored."""
        if not (self.settings.chat_template and record.context):
            context = "".join(f"{format_answer(turn)}\n\n" for turn in record.context)
            return Continuation(context=context, text=_get_text(response) if context else response.text)
        message = extract_reasoning(response.message)
        return Continuation(
            context=record.context,
            text=message["content"],
            reasoning=message.get("reasoning_content", ""),
            tool_calls=response.tool_calls,
            tools=record.tools,
        )


def _count_bytes(item: Continuation) -> int:
    """In bytes, of what is scored."""
    return len((item.text + format_answer(make_assistant_message("", tool_calls=item.tool_calls))).encode())


def _serialize_response(response: Response) -> dict[str, Any]:
    """Without the empty fields that version 0.1.0 lacked, so that its runs pair with new ones."""
    return {name: value for name, value in asdict(response).items() if value or name not in ("reasoning", "tool_calls")}


def _get_best_response(record: Record) -> Response:
    return min(record.responses, key=lambda response: (response.bad, response.rank))


def _get_text(response: Response) -> str:
    return format_answer(response.message)


def _iter_records(questions: list[Question]) -> Iterator[Record]:
    return (question.doc["record"] for question in questions)


def _format_tally(scores: list[float]) -> str:
    return f"{scores.count(1)} right, {scores.count(0.5)} undecided, {scores.count(0)} wrong"


class Preferences(_RecordBenchmark):
    """How often the better response gets the higher reward, or the higher likelihood per byte."""

    def evaluate(self, questions: list[Question]) -> list[ItemScore]:
        items = [self.build_continuation(r, response) for r in _iter_records(questions) for response in r.responses]
        if self.model.spec.kind == "reward":
            values = iter(
                self.model.client.query(RewardRequest(model=self.model.spec, items=items, owner=self.model.owner))
            )
        else:
            scored = zip(self.model.score_items(items), map(_count_bytes, items), strict=True)
            values = iter([result.logprob / size if size else -math.inf for result, size in scored])
        item_scores = []
        for record in _iter_records(questions):
            response_values = [next(values) for _ in record.responses]
            scores = [
                0.5 if response_values[i] == response_values[j] else float(response_values[i] > response_values[j])
                for i, j in record.pairs()
            ]
            max_length_item = self.build_continuation(
                record, max(record.responses, key=lambda response: len(response.text))
            )
            cut = (
                {"prompt_cut": True} if self.model.find_overflow(max_length_item.context, max_length_item.text) else {}
            )
            item_scores.append(ItemScore(fmean(scores), _format_tally(scores), details=cut))
        return item_scores


class Agreement(_RecordBenchmark):
    """How often the model, as a judge, sides with the ranking. A verdict that changes with the order counts half."""

    metric_spec = MetricSpec("agreement")

    def evaluate(self, questions: list[Question]) -> list[ItemScore]:
        cases = [
            (format_transcript(record.context), _get_text(record.responses[winner]), _get_text(record.responses[loser]))
            for record in _iter_records(questions)
            for winner, loser in record.pairs()
        ]
        verdicts, item_scores = iter(Judge(self.model).compare_pairs(cases)), []
        for record in _iter_records(questions):
            record_verdicts = [next(verdicts) for _ in record.pairs()]
            if refusals := [verdict.refusal for verdict in record_verdicts if isinstance(verdict, Unanswered)]:
                item_scores.append(ItemScore.from_refusal(refusals[0]))
                continue
            scores, diagnostics = zip(*record_verdicts, strict=True)
            metrics = {name: fmean(diagnostic[name] for diagnostic in diagnostics) for name in diagnostics[0]}
            item_scores.append(ItemScore(fmean(scores), _format_tally(list(scores)), metrics))
        return item_scores


class BitsPerByte(_RecordBenchmark):
    """Of the best response, or of a plain text. Unlike perplexity, it compares models with different tokenizers."""

    metric_spec = MetricSpec("bits per byte", bounded=False, higher_is_better=False)

    def is_usable(self, record: Record) -> bool:
        return any(not response.bad for response in record.responses) and bool(
            _get_text(_get_best_response(record)).strip()
        )

    def evaluate(self, questions: list[Question]) -> list[ItemScore]:
        items = [self.build_continuation(record, _get_best_response(record)) for record in _iter_records(questions)]
        scored = zip(self.model.score_items(items), items, strict=True)
        return [score_bits_per_byte(result.logprob, _count_bytes(item)) for result, item in scored]


def score_bits_per_byte(logprob: float, size: int) -> ItemScore:
    if not math.isfinite(logprob):
        raise Refused("The model gives some of this text no probability at all, so it has no bits per byte.")
    return ItemScore(-logprob / math.log(2) / max(size, 1), "", weight=max(size, 1))
