"""Tasks in which the model replies to a record as it would in production, and the reply is checked."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from evaluation import breakdown
from evaluation.benchmarks.base import Benchmark, ItemScore, MetricSpec, Question
from evaluation.cases import apply_system_column, get_request_options
from evaluation.model import REASONING_TOKENS
from evaluation.rubrics import checks
from evaluation.rubrics.results import ReplyScore
from evaluation.rubrics.scoring import RubricScorer
from evaluation.scoring.expected import get_expected
from evaluation.transcripts import format_transcript
from inference.degeneration import is_degenerate
from inference.errors import Refused
from inference.messages import Message, format_answer
from inference.protocol import Completion, Generate, Sampling
from training.records import Record

DEFAULT_MAX_TOKENS = 1024
MAX_COLUMN_CHARACTERS = 100
_INTERNAL_COLUMNS = ("exchange", "completion", "task", "system", "schema", "json_schema", "response_format")


class _ReplyBenchmark(Benchmark):
    """A case keeps its system prompt, history, tools, response format and, from stored traffic, its sampling values.

    Other sampling values are the model's own. A local model that has none decodes greedily.
    """

    def is_scorable(self, record: Record) -> bool:
        return True

    def score_replies(self, cases: list[tuple[Record, Message]]) -> list[ItemScore]:
        raise NotImplementedError

    def prepare(self) -> list[Question]:
        records = list(self.setup.records or ())
        cases = [apply_system_column(record) for record in records if record.context and self.is_scorable(record)]
        if records and not cases:
            raise Refused("No record has a prompt and what the rubric needs, such as an expected answer.")
        if skipped_count := len(records) - len(cases):
            reason = "lack a prompt or what the rubric needs, such as an expected answer, and were not asked"
            self.notes.append(f"{skipped_count:,} of {len(records):,} records {reason}.")
        return list(map(self._build_question, cases))[: self.settings.limit]

    def build_record(self, question: Question) -> Record:
        return question.doc["record"]

    def evaluate(self, questions: list[Question]) -> list[ItemScore]:
        records = list(map(self.build_record, questions))
        requests = [self.model.prepare_request(self._build_request(record)) for record in records]
        records = list(map(_add_retrieved_passages, records, requests))
        extra_tokens = [0 if self._get_max_tokens(record) else REASONING_TOKENS for record in records]
        results = [
            result if isinstance(result, Refused) else result[0]
            for result in self.model.complete(requests, extra_tokens)
        ]
        pairs = list(zip(records, results, strict=True))
        cases = [(record, result.message) for record, result in pairs if isinstance(result, Completion)]
        scores = iter(self.score_replies(cases))
        item_scores = []
        for record, result in pairs:
            item_score = ItemScore.from_refusal(result) if isinstance(result, Refused) else next(scores)
            item_score.details["question"] = format_transcript(record.context)
            item_score.details["columns"] = _get_columns(record)
            if isinstance(result, Completion) and not result.finish.complete:
                item_score.details["cut_off"] = True
            item_scores.append(item_score)
        return item_scores

    def _build_question(self, record: Record) -> Question:
        answers = [format_answer(response.message) for response in get_expected(record)]
        key = self.make_key([record.context, record.tools, get_request_options(record), answers])
        expected = answers[0] if answers else ""
        return Question(key, format_transcript(record.context), expected, [record.prompt], {"record": record})

    def _get_max_tokens(self, record: Record) -> int | None:
        return self.settings.max_tokens or get_request_options(record).get("max_tokens")

    def _build_request(self, record: Record) -> Generate:
        options = get_request_options(record)
        sampling = {name: value for name, value in options.items() if name in Sampling.model_fields}
        sampling |= {"max_tokens": self._get_max_tokens(record) or DEFAULT_MAX_TOKENS, "seed": self.settings.seed}
        if self.settings.temperature is not None:
            sampling["temperature"] = self.settings.temperature
        fields = {name: value for name, value in options.items() if name in ("response_format", "tool_choice")}
        try:
            return Generate(
                model=self.model.spec,
                prompt=record.context,
                tools=record.tools,
                sampling=Sampling.model_validate(sampling | {"fallback_temperature": 0}),
                thinking=self.model.thinking,
                priority="background",
                owner=self.model.owner,
                **fields,
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise Refused(
                f"The case “{record.prompt[:60]}” has an invalid {problem['loc'][0]}: {problem['msg']}."
            ) from None


class RubricBenchmark(_ReplyBenchmark):
    """A case passes when every criterion that applies to it passes."""

    metric_spec = MetricSpec("pass rate")

    @property
    def scorer(self) -> RubricScorer:
        assert self.setup.scorer
        return self.setup.scorer

    def is_scorable(self, record: Record) -> bool:
        return checks.is_scorable(self.scorer.rubric, record, may_retrieve=True)

    def score_replies(self, cases: list[tuple[Record, Message]]) -> list[ItemScore]:
        scores = self.scorer.score(cases)
        return [self._build_item_score(reply, score) for (_, reply), score in zip(cases, scores, strict=True)]

    def summarize_details(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        scored = [item for item in items if item["score"] is not None]
        criteria = breakdown.summarize_criteria(items)
        return {
            "criteria": {name: row["score"] for name, row in criteria.items()},
            "criteria_details": [{"name": name, **row} for name, row in criteria.items()],
            "columns": breakdown.summarize_columns(scored),
            "confusion": breakdown.compute_confusion(scored),
        }

    def _build_item_score(self, reply: Message, score: ReplyScore) -> ItemScore:
        results = {
            name: result for name, result in score.results.items() if result.status in ("pass", "fail", "missing")
        }
        details: dict[str, Any] = {
            "criteria": {name: result.passed for name, result in results.items()},
            "failures": {name: results[name].detail for name in score.failed},
        }
        for criterion in self.scorer.rubric.criteria:
            if criterion.matches_expected and criterion.name in results:
                details["matches_expected"] = results[criterion.name].passed
        if score.passed is not None:
            return ItemScore(score.passed, format_answer(reply), details=details)
        reason = f"No judgment for {', '.join(score.missing)}." if score.missing else "No criterion could be checked."
        return ItemScore(0, format_answer(reply), details=details | {"unanswered": reason, "score": None}, weight=0)


class WellFormed(_ReplyBenchmark):
    """Needs only prompts: a reply passes unless it is empty, repetitive or garbled."""

    metric_spec = MetricSpec("well-formed answers")

    def score_replies(self, cases: list[tuple[Record, Message]]) -> list[ItemScore]:
        answers = [format_answer(reply) for _, reply in cases]
        return [ItemScore(not is_degenerate(answer), answer) for answer in answers]


def _add_retrieved_passages(record: Record, request: Generate) -> Record:
    """Return `record` with the turns as a deployment rewrote them, so that a judge sees the passages that it added."""
    assert not isinstance(request.prompt, str)
    return replace(record, context=request.prompt[-len(record.context) :])


def _get_columns(record: Record) -> dict[str, str]:
    values = {name: value for name, value in record.meta.items() if isinstance(value, str | int | float)}
    return {name: str(value)[:MAX_COLUMN_CHARACTERS] for name, value in values.items() if name not in _INTERNAL_COLUMNS}
