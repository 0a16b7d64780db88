"""The ranked pairs of an agreement report, and corrections of the judge's answers about them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import orjson

from evaluation.rubrics import questions
from evaluation.rubrics.checks import ReplyCase, find_missing_input
from evaluation.rubrics.questions import Judgment, Query
from evaluation.rubrics.results import CriterionResult
from evaluation.rubrics.schema import Criterion, Rubric
from evaluation.rubrics.scoring import build_condition_queries, build_query
from evaluation.transcripts import format_transcript
from inference.errors import NotFound, Refused
from inference.messages import format_answer
from training.records import Record, from_json
from webapp.accounts.models import User
from webapp.catalog.models import Kind
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.rubrics import actions
from webapp.rubrics.models import AgreementReport, RubricVersion
from webapp.rubrics.scoring import build_judge

CALIBRATION_FIELDS = {"question": "calibration", "when": "when_calibration", "unless": "unless_calibration"}


@dataclass(frozen=True)
class JudgeAnswer:
    """One of the judge's answers, which a user may correct."""

    field: str  # a key of CALIBRATION_FIELDS
    question: str
    answer: bool | None  # after any correction; None if it is missing
    is_corrected: bool


def read_record(dataset: Version, position: int) -> Record:
    end, lines = next(versions.iter_blocks(dataset, position))
    return from_json(orjson.loads(lines.splitlines()[position - end]))


def describe_pairs(report: AgreementReport, indices: Iterable[int]) -> list[dict[str, Any]]:
    """Return the texts and results of the report's pairs at `indices`, with corrections made since."""
    criteria = report.version.load().criteria
    latest = {criterion.name: criterion for criterion in report.version.rubric.get_latest_version().load().criteria}
    descriptions = []
    for index in indices:
        pair = report.pairs[index]
        record, replies = read_record(report.dataset, pair["position"]), []
        for response_index, results in zip(pair["responses"], pair["results"], strict=True):
            case = _build_case(record, response_index)
            rows = []
            for criterion in criteria:
                result = CriterionResult(*results[criterion.name])
                answers = _list_answers(criterion, latest.get(criterion.name), case, result)
                rows.append({"criterion": criterion, "result": result, "answers": answers})
            reward = sum(criterion.weight * results[criterion.name][1] for criterion in criteria)
            replies.append({"text": case.text, "reward": reward, "rows": rows})
        prompt = format_transcript(record.context)
        descriptions.append({"index": index, "prompt": prompt, "margin": pair["margin"], "replies": replies})
    return descriptions


def correct_judgment(
    report: AgreementReport, pair_index: int, side: int, name: str, field: str, answer: bool, user: User | None
) -> RubricVersion:
    """Record `answer` to the `field` of the criterion `name`, about one reply of a pair, in a new version.

    `side` is 0 for the reply that people preferred, and 1 for the other.
    """
    if not 0 <= pair_index < len(report.pairs) or side not in (0, 1):
        raise NotFound("This report has no such reply.")
    pair, latest = report.pairs[pair_index], report.version.rubric.get_latest_version()
    case = _build_case(read_record(report.dataset, pair["position"]), pair["responses"][side])
    criteria = {criterion.name: criterion for criterion in latest.load().criteria}
    reported = next((criterion for criterion in report.version.load().criteria if criterion.name == name), None)
    query = _build_queries(criteria[name], case).get(field) if name in criteria else None
    if query is None or query.question != getattr(reported, field, None):
        raise Refused(f"{latest} does not ask this question. Measure its agreement, and correct that report.")
    judgment = Judgment(None)
    if report.judge and report.judge.kind != Kind.ENDPOINT:  # Only a local judge gives a probability.
        (judgment,) = questions.run_queries(build_judge(report.judge), [query])
    # Nothing of a shared chat is copied to where withdrawing it would not reach.
    calibration = questions.add_correction(query, answer, judgment, keep_material="exchange" not in case.record.meta)
    criteria[name] = criteria[name].model_copy(update={CALIBRATION_FIELDS[field]: calibration})
    rubric, note = Rubric(criteria=tuple(criteria.values())), f"Corrected a judgment of {name}"
    return actions.save_rubric(latest.rubric.name, rubric, user=user, note=note, previous_number=latest.number)


def _build_case(record: Record, response_index: int) -> ReplyCase:
    reply = record.responses[response_index].message
    return ReplyCase(replace(record, responses=[]), reply, format_answer(reply))


def _build_queries(criterion: Criterion, case: ReplyCase) -> dict[str, Query]:
    queries = build_condition_queries(criterion, case.record)
    if criterion.question and not criterion.graded and not find_missing_input(criterion, case.record):
        queries["question"] = build_query(criterion, case)
    return queries


def _list_answers(
    criterion: Criterion, latest: Criterion | None, case: ReplyCase, result: CriterionResult
) -> list[JudgeAnswer]:
    """Return the answers that led to `result`, as far as the `latest` form of the criterion still asks them."""
    answers: dict[str, bool | None] = {"when": None, "unless": None}
    if result.status != "missing" and not (result.status == "skipped" and criterion.when and criterion.unless):
        answers = {"when": result.status != "skipped", "unless": result.status == "skipped"}
    if result.status != "skipped":
        answers["question"] = None if result.passed is None else result.passed == criterion.expect
    elif result.detail:  # Code skipped it, and the judge was not asked.
        return []
    entries = []
    for field, query in (_build_queries(latest, case) if latest else {}).items():
        if field in answers and query.question == getattr(criterion, field):
            corrections = query.calibration.answers
            answer = corrections.get(query.key, answers[field])
            entries.append(JudgeAnswer(field, query.question, answer, query.key in corrections))
    return entries
