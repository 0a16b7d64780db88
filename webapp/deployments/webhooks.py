"""Telling another service that a refresh has ended. A job sends the request, so that an outage delays only that."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

from inference.errors import Refused, Unavailable
from webapp.deployments.models import RefreshRecipe, RefreshRun
from webapp.deployments.options import NotificationOptions
from webapp.jobs import actions as jobs
from webapp.jobs.run import Run
from webapp.runtime import addresses

TIMEOUT_SECONDS = 15


def validate_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise Refused("--webhook must be an http:// or https:// URL.")
    return url


def submit_notification(refresh_run: RefreshRun) -> None:
    if RefreshRecipe.objects.filter(deployment=refresh_run.deployment).exclude(webhook="").exists():
        options = NotificationOptions(refresh_run_id=refresh_run.pk)
        jobs.submit("deployment-notify", f"Call the webhook of {refresh_run.deployment}", options)


def send_notification(run: Run) -> dict[str, Any]:
    """The URL is often a secret, so it is read here and appears in no job's options and in no error."""
    refresh_run = RefreshRun.objects.filter(pk=run.get_options(NotificationOptions).refresh_run_id).first()
    recipe = refresh_run and RefreshRecipe.objects.filter(deployment=refresh_run.deployment).first()
    if not (refresh_run and recipe and recipe.webhook):
        raise Refused("The webhook has been removed.")
    payload = {
        "event": "deployment.refresh",
        "id": refresh_run.pk,
        "deployment": refresh_run.deployment.name,
        "outcome": refresh_run.outcome,
        "revision": refresh_run.list_jobs()[-1].result.get("revision"),
        "text": f"Refresh of {refresh_run.deployment}: {refresh_run.message}",
        "url": addresses.build_public_url(refresh_run.deployment.get_absolute_url()),
    }
    status = asyncio.run(_post_json(recipe.webhook, payload))
    if status >= 300:
        is_transient = status == 429 or status >= 500
        raise (Unavailable if is_transient else Refused)(f"The webhook answered with HTTP status {status}.")
    return {"http_status": status}


async def _post_json(url: str, payload: dict[str, Any]) -> int:
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=url.startswith("https:")) as session,
            session.post(url, json=payload, allow_redirects=False) as response,
        ):
            return response.status
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unavailable(f"The webhook cannot be reached ({type(error).__name__}).") from None
