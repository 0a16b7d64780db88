"""Fixtures for tests that run Django in their own process."""

import io
import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test import Client

from webapp.accounts import keys
from webapp.accounts.models import User
from webapp.jobs import actions, leases
from webapp.jobs.execution import execute

JSON = "application/json"


@pytest.fixture(autouse=True)
def no_files_of_earlier_jobs():
    """Each test's jobs are numbered from the same start."""
    shutil.rmtree(settings.HOME / "files" / "jobs", ignore_errors=True)


@pytest.fixture
def users(db):
    """.user, .other (a second user), .annotator and .admin"""
    roles = {"user": "user", "other": "user", "annotator": "annotator", "admin": "admin"}
    return SimpleNamespace(**{name: User.objects.create(username=name, role=role) for name, role in roles.items()})


@pytest.fixture
def signed_in(db):
    """signed_in(people.admin) is a test client with that person's session."""

    def make(user):
        client = Client()
        client.force_login(user)
        return client

    return make


@pytest.fixture
def api(db, monkeypatch):
    """api(people.admin) is a test client with a key of that person's. Post JSON with `content_type=JSON`."""
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)  # It would end the test's transaction.
    return lambda user: Client(headers={"Authorization": f"Bearer {keys.create(user, 'test')}"})


@pytest.fixture
def run_jobs(db):
    """run_jobs() runs every queued job in this process, as a worker would in a fresh one, and returns them."""

    def run():
        ran = []
        while job := actions.list_ready_jobs().first():
            assert leases.claim(job, "test")
            job.refresh_from_db()
            execute(job)
            job.refresh_from_db()
            ran.append(job)
        return ran

    return run


@pytest.fixture
def command(db):
    """command("user", "x") runs a command in this process with --json and returns its value."""

    def run(*arguments):
        output = io.StringIO()
        call_command(*map(str, arguments), "--json", stdout=output)
        return json.loads(output.getvalue())

    return run


@contextmanager
def record_row_changes():
    changes = []

    def watch(execute, sql, parameters, many, context):
        result = execute(sql, parameters, many, context)
        if sql.startswith("INSERT") or (sql.startswith(("UPDATE", "DELETE")) and context["cursor"].rowcount):
            changes.append(sql)
        return result

    with connection.execute_wrapper(watch):
        yield changes
