"""Label Studio's side of the annotation benchmark, on SQLite, through the calls that its own page makes."""

import random
import secrets
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import httpx
import orjson
import psutil

from benchmarks.peer_server import run_peer_server
from tests.support.site import find_free_port

# It contacts nobody.
SETTINGS = {"COLLECT_ANALYTICS": "false", "LATEST_VERSION_CHECK": "false", "SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": ""}
FORM = (
    '<View><Text name="prompt" value="$prompt"/><List name="responses" value="$responses"/>'
    '<Ranker name="rank" toName="responses"/></View>'
)


def convert_tasks(tasks: Path) -> bytes:
    rows = list(map(orjson.loads, tasks.read_bytes().splitlines()))
    for row in rows:
        row["responses"] = [{"id": str(number), "body": text} for number, text in enumerate(row["responses"])]
    return orjson.dumps([{"data": row} for row in rows])


def measure_label_studio(program: Path, tasks: Path, repeats: int) -> tuple[float, int, list[float]]:
    """The seconds and peak bytes of the import, and the seconds of each submit plus next task.

    Tasks come in order and need one answer each, which is the least work that it can be asked for.
    """
    port, key, rng = find_free_port(), secrets.token_hex(20), random.Random(0)
    url = f"http://127.0.0.1:{port}"
    command = [program, "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", port, "--log-level", "ERROR"]
    command += ["--username", "admin@example.org", "--password", key, "--user-token", key, "--enable-legacy-api-token"]
    # On a kept connection its server waits for a delayed acknowledgement.
    headers = {"Authorization": f"Token {key}", "Connection": "close", "Content-Type": "application/json"}
    with (
        run_peer_server(command, f"{url}/health/", "LABEL_STUDIO_BASE_DATA_DIR", **SETTINGS) as pid,
        httpx.Client(base_url=f"{url}/api", headers=headers, timeout=None) as http,
        ThreadPoolExecutor() as pool,
    ):

        def call(method: str, path: str, **body: Any) -> Any:
            return http.request(method, path, **body).raise_for_status().json()

        project = "/projects/" + str(
            call("POST", "/projects/", json={"title": "Benchmark", "label_config": FORM})["id"]
        )
        content, peak = convert_tasks(tasks), 0
        began, importing = time.perf_counter(), pool.submit(call, "POST", f"{project}/import", content=content)
        while not wait([importing], 0.05).done:
            peak = max(peak, psutil.Process(pid).memory_info().rss)
        importing.result()
        imported, seconds, task = time.perf_counter() - began, [], call("GET", f"{project}/next/")
        for _ in range(repeats):
            value = {"ranker": {"rank": rng.sample("0123", 4)}}
            answer = {"from_name": "rank", "to_name": "responses", "type": "ranker", "value": value}
            began = time.perf_counter()
            call("POST", f"/tasks/{task['id']}/annotations/", json={"result": [answer], "lead_time": 20})
            task = call("GET", f"{project}/next/")
            seconds.append(time.perf_counter() - began)
    return imported, peak, seconds
