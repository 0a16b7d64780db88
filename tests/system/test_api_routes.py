"""Every operation of the django-ninja API, tried with no key, with a session, and with a key of each role."""

import pkgutil
import re
from importlib import import_module

import pytest
from django.db import transaction
from django.test import Client

from tests.support.fixtures import record_row_changes
from tests.system import routes as listed
from webapp.accounts.models import Role
from webapp.api.routes import get_openapi_schema

APPS = [import_module(f"{listed.__name__}.{module.name}") for module in pkgutil.iter_modules(listed.__path__)]
ROLES = {name: role for app in APPS for role, names in getattr(app, "API", {}).items() for name in names.split()}
OPERATIONS = [
    (operation["operationId"], method.upper(), re.sub(r"\{\w+\}", "1", path), operation["x-role"])
    for path, methods in get_openapi_schema()["paths"].items()
    for method, operation in methods.items()
]


def test_every_operation_is_listed_with_its_role():
    assert sorted((name, role) for name, _, _, role in OPERATIONS) == sorted(ROLES.items())


@pytest.mark.parametrize("who", ["stranger", "session", *Role.values])
def test_nobody_calls_what_is_not_for_them(users, signed_in, api, who):
    user = getattr(users, who, None)
    client = api(user) if user else signed_in(users.admin) if who == "session" else Client()
    for name, method, url, _ in OPERATIONS:
        with transaction.atomic():
            with record_row_changes() as changes:
                response = client.generic(method, url, "" if method == "GET" else "{}", "application/json")
            transaction.set_rollback(True)
        case = f"{method} {url} as {who}: {response.status_code}"
        refusal = 401 if user is None else None if user.has_role(ROLES[name]) else 403
        assert response.status_code == refusal if refusal else response.status_code in (200, 201, 204, 400, 404), case
        if response.status_code >= 400:
            assert response.json()["error"]["message"], case
        if refusal or method == "GET":
            assert not [sql for sql in changes if not re.search("accounts_(counter|apikey)", sql)], case


def test_the_description_is_served(client):
    served = client.get("/api/openapi.json").json()
    assert served["components"]["securitySchemes"]["ApiKey"]["scheme"] == "bearer"
    assert "/api/jobs/{job}" in served["paths"]
