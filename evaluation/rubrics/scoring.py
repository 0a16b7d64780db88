"""Scoring replies by a rubric."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from evaluation.judge import Judge
from evaluation.model import Unanswered
from evaluation.rubrics import questions
from evaluation.rubrics.checks import ReplyCase, find_missing_input, is_scorable, run_check
from evaluation.rubrics.questions import Judgment, Query
from evaluation.rubrics.results import CriterionResult, ReplyScore
from evaluation.rubrics.schema import Criterion, Rubric
from evaluation.rubrics.style import STYLE_FEATURES, StyleInput
from evaluation.scoring.expected import get_expected
from evaluation.transcripts import format_transcript
from inference.errors import Refused
from inference.messages import Message, format_answer
from training.records import Record

Case = tuple[Record, Message]  # a prompt's record, and a reply to it
FilterCompiler = Callable[[str], Callable[[Record], bool]]  # turns a `where` expression into a predicate
_Exclusions = dict[str, dict[int, CriterionResult]]  # criterion name -> record index -> result
_ConditionQuery = tuple[int, str, bool, Query]  # record index, criterion name, the answer that makes it apply, query
CHARACTERS_PER_TOKEN = 4
TEMPLATE_TOKENS = 6  # that end a question's turn and begin the judge's
MAX_UNREADABLE_JUDGMENTS = 32  # with no readable one, after which a reward is refused
_SKIPPED = CriterionResult("skipped")


class RubricScorer:
    """Scores replies in batches. Calling it gives the rewards, so it is a `training.rewards.Reward`."""

    def __init__(
        self, rubric: Rubric, judge: Judge | None = None, compile_filter: FilterCompiler | None = None
    ) -> None:
        if rubric.needs_judge and judge is None:
            raise Refused("This rubric has yes/no questions, so it needs a judge. Name one with --judge.")
        if compile_filter is None and any(criterion.where for criterion in rubric.criteria):
            raise ValueError("A rubric with `where` needs compile_filter.")
        self.rubric, self.judge, self._compile_filter = rubric, judge, compile_filter
        self.missing_count = 0  # of the judgments so far
        self._has_judgment = False

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        scores = self.score(cases)
        if self.missing_count >= MAX_UNREADABLE_JUDGMENTS and self.judge and not self._has_judgment:
            raise Refused(f"{self.judge.model.spec.name} gave no judgment that could be read. Choose another judge.")
        return [score.reward for score in scores]

    def score(self, cases: Sequence[Case]) -> list[ReplyScore]:
        replies = [ReplyCase(record, reply, format_answer(reply)) for record, reply in cases]
        criteria = self.rubric.criteria
        columns = self._find_exclusions([case.record for case in replies])
        style_inputs = self._build_style_inputs(replies)
        queries: list[tuple[int, Criterion, Query]] = []
        for criterion in criteria:
            column = columns[criterion.name]
            indices = [index for index in range(len(replies)) if index not in column]
            if criterion.style:
                compute = STYLE_FEATURES[criterion.style].compute
                column |= {index: CriterionResult("scored", compute(style_inputs[index])) for index in indices}
            elif criterion.question and not criterion.graded:
                queries += [(index, criterion, build_query(criterion, replies[index])) for index in indices]
            else:
                evaluate = self._grade if criterion.graded else _check
                column.update(zip(indices, evaluate(criterion, [replies[index] for index in indices]), strict=True))
        queries.sort(key=lambda entry: entry[0])  # One reply's questions go together, to share their prefix.
        judgments = self._run_queries([query for _, _, query in queries])
        for (index, criterion, _), judgment in zip(queries, judgments, strict=True):
            columns[criterion.name][index] = _build_result(criterion, judgment.probability, judgment.detail)
        for criterion in criteria:
            self.missing_count += _impute_missing(columns[criterion.name], replies)
        rows = ([columns[criterion.name][index] for criterion in criteria] for index in range(len(replies)))
        return [_combine_results(criteria, row) for row in rows]

    def find_applicable(self, records: Sequence[Record]) -> list[list[Criterion]]:
        """Return the criteria that apply to each prompt. One whose condition has no judgment is left out."""
        exclusions = self._find_exclusions(records)
        criteria = self.rubric.criteria
        return [[entry for entry in criteria if index not in exclusions[entry.name]] for index in range(len(records))]

    def compute_condition_probabilities(self, records: Sequence[Record]) -> list[dict[str, float]]:
        """Return, for each prompt, the probability of Yes for each question that the judge answered as a condition."""
        _, conditions = self._list_conditions(records)
        probabilities: list[dict[str, float]] = [{} for _ in records]
        judgments = self._run_queries([query for *_, query in conditions])
        for (index, *_, query), judgment in zip(conditions, judgments, strict=True):
            if judgment.probability is not None:
                probabilities[index][query.question] = judgment.probability
        return probabilities

    def applies_to(self, record: Record) -> bool:
        """Return whether `record` holds what at least one criterion needs. No judge is called."""
        return is_scorable(self.rubric, record)

    def estimate_judge_tokens(self, cases: Sequence[Case]) -> int:
        """Estimate the tokens that the judge reads for `cases`, with nothing cached and every condition holding."""
        criteria = self.rubric.criteria
        reply_questions = [criterion.question for criterion in criteria if criterion.question]
        conditions = {text for criterion in criteria for text in (criterion.when, criterion.unless) if text}
        prompts = [format_transcript(record.context) for record, _ in cases]
        total = sum(self._estimate_tokens(prompt, list(conditions)) for prompt in set(prompts))
        for prompt, (_, reply) in zip(prompts, cases, strict=True):
            total += self._estimate_tokens(prompt + format_answer(reply), reply_questions)
        return total

    def _estimate_tokens(self, material: str, question_texts: list[str]) -> int:
        if not question_texts:
            return 0
        characters = len(material)
        if self.judge and self.judge.model.remote:  # An endpoint counts the shared prefix in every request.
            characters = (characters + len(questions.REPLY_INSTRUCTION)) * len(question_texts)
        characters += sum(map(len, question_texts))
        return characters // CHARACTERS_PER_TOKEN + TEMPLATE_TOKENS * len(question_texts)

    def _build_style_inputs(self, replies: list[ReplyCase]) -> list[StyleInput]:
        if not any(criterion.style for criterion in self.rubric.criteria):
            return []
        return [StyleInput(format_transcript(case.record.context), case.text.strip()) for case in replies]

    def _list_conditions(self, records: Sequence[Record]) -> tuple[_Exclusions, list[_ConditionQuery]]:
        """Return the exclusions that code decides, and the queries that the judge must answer for the rest."""
        exclusions: _Exclusions = {}
        conditions: list[_ConditionQuery] = []
        for criterion in self.rubric.criteria:
            column = exclusions[criterion.name] = {}
            predicate = self._compile_filter(criterion.where) if criterion.where and self._compile_filter else None
            for index, record in enumerate(records):
                if predicate and not predicate(record):
                    column[index] = CriterionResult("skipped", 0.0, "The record does not match `where`.")
                elif missing_input := find_missing_input(criterion, record):
                    column[index] = CriterionResult("skipped", 0.0, f"The record needs {missing_input}.", True)
                elif criterion.when or criterion.unless:
                    for field, query in build_condition_queries(criterion, record).items():
                        conditions.append((index, criterion.name, field == "when", query))
        return exclusions, sorted(conditions, key=lambda entry: entry[0])

    def _find_exclusions(self, records: Sequence[Record]) -> _Exclusions:
        """Return, for each criterion, the results of the records that it does not or may not apply to, by index."""
        exclusions, conditions = self._list_conditions(records)
        judgments = self._run_queries([query for *_, query in conditions])
        for (index, name, required_answer, _), judgment in zip(conditions, judgments, strict=True):
            if judgment.probability is None:
                exclusions[name].setdefault(index, CriterionResult("missing", 0.0, judgment.detail))
            elif (judgment.probability >= 0.5) != required_answer:
                exclusions[name][index] = _SKIPPED
        return exclusions

    def _run_queries(self, queries: list[Query]) -> list[Judgment]:
        judgments = questions.run_queries(self.judge, queries) if queries and self.judge else []
        self._has_judgment |= any(judgment.probability is not None for judgment in judgments)
        return judgments

    def _grade(self, criterion: Criterion, cases: list[ReplyCase]) -> list[CriterionResult]:
        assert self.judge and criterion.question
        materials = [{"question": format_transcript(case.record.context), "response": case.text} for case in cases]
        if criterion.with_expected:
            for material, case in zip(materials, cases, strict=True):
                material["reference"] = _format_expected(case.record)
        results = []
        for grade in self.judge.grade(criterion.question, materials):
            if isinstance(grade, float):
                self._has_judgment = True
                results.append(_build_result(criterion, grade))
            else:
                cause = str(grade.refusal) if isinstance(grade, Unanswered) else "The judge gave no grade."
                results.append(_build_result(criterion, None, cause))
        return results


def build_query(criterion: Criterion, case: ReplyCase) -> Query:
    assert criterion.question
    expected = _format_expected(case.record) if criterion.with_expected else ""
    return questions.build_reply_query(case.record, case.text, criterion.question, criterion.calibration, expected)


def build_condition_queries(criterion: Criterion, record: Record) -> dict[str, Query]:
    """Return the queries of the criterion's `when` and `unless`, by those names."""
    conditions = {
        "when": (criterion.when, criterion.when_calibration),
        "unless": (criterion.unless, criterion.unless_calibration),
    }
    return {
        field: questions.build_prompt_query(record, question, calibration)
        for field, (question, calibration) in conditions.items()
        if question
    }


