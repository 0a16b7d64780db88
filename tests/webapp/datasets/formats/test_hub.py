import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest
from django.core.management import CommandError
from huggingface_hub import constants

from webapp.datasets import versions

REVISION = "a" * 40


def make_line(prompt):
    return json.dumps({"prompt": prompt, "completion": "A"}).encode()


REPOSITORIES = {
    "team/shards": (
        {"license": "mit"},
        {
            "prepare.py": b"raise SystemExit",
            "data/train-00000.jsonl": make_line("one"),
            "data/train-00001.jsonl": make_line("two") + b"\n{}",
            "data/test-00000.jsonl": make_line("three"),
        },
    ),
    "team/subsets": (
        {"configs": [{"config_name": n, "data_files": [{"split": "prefs", "path": f"{n}/*"}]} for n in ("en", "de")]},
        {"en/a.jsonl": make_line("English"), "de/a.jsonl": make_line("Deutsch")},
    ),
}


class HubHandler(BaseHTTPRequestHandler):
    """The requests of the hub's API that a download makes: a repository's facts, its tree and its files."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets/")
        owner, repository, verb, _, file = [*path.split("/", 4), "", "", "", ""][:5]
        card, files = REPOSITORIES.get(name := f"{owner}/{repository}", (None, {}))
        files = files and files | {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()}
        entries = [
            {"type": "file", "path": file_path, "size": len(files[file_path]), "oid": "0"} for file_path in files
        ]
        directories = {file_path.rpartition("/")[0] for file_path in files} - {""}
        entries += [{"type": "directory", "path": file_path, "oid": "0"} for file_path in directories]
        if verb == "resolve":
            body = files.get(file)
        elif verb == "tree":
            deep = "recursive=true" in self.path.lower()
            inside = [e for e in entries if e["path"].rpartition("/")[0] == file or (deep and not file)]
            body = json.dumps(inside).encode() if inside else None
        elif verb == "paths-info":
            requested = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = json.dumps([entry for entry in entries if entry["path"] in requested]).encode()
        else:
            siblings = [{"rfilename": file_path, "size": len(content)} for file_path, content in files.items()]
            body = json.dumps({"id": name, "sha": REVISION, "cardData": card, "siblings": siblings}).encode()
        error = "RepoNotFound" if not files else "EntryNotFound" if body is None else ""
        body = body or b""
        self.send_response(404 if error else 200)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": REVISION, "Content-Length": len(body)}
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


def read_prompts(name):
    return [record.prompt for record in versions.read(versions.find(name))]


def test_a_split_is_imported_from_all_its_files_at_one_revision(command):
    result = command("dataset", "import", "d", "team/shards")
    assert read_prompts("d") == ["one", "two"]
    assert result["skipped"] == [{"row": 2, "reason": "train-00001.jsonl: prompt is missing"}]
    assert f"(split train, revision {REVISION}, licence mit)" in versions.find("d").sources[0]
    command("dataset", "import", "d", "hf:team/shards", "--split", "test")
    assert read_prompts("d") == ["three"]


def test_subsets_come_from_the_card(command):
    with pytest.raises(CommandError, match=r"pick one .*'en'"):
        command("dataset", "import", "d", "team/subsets")
    command("dataset", "import", "d", "team/subsets", "--subset", "de")
    assert read_prompts("d") == ["Deutsch"]


def test_what_is_missing_is_named(command):
    with pytest.raises(CommandError, match="team/absent is neither"):
        command("dataset", "import", "d", "team/absent")
    with pytest.raises(CommandError, match=r"no split named dev\. It has test, train"):
        command("dataset", "import", "d", "team/shards", "--split", "dev")


def test_the_page_fetches_and_then_previews(signed_in, users, run_jobs):
    admin = signed_in(users.admin)
    admin.post("/datasets/import/", {"repository": "team/shards"})
    [job] = run_jobs()
    link = admin.get(job.get_absolute_url()).text.split('href="/datasets/import/preview/?upload=')[1].split('"')[0]
    assert "Prompts and completions" in admin.get(f"/datasets/import/preview/?upload={link}").text
    admin.post("/datasets/import/preview/", {"upload": link, "name": "shards"})
    run_jobs()
    assert read_prompts("shards") == ["one", "two"]
