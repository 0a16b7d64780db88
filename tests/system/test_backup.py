"""Backups, and the homes that releases have made."""

import json
import math
import shutil
import tarfile
import zipfile

import httpx
import pytest

from tests.support.load import Load
from tests.support.release_home import PASSWORD, fetch_response
from tests.support.site import CORPUS, ROOT, Site, create_database
from tests.support.visitors import Visitor

RELEASES = sorted((ROOT / "tests/releases").iterdir())
PAGES = "/projects/1/", "/models/3/", "/jobs/2/", "/benchmarks/runs/1/", "/datasets/feedback/", "/leaderboard/"
AS_LM_EVAL = f"""
from inference.protocol import Continuation, Score
from webapp.catalog.actions import find_model
from webapp.runtime import engine
items = [Continuation(context="", text={CORPUS!r})]
print(engine.get_client().query(Score(model=find_model("tuned").to_spec(), items=items, lm_eval=True))[0].logprob)
"""


def unpack_release(release, home):
    with tarfile.open(release / "home.tar.gz") as archive:
        archive.extractall(home, filter="data")
    return Site(home)


def read_contents(site, target):
    """Every row and file, by way of a new backup."""
    site.run_command("backup", target)
    with zipfile.ZipFile(target) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if "/" in name}
    return {
        name: [*map(json.loads, data.splitlines())] if name.startswith("tables/") else data
        for name, data in members.items()
    }


def assert_holds(now, then, where):
    """`now` may have fields that `then` lacks."""
    if isinstance(then, dict):
        for name in then.keys() - {"url"}:  # A link names the port.
            assert_holds(now[name], then[name], f"{where} {name}")
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair, where)
    else:
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then), where


def assert_works(site, release, tmp_path, models):
    expected = json.loads((release / "expected.json").read_text())
    assert site.run("dataset", "export", "ranked", "--format", "trl").stdout == expected["dataset"]
    (tmp_path / "pets.txt").write_text(CORPUS)
    for name in models:
        measured = site.run_command("perplexity", name, tmp_path / "pets.txt")
        if (release.name, name) == ("0.1.0", "tuned"):  # That release started an LLM's document as lm-eval does.
            measured["perplexity"] = math.exp(-float(site.run_python(AS_LM_EVAL)) / measured["tokens"])
        assert measured["perplexity"] == pytest.approx(expected["perplexity"][name], rel=1e-4)
    assert site.create_api_client(expected["api_key"]).get("/v1/models").is_success
    for path, body, answer in expected.get("calls", []):
        assert_holds(fetch_response(site.create_api_client(expected["admin_key"]), path, body), answer, path)
    with httpx.Client(base_url=site.url, timeout=60) as browser:
        browser.get("/sign-in/")
        form = {"username": "user", "password": PASSWORD, "csrfmiddlewaretoken": browser.cookies["whetstone_csrf"]}
        browser.post("/sign-in/", data=form)
        assert browser.get("/chat/1/export.md").text == expected["chat"]
        assert "/chat/1/" in browser.get("/chat/list/", params={"q": "café"}).text
        if "chats" in expected:
            assert_holds(browser.get("/chat/export.json").json(), expected["chats"], "chats")
    assert Visitor(site, "user").send_chat("pets", "The cat").conversation == expected["rows"]["chat.conversation"] + 1
    admin = site.create_http_client("admin")
    for path in [*PAGES, *expected.get("pages", [])]:
        assert admin.get(path).status_code == 200, path


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_home_and_the_backup_of_each_release_open_whole(release, tmp_path, postgres, minio):
    site = unpack_release(release, tmp_path / "home")
    original = read_contents(site, tmp_path / "original.zip")
    for table, count in json.loads((release / "expected.json").read_text())["rows"].items():
        assert len(original[f"tables/{table}.jsonl"][1:]) == count, table  # The first line names the columns.
    with site.serve():
        assert_works(site, release, tmp_path, ["pets", "tuned"])

    team = Site(tmp_path / "team", DATABASE_URL=create_database(postgres.url), **minio.create_bucket())
    team.run_command("restore", release / "backup.zip")
    assert read_contents(team, tmp_path / "team.zip") == original
    if release != RELEASES[-1]:  # From here on, every release's data is in today's format.
        return
    back = Site(tmp_path / "back")
    back.run_command("restore", tmp_path / "team.zip")
    assert read_contents(back, tmp_path / "back.zip") == original
    team.run_command("restore", tmp_path / "back.zip", "--replace")
    with team.serve():
        assert_works(team, release, tmp_path, ["pets"])