def _format_expected(record: Record) -> str:
    return format_answer(get_expected(record)[0].message)


def _check(criterion: Criterion, cases: list[ReplyCase]) -> list[CriterionResult]:
    return [_build_result(criterion, holds, detail) for holds, detail in run_check(criterion, cases)]


def _build_result(criterion: Criterion, probability: float | None, detail: str = "") -> CriterionResult:
    """`probability` is that of Yes, or whether the check holds."""
    if probability is None:
        return CriterionResult("missing", 0.0, detail)
    value = float(probability if criterion.expect else 1 - probability)
    return CriterionResult("pass" if (probability >= 0.5) == criterion.expect else "fail", value, detail)


def _impute_missing(column: dict[int, CriterionResult], replies: list[ReplyCase]) -> int:
    """Give each missing result the mean value of its prompt's other replies, so that it neither wins nor loses.

    Returns the number of missing results.
    """
    missing_indices = [index for index, result in column.items() if result.status == "missing"]
    if missing_indices:
        prompts = [json.dumps(case.record.context) for case in replies]
        values = defaultdict(list)
        for index, result in column.items():
            if result.passed is not None:
                values[prompts[index]].append(result.value)
        for index in missing_indices:
            column[index] = column[index]._replace(value=fmean(values[prompts[index]] or [0.5]))
    return len(missing_indices)


def _combine_results(criteria: Sequence[Criterion], row: list[CriterionResult]) -> ReplyScore:
    results, reward, statuses = {}, 0.0, set()
    for criterion, result in zip(criteria, row, strict=True):
        results[criterion.name] = result
        reward += criterion.weight * result.value
        if criterion.can_fail_case and not result.lacks_input:
            statuses.add(result.status)
    if "fail" in statuses:
        return ReplyScore(results, reward, False)
    return ReplyScore(results, reward, True if statuses and "missing" not in statuses else None)
