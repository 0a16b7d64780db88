"""Real Whetstone processes, each site in a home of its own."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.migrated_database import DATABASE_NAME, get_migrated_database
from tests.support.servers import wait_until
from webapp.runtime import child_process

ROOT = Path(__file__).parents[2]
CORPUS = """The cat sat on the mat. The dog sat on the rug. The cat saw the dog and ran home.
A bird sang in the tree. The dog saw the bird and barked. The cat slept in the sun all day.
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def create_database(server_url):
    """The URL of an empty database on a PostgreSQL server."""
    import psycopg

    name = f"d{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server_url.rpartition('/')[0]}/{name}"


class Site:
    """`with Site(directory).serve() as site:` runs the three processes. Keyword arguments are environment variables."""

    def __init__(self, home, *, migrate=False, **environment):
        """With `migrate`, the first command creates the database. Otherwise a migrated one is copied in."""
        self.migrate = migrate
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "WHETSTONE_HOME": str(home),
            "DJANGO_SETTINGS_MODULE": "webapp.settings",
            "DATABASE_URL": "",
            "PYTHONPATH": str(ROOT),
        } | environment
        self.log = self.home.with_suffix(".log")
        self.processes = []
        self._sessions = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        if self.log.exists() and (error[0] or "PYTEST_VERSION" in os.environ):
            print(self.log.read_text())

    def _prepare_database(self):
        database = self.home / DATABASE_NAME
        if not (self.migrate or self.environment["DATABASE_URL"] or database.exists()):
            shutil.copy(get_migrated_database(), database)

    def start(self, *arguments):
        if arguments[0] != "engine":
            self._prepare_database()
        with self.log.open("ab") as log:
            line = ["-m", "webapp", *map(str, arguments)]
            process = child_process.spawn(line, self.environment, stdout=log, stderr=log, start_new_session=True)
        self.processes.append(process)
        return process

    def serve(self, *options, starter=False, role="serve"):
        process = self.start(role, "--port", self.port, *options, *["--no-starter"] * (not starter))
        wait_until(lambda: self.is_healthy() or process.poll() is not None, 180)
        assert process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        child_process.terminate(*self.processes, timeout=20)
        self.processes.clear()

    def is_healthy(self):
        try:
            return httpx.get(f"{self.url}/healthz").status_code == 200
        except httpx.TransportError:
            return False

    def find_process(self, role):
        """The "web", "engine" or "worker" child of `serve`, or None while it is being restarted."""
        for child in psutil.Process(self.processes[0].pid).children():
            try:
                if role in child.cmdline():
                    return child
            except psutil.Error:
                continue
        return None

    def read_first_admin_link(self):
        return wait_until(lambda: re.findall(r"http\S+/join/\S+", self.log.read_text()))[-1]

    def run(self, *arguments):
        """A command's CompletedProcess, whether or not it succeeds."""
        self._prepare_database()
        line = [sys.executable, "-P", "-m", "webapp", *map(str, arguments)]
        return subprocess.run(line, env=os.environ | self.environment, capture_output=True, text=True, timeout=400)

    def run_command(self, *arguments):
        """A command's --json value."""
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def run_python(self, code):
        """Run code with Django set up on this site's database, and return what it prints."""
        self._prepare_database()
        code = f"import django; django.setup(); from webapp.storage import schema; schema.ensure_current()\n{code}"
        done = subprocess.run(
            [sys.executable, "-c", code], env=os.environ | self.environment, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def sign_in(self, *names):
        """Make accounts with sessions. A name's start gives its role: "admin", "annotator-3", otherwise a user."""
        if new := [name for name in names if name not in self._sessions]:
            self._sessions |= json.loads(self.run_python(f"from tests.support.sessions import main; main({new!r})"))

    def get_cookies(self, name):
        self.sign_in(name)
        return {"whetstone_session": self._sessions[name], "whetstone_csrf": "c" * 32}

    def create_http_client(self, name):
        """An httpx client that is signed in and passes the CSRF check."""
        headers = {"X-CSRFToken": "c" * 32}
        return httpx.Client(base_url=self.url, cookies=self.get_cookies(name), headers=headers, timeout=120)

    def create_api_client(self, key):
        """An httpx client that sends an API key."""
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=300)

    def get_socket_options(self, name):
        """For websockets' `connect(site.url.replace("http", "ws") + path, **options)`."""
        cookie = "; ".join(f"{key}={value}" for key, value in self.get_cookies(name).items())
        return {"origin": self.url, "additional_headers": {"Cookie": cookie}, "open_timeout": 60}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """One `serve` for the whole run, with no models. Name what you add so that no other test collides with it."""
    server = os.environ.get("TEST_DATABASE_URL")
    with Site(
        tmp_path_factory.mktemp("site") / "home", DATABASE_URL=create_database(server) if server else ""
    ).serve() as running:
        running.sign_in("admin", "annotator", "user", "other")
        yield running


@pytest.fixture(scope="session")
def site_llm(site, tiny_model):
    """The name of the tiny model, in int8, on the shared site."""
    return site.run_command("model", "add", "tiny", tiny_model)["name"]


@pytest.fixture(scope="session")
def site_ngram(site, tmp_path_factory):
    """The name of a small n-gram model on the shared site."""
    corpus = tmp_path_factory.mktemp("corpus") / "pets.txt"
    corpus.write_text(CORPUS * 3)
    site.run_command("ngram", "train", "pets", corpus, "--order", "3")
    site.run_command("model", "publish", "pets")
    return "pets"
