"""Every URL and socket, tried by a stranger, another user, an annotator and an admin. A new route must be listed."""

import pkgutil
import secrets
from importlib import import_module

import pytest
from django.conf import settings
from django.db import transaction
from django.test import Client
from django.urls import get_resolver, reverse
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from annotate import work
from tests.support.annotation import make_project, make_question
from tests.support.fixtures import record_row_changes
from tests.support.visitors import Visitor
from tests.system import routes as listed
from webapp.accounts import keys
from webapp.arena.actions import battles
from webapp.catalog.actions import register
from webapp.chat.models import Conversation, Message
from webapp.datasets import versions
from webapp.evals import actions as evaluations
from webapp.evals.options import EvaluationOptions
from webapp.evals.planning import plan_options

PRIVATE = "a private remark"
SOCKETS = ["chat/socket/", "arena/socket/"]
APPS = [import_module(f"{listed.__name__}.{module.name}") for module in pkgutil.iter_modules(listed.__path__)]
ACCESS = {name: access for app in APPS for access, names in app.ROUTES.items() for name in names.split()}
# The status with which each person is turned away. Whoever is not named gets in. `user` owns the private things.
EVERYONE = ("stranger", "user", "other", "annotator", "admin")
REFUSALS = {
    "public": {},
    "token": dict.fromkeys(EVERYONE, 401),
    "user": {"stranger": 401},
    "owner": {"stranger": 401, "other": 404, "annotator": 404, "admin": 404},
    "annotator": {"stranger": 401, "user": 403, "other": 403},
    "assignee": {"stranger": 401, "user": 403, "other": 403, "admin": 404},
    "admin": {"stranger": 401, "user": 403, "other": 403, "annotator": 403},
    "admin-owned": {"stranger": 401, "user": 404, "other": 404, "annotator": 404},
}


def iter_routes(patterns=None, prefix=""):
    for pattern in get_resolver().url_patterns if patterns is None else patterns:
        if hasattr(pattern, "url_patterns"):
            yield from iter_routes(pattern.url_patterns, f"{pattern.namespace}:")
        else:
            yield f"{prefix}{pattern.name}", list(pattern.pattern.converters)


def test_every_route_is_listed():
    assert sorted(name for name, _ in iter_routes()) == sorted(ACCESS)
    modules = [import_module(f"{app}.urls") for app in settings.WHETSTONE_APPS]
    assert [str(route.pattern) for m in modules for route in getattr(m, "websocket_urlpatterns", [])] == SOCKETS


@pytest.fixture
def addresses(users, mock_endpoint):
    """Each route's URL, with one of everything for it to point at."""
    fields = {"location": mock_endpoint.url, "remote_name": "mock", "published": True}
    model = register("child", "endpoint", parent=register("parent", "endpoint", **fields), **fields)
    keys.create(users.user, PRIVATE)
    chat = Conversation.objects.create(owner=users.user, title=PRIVATE, model_name="child", system_prompt=PRIVATE)
    question = Message.objects.create(conversation=chat, owner=users.user, role="user", text=PRIVATE)
    reply = Message.objects.create(conversation=chat, owner=users.user, role="assistant", text=PRIVATE, parent=question)
    Conversation.objects.update(leaf=reply.pk)
    battle = battles.start_battle(users.user, secrets.token_hex(), PRIVATE).turn.battle
    version = versions.freeze("data", [make_question(number) for number in range(40)])
    [evaluation] = evaluations.start_evaluations(
        plan_options(EvaluationOptions(models=[model.name], task="questions", dataset=version.name))
    )
    project = make_project()
    lease = work.lease_tasks(project.pk, users.annotator).leases[0]
    shared = {
        "token": "x",
        "rest": "x",
        "name": "child",
        "slug": "predict",
        "method": "sft",
        "kind": "csv",
        "message": reply.pk,
    }
    shared |= {"project_id": project.pk, "assignment_id": lease.pk, "task_id": lease.task_id}
    rows = {"accounts": users.other, "jobs": evaluation.job, "datasets": version, "chat": chat, "arena": battle}
    rows |= {"evals": evaluation, "evals:suite": model, "arena:match": model}
    rows["accounts:revoke_key"] = users.user.api_keys.get()
    app_parameters = {
        name: values for app in APPS if hasattr(app, "parameters") for name, values in app.parameters(users).items()
    }

    def build_url(name, parameters):
        values = (
            shared
            | {"pk": (rows.get(name) or rows.get(name.partition(":")[0], model)).pk}
            | app_parameters.get(name, {})
        )
        return reverse(name, kwargs={parameter: values[parameter] for parameter in parameters})

    return {name: build_url(name, parameters) for name, parameters in iter_routes()}


