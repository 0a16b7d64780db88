import pytest

from webapp.catalog import actions as catalog
from webapp.jobs import actions as jobs


@pytest.fixture
def add(db, mock_endpoint):
    def add(name, text, **fields):
        mock_endpoint.set_script(name, text=text)
        return catalog.register(name, "endpoint", location=mock_endpoint.url, remote_name=name, **fields)

    return add


@pytest.fixture
def evaluate(command, run_jobs, monkeypatch):
    """The command, with this process as the worker."""
    wait = jobs.wait_for_job
    monkeypatch.setattr(jobs, "require_worker", lambda: None)
    monkeypatch.setattr(jobs, "wait_for_job", lambda job, progress: run_jobs() and wait(job))
    return lambda *arguments: command("eval", *arguments)
