"""A rubric is named NAME for its latest version, or NAME@NUMBER."""

from typing import Any, Literal

from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from ninja import Field, Schema

from evaluation.rubrics.schema import dump_rubric, validate_rubric
from webapp.accounts.access import Request
from webapp.api.routing import Body, JobOut, Router
from webapp.jobs.models import Job
from webapp.rubrics import actions, lookup, reports, trials
from webapp.rubrics.models import AgreementReport, RubricVersion
from webapp.rubrics.options import AgreementOptions, FitOptions

router = Router()
MAX_CASES = 100  # in one request


class RubricOut(Schema):
    name: str = Field(alias="rubric.name")
    version: int = Field(alias="number")
    judge: str | None = Field(None, alias="rubric.judge.name")
    criteria: list[dict[str, Any]]


class RubricIn(Body):
    name: str
    criteria: list[dict[str, Any]] = Field(description="As in a rubric file.")
    judge: str = Field("", description="The default judge of its questions.")


class CaseIn(Body):
    prompt: str = ""
    reply: str
    expected: str = ""


class ScoreIn(Body):
    cases: list[CaseIn] = Field(min_length=1, max_length=MAX_CASES)
    judge: str = ""


class ScoresOut(Schema):
    scores: list[dict[str, Any]]


class ReportOut(Schema):
    summary: dict[str, Any]
    pairs: list[dict[str, Any]]


class CorrectionIn(Body):
    pair: int = Field(description="An index into the report's pairs.")
    side: int = Field(description="0 for the reply that people preferred, 1 for the other.")
    criterion: str
    field: Literal["question", "when", "unless"] = "question"
    answer: bool


@router.get("", response=list[RubricOut])
def list_rubrics(request: Request) -> QuerySet[RubricVersion]:
    return actions.list_latest_versions()


@router.post("", response={201: RubricOut})
def import_rubric(request: Request, body: RubricIn) -> RubricVersion:
    """Store criteria as the next version of `name`."""
    rubric = validate_rubric({"criteria": body.criteria})
    judge = lookup.find_judge(body.judge) if body.judge else None
    return actions.save_rubric(body.name, rubric, user=request.user, note="Imported", judge=judge)


@router.post("/jobs/fit", response={201: JobOut})
def fit_rubric(request: Request, body: FitOptions) -> Job:
    return actions.submit_fit(body, request.user)


@router.post("/jobs/agreement", response={201: JobOut})
def measure_rubric_agreement(request: Request, body: AgreementOptions) -> Job:
    return actions.submit_agreement(body, request.user)


@router.get("/reports/{int:report}", response=ReportOut)
def get_rubric_report(request: Request, report: int) -> AgreementReport:
    """The `report` of a finished job's result, with the pairs on which the rubric disagrees most."""
    return get_object_or_404(AgreementReport, pk=report)


@router.post("/reports/{int:report}/corrections", response=RubricOut)
def correct_rubric_judgment(request: Request, report: int, body: CorrectionIn) -> RubricVersion:
    """Correct one of the judge's answers. That calibrates the criterion, in a new version."""
    row = get_object_or_404(AgreementReport, pk=report)
    return reports.correct_judgment(row, body.pair, body.side, body.criterion, body.field, body.answer, request.user)


@router.get("/{rubric}", response=RubricOut)
def get_rubric(request: Request, rubric: str) -> RubricVersion:
    return lookup.find_version(rubric)


@router.get("/{rubric}/export")
def export_rubric(request: Request, rubric: str) -> HttpResponse:
    return HttpResponse(dump_rubric(lookup.resolve_rubric(rubric).rubric), "application/yaml; charset=utf-8")


@router.post("/{rubric}/score", response=ScoresOut)
def score_by_rubric(request: Request, rubric: str, body: ScoreIn) -> dict[str, Any]:
    cases = [trials.build_case(case.prompt, case.reply, case.expected) for case in body.cases]
    results = trials.run_trials(lookup.resolve_rubric(rubric), body.judge, cases, str(request.user.pk))
    return {"scores": [trial.score.to_json() for trial in results]}


@router.delete("/{rubric}", response={204: None})
def delete_rubric(request: Request, rubric: str) -> None:
    """Delete every version of the rubric."""
    actions.delete_rubric(lookup.find_rubric(rubric))