def test_postgres_takes_a_deployment_before_the_revision_that_it_refers_to(tmp_path, postgres):
    site = Site(tmp_path / "home", DATABASE_URL=create_database(postgres.url))
    code = f"""
from pathlib import Path
from django.core.management import call_command
from webapp.site.backup.restoring import layout
list_models = layout.list_backup_models
layout.list_backup_models = lambda apps: sorted(list_models(apps), key=lambda model: model._meta.db_table)
call_command("restore", Path({str(RELEASES[-1] / "backup.zip")!r}))
"""
    site.run_python(code)
    assert site.run_command("deployment", "show", "support")["revision"] == 2


def test_nothing_is_overwritten_unasked_or_by_a_damaged_backup(tmp_path):
    site, good = Site(tmp_path / "home"), RELEASES[-1] / "backup.zip"
    site.run_command("user", "resident")
    assert "holds data" in site.run("restore", good).stderr
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(tmp_path / "damaged.zip", "w") as damaged:
        for name in source.namelist():
            damaged.writestr(name, source.read(name)[:-9] if name == "tables/chat.message.jsonl" else source.read(name))
    (tmp_path / "cut.zip").write_bytes(good.read_bytes()[:5000])
    for name in "damaged.zip", "cut.zip":
        assert "not a whole Whetstone backup" in site.run("restore", tmp_path / name, "--replace").stderr
    names = "from webapp.accounts.models import User; print(*User.objects.order_by('username'))"
    assert site.run_python(names) == "resident"
    assert "exists already" in site.run("backup", tmp_path / "cut.zip").stderr
    site.run_command("restore", good, "--replace")
    assert site.run_python(names) == "admin annotator user"


def test_a_backup_taken_under_load_is_consistent(tmp_path, mock_endpoint):
    site = Site(tmp_path / "home", DJANGO_SETTINGS_MODULE="tests.support.probe")
    with site.serve(), Load(site, mock_endpoint) as load:
        before = len(load.acknowledged["rank"])
        site.run_command("backup", tmp_path / "live.zip")
        assert "is running" in site.run("restore", tmp_path / "live.zip", "--replace").stderr
        load.assert_nothing_is_lost_or_doubled()
    assert (tmp_path / "live.zip").stat().st_mode & 0o077 == 0
    copy = Site(tmp_path / "copy")
    copy.run_command("restore", tmp_path / "live.zip")
    assert (
        len(
            json.loads(
                copy.run_python("from tests.support.annotation import *; print(json.dumps(list_stored_answers(1)))")
            )
        )
        >= before
    )
    assert (copy.home / "secret").read_text() == (site.home / "secret").read_text()


def test_a_killed_backup_leaves_nothing(tmp_path):
    site, directory = unpack_release(RELEASES[-1], tmp_path / "home"), tmp_path / "backups"
    directory.mkdir()
    with pytest.raises(AssertionError):
        site.run_python(
            "import os, pathlib; from webapp.site.backup.writing import create_backup\n"
            f"create_backup(pathlib.Path({str(directory)!r}, 'b.zip'), lambda done, *_: done > 2 "
            f"and os.kill(os.getpid(), 9))"
        )
    assert not list(directory.iterdir())


def test_a_backup_fails_when_a_models_files_are_missing(tmp_path):
    site = unpack_release(RELEASES[-1], tmp_path / "home")
    key = site.run_python("from webapp.catalog.actions import find_model; print(find_model('tuned').adapter)")
    directory = site.home / "files" / key
    for remove in next(directory.glob("*.safetensors")).unlink, lambda: shutil.rmtree(directory):
        remove()
        assert "“tuned”" in site.run("backup", tmp_path / "b.zip").stderr
    assert not list(tmp_path.glob("*b.zip*"))


def test_a_database_from_a_later_release_is_refused(tmp_path):
    site = Site(tmp_path / "home")
    site.run_python(
        "from django.db import connection; from django.db.migrations.recorder import MigrationRecorder\n"
        "MigrationRecorder(connection).record_applied('chat', '9999_later')"
    )
    assert "newer Whetstone" in site.run("job", "list").stderr
