"""Tasks that a judge marks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from evaluation.benchmarks.base import Doc, ItemScore, MetricSpec, Question
from evaluation.benchmarks.custom import CustomBenchmark
from evaluation.benchmarks.harness import get_reply
from evaluation.judge import GRADES, Judge
from evaluation.model import Unanswered
from evaluation.rubrics.builtin import get_builtin_rubric
from evaluation.rubrics.results import CriterionResult
from evaluation.rubrics.scoring import RubricScorer
from evaluation.sources import SourceRow
from inference.errors import Refused
from inference.messages import make_assistant_message
from training.records import Response


class _JudgedBenchmark(CustomBenchmark):
    @cached_property
    def judge(self) -> Judge:
        assert self.setup.judge
        return Judge(self.setup.judge)


class _RubricBenchmark(_JudgedBenchmark):
    """Marked by a built-in rubric of one question. An item without a judgment is in no score."""

    rubric_name: str

    def score_batch(self, questions: list[Question]) -> list[ItemScore]:
        records = [replace(self.build_record(entry), responses=[Response(entry.expected)]) for entry in questions]
        replies = [make_assistant_message(get_reply(question).strip()) for question in questions]
        scorer = RubricScorer(get_builtin_rubric(self.rubric_name), self.judge)
        item_scores = []
        for question, score in zip(questions, scorer.score(list(zip(records, replies, strict=True))), strict=True):
            (result,) = score.results.values()
            is_judged = result.passed is not None
            item_scores.append(
                self.build_score(question, result) if is_judged else ItemScore.from_refusal(Refused(result.detail))
            )
        return item_scores

    def build_score(self, question: Question, result: CriterionResult) -> ItemScore:
        raise NotImplementedError


class Hle(_RubricBenchmark):
    """Choices are part of its questions' text, so the judge marks them like the short answers."""

    rubric_name = "correct"
    hub = ("cais/hle", None)
    max_tokens = 8192
    instruction = "Explain your reasoning, then end with a line that starts with “Answer:” and gives your final answer."

    def read_hub_rows(self, split: str) -> Iterator[SourceRow]:
        yield from super().read_hub_rows(split) if split == "test" else ()

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        if not row.get("image"):
            yield from (doc | {"kind": str(row.get("answer_type") or "")} for doc in super().parse_docs(row))
        elif not self.notes:
            self.notes.append("Questions with an image were left out.")

    def build_score(self, question: Question, result: CriterionResult) -> ItemScore:
        kind = "multiple_choice" if question.doc["kind"] == "multipleChoice" else "short_answer"
        score = float(result.status == "pass")
        return ItemScore(score, get_reply(question), {kind: score})


class Graded(_RubricBenchmark):
    """The judge's grades of 1 to 5, as 0 to 1."""

    rubric_name = "judge"
    metric_spec = MetricSpec("judge's score")

    def build_score(self, question: Question, result: CriterionResult) -> ItemScore:
        grade = round(1 + result.value * (len(GRADES) - 1))
        return ItemScore(result.value, get_reply(question).strip(), details={"grade": grade})


class Pairwise(_JudgedBenchmark):
    metric_spec = MetricSpec("win rate")
    needs_answers = False

    def score_batch(self, questions: list[Question]) -> list[ItemScore]:
        assert self.setup.opponent
        opponent_replies = self.setup.opponent.generate_until([question.requests[0] for question in questions])
        cases = [
            (question.text, get_reply(question).strip(), other.strip())
            for question, other in zip(questions, opponent_replies, strict=True)
        ]
        item_scores = []
        for opponent_reply, (_, answer, other), judged in zip(
            opponent_replies, cases, self.judge.compare_pairs(cases), strict=True
        ):
            verdict = opponent_reply if isinstance(opponent_reply, Unanswered) else judged
            if isinstance(verdict, Unanswered):
                item_scores.append(ItemScore.from_refusal(verdict.refusal))
            else:
                item_scores.append(ItemScore(verdict[0], answer, verdict[1], {"other_answer": other}))
        return item_scores