@pytest.mark.parametrize("who", EVERYONE)
def test_nobody_gets_where_they_do_not_belong(users, signed_in, addresses, monkeypatch, who):
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)  # It would end the test's transaction.
    for name, build_url in addresses.items():
        refusal = REFUSALS[ACCESS[name]].get(who)
        for method in "GET", "POST":
            with transaction.atomic():
                client = Client() if who == "stranger" else signed_in(getattr(users, who))
                with record_row_changes() as changes:
                    body = '{"draft": ""}' if method == "POST" else ""
                    response = client.generic(method, build_url, body, "application/json", headers={"Accept": "*/*"})
                    content = response.getvalue()
                transaction.set_rollback(True)
            case = f"{method} {name} as {who}: {response.status_code}"
            if refusal:
                assert response.status_code == refusal or (refusal, response.status_code) == (404, 405), case
            else:
                assert response.status_code not in (401, 403, 500), case
                assert response.status_code != 404 or ACCESS[name] not in ("owner", "assignee"), case
            assert who == "user" or PRIVATE.encode() not in content, case
            assert "default-src 'none'" in response["Content-Security-Policy"], case
            if method == "GET" or refusal:
                assert not changes, case


@pytest.mark.parametrize("path", SOCKETS)
@pytest.mark.parametrize("change", [{"additional_headers": {}}, {"origin": None}, {"origin": "http://127.0.0.1:1"}])
def test_a_socket_needs_a_session_and_our_own_origin(site, path, change):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{site.port}/{path}", **site.get_socket_options("user") | change)


def test_an_unknown_socket_is_refused(site):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{site.port}/nothing/", **site.get_socket_options("user"))


@pytest.mark.parametrize("path", SOCKETS)
def test_a_disabled_account_loses_its_socket(site, path):
    name = f"leaving-{SOCKETS.index(path)}"
    with Visitor(site, name).open_socket(path) as socket:
        assert socket.call("ping") == {}
        site.run_command("user", name, "--no-active")
        with pytest.raises(ConnectionClosed, match="4401"):
            socket.receive()


def test_a_socket_does_not_reach_another_persons_replies(site, site_ngram, mock_endpoint):
    site.run_command("model", "add", "walked", mock_endpoint.url)
    owner = Visitor(site, "user")
    chat = owner.send_chat(site_ngram, PRIVATE)
    mock_endpoint.set_script(delay=2)
    answer = owner.start_battle(PRIVATE, [site_ngram, "walked"])
    site.run_command("model", "archive", "walked")
    about_chat = {"conversation": chat.conversation, "message": chat.reply, "reply": chat.reply, "model": site_ngram}
    verbs = "view send edit regenerate continue fork switch rate rewrite pick withdraw follow stop"
    attempts = [(SOCKETS[0], verb, about_chat | {"text": "x"}) for verb in verbs.split()]
    about_battle = {"battle": answer.battle, "turns": 1, "prompt": "x", "reply": answer.reply}
    attempts += [(SOCKETS[1], verb, about_battle) for verb in ("send", "follow", "stop")]
    for who in "other", "annotator", "admin":
        for path, verb, fields in attempts:
            with Visitor(site, who).open_socket(path) as socket:
                assert "no such" in socket.call(verb, key=secrets.token_hex(16), **fields).get("error", ""), (who, verb)
