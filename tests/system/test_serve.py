"""`serve` and the commands, as real processes."""

import json
import signal
import socket

import httpx
import psutil
import pytest

from tests.support.servers import wait_until
from tests.support.site import Site


def filter_alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def assert_one_line(done):
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_all_three_processes_end_with_serve(tmp_path, ending):
    with Site(tmp_path / "home").serve() as site:
        children = [site.find_process(role) for role in ("web", "engine", "worker")]
        assert {c.laddr.ip for p in children for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
        assert "Create the first admin" in httpx.get(site.read_first_admin_link()).text
        assert (site.home / "secret").stat().st_mode & 0o077 == 0
        site.processes[0].send_signal(ending)
        wait_until(lambda: not filter_alive(children))
        assert "Traceback" not in site.log.read_text()


def test_a_taken_port_and_a_second_serve_get_one_line(site):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "already in use" in assert_one_line(site.run("serve", "--port", listener.getsockname()[1]))
    assert "already running" in assert_one_line(site.run("serve", "--port", 0))


def test_commands_that_need_a_server_say_so(tmp_path):
    site = Site(tmp_path / "home")
    assert json.loads(site.run("model", "list", "--json").stdout) == []
    assert "whetstone serve" in assert_one_line(site.run("model", "add", "m", "some/model"))
    assert "invalid choice" in assert_one_line(site.run("user", "x", "--role", "boss"))
    assert "PUBLIC_URL" in assert_one_line(Site(site.home, PUBLIC_URL="example.org").run("job", "list"))


@pytest.mark.parametrize("line", ["--help", "user x", "job list", "model list", "dataset list", "project list"])
def test_a_light_command_loads_no_heavy_library(site, line):
    done = Site(site.home, **site.environment | {"PYTHONPROFILEIMPORTTIME": "1"}).run(*line.split())
    loaded = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert (done.returncode, "django" in loaded) == (0, True)
    assert not loaded & {"aiohttp", "celery", "ninja", "numpy", "pyarrow", "pydantic", "scipy", "torch", "transformers"}


def test_a_model_that_cannot_be_added_leaves_nothing(site, tmp_path):
    (tmp_path / "broken.arpa").write_text("\\data\\\nngram 1=1\n\n\\1-grams:\nnot-a-number word\n\\end\\\n")
    assert "line 5" in assert_one_line(site.run("model", "add", "broken", tmp_path / "broken.arpa")).lower()
    assert "broken" not in [model["name"] for model in site.run_command("model", "list")]


def test_the_web_process_never_loads_torch(site, site_llm):
    key = site.run_command("user", "torch-check", "--api-key")["api_key"]
    body = {"model": site_llm, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    reply = httpx.post(
        f"{site.url}/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}, timeout=300
    )
    assert reply.json()["usage"]["completion_tokens"] > 0
    loaded = {
        role: any("libtorch" in m.path for m in site.find_process(role).memory_maps())
        for role in ("web", "worker", "engine")
    }
    assert loaded == {"web": False, "worker": False, "engine": True}


@pytest.mark.parametrize(("name", "content_type"), [(None, "multipart/form-data; boundary=x"), ("user", "text/plain")])
def test_a_large_body_is_refused_before_it_is_sent(site, name, content_type):
    cookie = site.get_socket_options(name)["additional_headers"]["Cookie"] if name else ""
    head = f"POST /account/ HTTP/1.1\r\nHost: localhost\r\nCookie: {cookie}\r\nContent-Type: {content_type}\r\n"
    with socket.create_connection(("127.0.0.1", site.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Length: {2**30}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(1000)


def test_an_unknown_host_is_refused(site):
    assert httpx.get(f"{site.url}/sign-in/", headers={"Host": "elsewhere.example"}).status_code == 400


@pytest.mark.parametrize("public_url", ["", "https://whetstone.example.org"])
def test_the_deployment_check_is_clean(tmp_path, public_url):
    done = Site(tmp_path / "home", PUBLIC_URL=public_url).run("check", "--deploy", "--fail-level", "WARNING")
    assert done.returncode == 0, done.stderr


def test_the_migrations_match_the_models(site):
    done = site.run("makemigrations", "--check", "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_home_that_others_can_read_keeps_its_data_private(tmp_path):
    site = Site(tmp_path / "home", migrate=True)
    site.home.chmod(0o755)
    site.run_command("user", "somebody")
    assert [(site.home / name).stat().st_mode & 0o077 for name in ("whetstone.sqlite3", "files", "secret")] == [0] * 3


def test_the_web_process_starts_without_its_slowest_imports(tmp_path):
    site = Site(tmp_path / "home", PYTHONPROFILEIMPORTTIME="1")
    with site.serve(role="web"):
        imported = {line.rpartition("|")[2].strip() for line in site.log.read_text().splitlines()}
    assert "uvicorn" in imported and imported.isdisjoint({"aiohttp", "numpy", "jsonschema", "torch", "transformers"})
