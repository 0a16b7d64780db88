from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db import connection
from django.utils import timezone
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.support.deployments import send_chat
from tests.support.servers import serve_app
from tests.support.tuning import make_sentences
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.deployments import sweeps
from webapp.deployments.models import RefreshRecipe, RefreshRun
from webapp.jobs.models import Job


@pytest.fixture
def run(deployment_command, mock_models, tiny_model, monkeypatch):
    monkeypatch.setattr("training.methods.language.SAMPLE_TOKENS", 2)
    catalog.register("tiny", "causal", location=str(tiny_model))
    deployment_command("create", "--model", "hosted")
    return deployment_command


@pytest.fixture
def webhook():
    """Its URL, and the payloads that it has received."""
    payloads = []

    async def receive(request):
        payloads.append(await request.json())
        return Response()

    with serve_app(Starlette(routes=[Route("/secret", receive, methods=["POST"])])) as url:
        yield f"{url}/secret", payloads


def test_a_refresh_trains_on_clean_traffic_and_offers_a_candidate_once(
    caller, run, webhook, run_jobs, users, signed_in
):
    url, payloads = webhook
    for prompt, _ in make_sentences(6):
        send_chat(caller, prompt, store=True)
    for text, feedback in [
        ("Write to kim@example.org", {"correction": "Done."}),
        ("Write to kim@example.org", {}),
        ("A disliked one", {"rating": "down"}),
    ]:
        completion = send_chat(caller, text, store=True)
        caller.post(f"/chat/completions/{completion.id}/feedback", body=feedback, cast_to=object)
    send_chat(caller, "Never stored")

    result = run("refresh", "--base-model", "tiny", "--webhook", url, "--wait")
    records = list(versions.read(versions.find("support-traffic")))
    assert (len(records), records[0].responses[0].text) == (7, "Done.") and "kim@" not in records[0].prompt
    description = run("show")
    assert (description["model"], description["candidate_model"]) == ("hosted", result["model"])
    assert (description["traffic"], description["shadow"]) == (0, False)
    sweeps.advance_refreshes()
    run_jobs()
    assert [(payload["outcome"], payload["revision"]) for payload in payloads] == [("offered", 2)]
    assert "secret" not in str([description, *Job.objects.values()])
    assert "is offered as revision 2" in signed_in(users.admin).get("/overview/").text
    assert run("refresh", "--wait")["outcome"] == "unchanged"


def test_several_processes_start_a_due_refresh_once(transactional_db, run):
    run("refresh", "--base-model", "tiny", "--schedule", "0 3 * * 1")
    assert not Job.objects.exists()
    RefreshRecipe.objects.update(next_run=timezone.now() - timedelta(days=20))

    def sweep(_):
        try:
            sweeps.advance_refreshes()
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sweep, range(4)))
    assert RefreshRun.objects.count() == Job.objects.count() == 1
    assert RefreshRecipe.objects.get().next_run > timezone.now()
    with pytest.raises(CommandError, match="running already"):
        run("refresh")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Name one to start from with --base-model"),
        (["--base-model", "small"], "is neither"),
        (["--base-model", "tiny", "--schedule", "0 3 30 2 *"], "not a cron expression"),
        (["--base-model", "tiny", "--schedule", "daily"], "five fields"),
        (["--webhook", "example"], "http://"),
    ],
)
def test_a_bad_recipe_is_refused(run, options, message):
    with pytest.raises(CommandError, match=message):
        run("refresh", *options)
