"""The calls under /api/deployments and /api/usage."""

from typing import Any

from ninja import Field, Query, Schema

from webapp.accounts.access import Request
from webapp.accounts.models import ApiKey
from webapp.api.operations.models import find_any
from webapp.api.routing import Body, JobOut, Router
from webapp.deployments import actions, billing, descriptions, lookup, refresh, reports
from webapp.deployments.options import DeploymentChanges, KeyLimits, NewDeployment, Prices, RecipeOptions
from webapp.jobs.models import Job

router = Router()
usage_router = Router()


class RollbackIn(Body):
    revision: int | None = Field(None, ge=1, lt=2**31, description="By default, the one before.")


TO_PREVIOUS = RollbackIn(revision=None)


class UsageQuery(Schema):
    span: reports.SpanName = "month"
    deployment: str = ""
    model: str = ""
    key: int | None = Field(None, ge=1, lt=2**63)


@router.get("", response=list[dict[str, Any]])
def list_deployments(request: Request) -> list[dict[str, Any]]:
    return descriptions.list_summaries()


@router.post("", response={201: dict[str, Any]})
def create_deployment(request: Request, body: NewDeployment) -> dict[str, Any]:
    """With `min_accuracy`, it answers once the `job` in the response is done."""
    return _describe_result(actions.create_deployment(body.name, body, request.user))


@router.post("/{path:deployment}/rollback")
def roll_back_deployment(request: Request, deployment: str, body: RollbackIn = TO_PREVIOUS) -> dict[str, Any]:
    """End a rollout, or else return to the revision before. It takes effect at once."""
    row = lookup.find_deployment(deployment)
    actions.roll_back(row, body.revision)
    return descriptions.describe_deployment(row)


@router.post("/{path:deployment}/refresh", response={201: JobOut})
def refresh_deployment(request: Request, deployment: str) -> Job:
    """Gives the first of three jobs. The deployment's `refresh` says how the run ended."""
    return refresh.start_refresh(lookup.find_deployment(deployment), request.user).job


@router.patch("/{path:deployment}/recipe")
def change_refresh_recipe(request: Request, deployment: str, body: RecipeOptions) -> dict[str, Any]:
    row = lookup.find_deployment(deployment)
    refresh.save_recipe(row, body)
    return descriptions.describe_deployment(row)


@router.get("/{path:deployment}")
def get_deployment(request: Request, deployment: str) -> dict[str, Any]:
    return descriptions.describe_deployment(lookup.find_deployment(deployment))


@router.patch("/{path:deployment}")
def update_deployment(request: Request, deployment: str, body: DeploymentChanges) -> dict[str, Any]:
    """If the revision must be tested first, the response names the `job`, which fails if the revision is refused."""
    return _describe_result(actions.update_deployment(lookup.find_deployment(deployment), body, request.user))


@router.delete("/{path:deployment}", response={204: None})
def delete_deployment(request: Request, deployment: str) -> None:
    actions.delete_deployment(lookup.find_deployment(deployment))


def _describe_result(result: actions.ChangeResult) -> dict[str, Any]:
    return descriptions.describe_deployment(result.deployment) | {"job": result.job and result.job.pk}


@usage_router.get("")
def get_usage(request: Request, query: Query[UsageQuery]) -> dict[str, Any]:
    """Totals of the last day, month or year, and the same by period, deployment, model and key."""
    return reports.build_report(query.span, deployment=query.deployment, model=query.model, key=query.key)


@usage_router.put("/prices/{path:model}")
def set_model_prices(request: Request, model: str, body: Prices) -> dict[str, Any]:
    row = find_any(model)
    billing.set_prices(row, body)
    return billing.describe_prices(row)


@usage_router.get("/keys", response=list[dict[str, Any]])
def list_key_limits(request: Request) -> list[dict[str, Any]]:
    return [billing.describe_key(key) for key in ApiKey.objects.select_related("user", "limit").order_by("pk")]


@usage_router.put("/keys/{int:key}")
def set_key_limits(request: Request, key: int, body: KeyLimits) -> dict[str, Any]:
    """A limit that is left out is removed."""
    row = billing.find_key(key)
    billing.set_key_limits(row, body)
    return billing.describe_key(row)
