import pytest

from tests.support.deployments import caller, mock_models, web_url  # noqa: F401
from tests.support.mock_endpoint import get_last_text
from training.records import Record, Response
from webapp.datasets import versions
from webapp.jobs import actions as jobs


def route_ticket(body):
    """The right queue for "ticket N"."""
    return ("cards", "loans")[int(get_last_text(body).split()[-1]) % 2]


@pytest.fixture
def tickets(mock_models):  # noqa: F811
    """A test set of 40 tickets, which both mock models answer correctly."""
    prompts = [[{"role": "user", "content": f"ticket {number}"}] for number in range(40)]
    records = [Record(prompt, [Response(route_ticket({"messages": prompt}))]) for prompt in prompts]
    mock_models.hosted.script.text = mock_models.small.script.text = route_ticket
    return versions.freeze("tickets", records, test_set=True)


@pytest.fixture
def deployment_command(command, run_jobs, monkeypatch):
    """deployment_command("update", "--model", "small") runs that on "support", and does the worker's work."""
    wait_for_job = jobs.wait_for_job
    monkeypatch.setattr(jobs, "require_worker", lambda: None)
    monkeypatch.setattr(jobs, "wait_for_job", lambda job, progress: (run_jobs(), wait_for_job(job, progress))[1])
    return lambda verb, *options: command("deployment", verb, "support", *options)
