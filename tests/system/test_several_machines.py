"""Two web processes behind nginx, two workers and two engines, each in a home of its own."""

import json
import secrets
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.support.servers import wait_until
from tests.support.services import Nginx
from tests.support.site import CORPUS, Site, create_database
from tests.support.visitors import Visitor

NAMES = ["command", "web-1", "web-2", "light", "training", "engine-1", "engine-2"]


@pytest.fixture(scope="module")
def team(tmp_path_factory, postgres, redis, minio):
    directory, proxy = tmp_path_factory.mktemp("team"), Nginx()
    with ExitStack() as stack:
        sites = {name: stack.enter_context(Site(directory / name)) for name in NAMES}
        engines, webs = [sites["engine-1"], sites["engine-2"]], [sites["web-1"], sites["web-2"]]
        url = f"http://127.0.0.1:{proxy.port}"
        shared = minio.create_bucket() | {
            "DATABASE_URL": create_database(postgres.url),
            "REDIS_URL": redis.url,
            "ENGINE_URLS": ",".join(engine.url for engine in engines),
            "PUBLIC_URL": url,
            "METRICS_TOKEN": "for-prometheus",
        }
        for site in sites.values():
            site.environment |= {"SECRET_KEY": "the same on every machine"} | ({} if site in engines else shared)
        # All start at once on an empty database, as under Compose.
        for site in engines:
            site.start("engine", "--port", site.port)
        for site in webs:
            site.start("web", "--port", site.port, "--no-starter")
        for queue in "light", "training":
            sites[queue].start("worker", "--queues", queue)
        wait_until(lambda: all(site.is_healthy() for site in engines + webs), 300)
        stack.enter_context(proxy.configure_upstreams(*(site.port for site in webs)))
        here = sites["command"]
        here.sign_in("admin", "annotator", "user")
        wait_until(lambda: "whetstone_workers 2" in fetch_metrics(url))
        yield SimpleNamespace(here=here, url=url, webs=webs, engines=engines)


def fetch_metrics(url):
    return httpx.get(f"{url}/metrics", headers={"Authorization": "Bearer for-prometheus"}, timeout=60).text


def test_the_whole_loop(team, tiny_model, tmp_path):
    here = team.here
    here.run_command("model", "add", "base", tiny_model)
    (tmp_path / "prompts.txt").write_text("".join(f"Question {number}?\n" for number in range(6)))
    sampled = ["--model", "base", "--count", 3, "--max-tokens", 8]
    project = here.run_command("project", "add", "ranks", tmp_path / "prompts.txt", *sampled)["project"]
    annotator = Visitor(here, "annotator", team.url)
    while cards := annotator.fetch_cards(project):
        annotator.rank(project, cards[0]).raise_for_status()
    assert here.run_command("project", "freeze", "ranks", "ranked")["records"] == 6
    job = here.run_command("train", "dpo", "--model", "base", "--dataset", "ranked", "--name", "tuned", "--wait")
    assert job["losses"][0] == pytest.approx(0.6931, abs=1e-3)
    here.run_command("model", "publish", "tuned")
    user = Visitor(here, "user", team.url)
    assert user.send_chat("tuned", "Hello").status in ("done", "length")
    (tmp_path / "questions.csv").write_text("question,answer\nOne and one?,2\nTwo and two?,4\n")
    result = here.run_command("eval", "tuned", "questions", "--data", tmp_path / "questions.csv", "--max-tokens", 4)
    assert len(result["items"]) == 2
    assert not list(here.home.parent.glob("*/files/*"))
    assert not [path for path in here.home.parent.glob("*/*.sqlite3") if path.stat().st_size]


def test_a_reply_is_followed_and_stopped_from_the_other_web_process(team, mock_endpoint):
    team.here.run_command("model", "add", "held", mock_endpoint.url)
    mock_endpoint.set_script(text="one two three four five", hold_after=3)
    first, second = (Visitor(team.here, "user", web.url) for web in team.webs)
    with first.open_socket() as socket:
        view = socket.call("send", key=secrets.token_hex(16), model="held", text="Count")
    [reply] = view["writing"]
    with second.open_socket() as socket:
        frames = socket.stream_reply(reply)
        seen = ""
        while "three" not in seen:
            seen += json.dumps(next(frames)["patches"])
        socket.send("stop", reply=reply)
        assert list(frames)[-1]["ending"]["status"] == "stopped"
    wait_until(lambda: mock_endpoint.cancelled == 1)
    assert "one two three" in first.http.get(f"{view['url']}export.md").text


def test_streams_pass_through_nginx_before_they_end(team, mock_endpoint):
    team.here.run_command("model", "add", "streamed", mock_endpoint.url)
    key = team.here.run_command("user", "user", "--api-key")["api_key"]
    mock_endpoint.set_script(text="early late", hold_after=1)
    body = {"model": "streamed", "messages": [{"role": "user", "content": "Go"}], "stream": True}
    headers = {"Authorization": f"Bearer {key}"}
    with httpx.stream("POST", f"{team.url}/v1/chat/completions", json=body, headers=headers, timeout=60) as response:
        assert any("early" in line for line in response.iter_lines())
    with Visitor(team.here, "user", team.url).open_socket() as socket:
        [reply] = socket.call("send", key=secrets.token_hex(16), model="streamed", text="Go")["writing"]
        frames = socket.stream_reply(reply)
        assert "early" in json.dumps(next(frames))
        mock_endpoint.proceed.set()
        assert list(frames)[-1]["ending"]["status"] == "done"


def test_a_model_moves_to_the_engine_that_is_left(team, tmp_path):
    (tmp_path / "pets.txt").write_text(CORPUS)
    team.here.run_command("ngram", "train", "pets", tmp_path / "pets.txt")
    user = Visitor(team.here, "user", team.url)
    for engine in team.engines:
        engine.stop()
        assert user.send_chat("pets", "The cat").status in ("done", "length")
        assert f'whetstone_engine_up{{engine="{engine.url}"}} 0' in fetch_metrics(team.url)
        engine.start("engine", "--port", engine.port)
        wait_until(engine.is_healthy)
    assert Visitor(team.here, "admin", team.url).http.get("/status/").text.count(">up<") == 4
