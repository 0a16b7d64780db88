"""Annotation on a large project, through the command line and HTTP against a real `serve` on SQLite.

python -m benchmarks.annotation DIR write --text BOOK --tasks 100000   # a file of tasks with 4 responses
python -m benchmarks.annotation DIR import                             # time and memory of `project add`
python -m benchmarks.annotation DIR answer --answers 100000            # fills in earlier work; not timed
python -m benchmarks.annotation DIR grow --tasks 1000000               # copies tasks; not timed
python -m benchmarks.annotation DIR time                               # submit plus next task, and the pages
python -m benchmarks.annotation DIR freeze                             # time and memory of `project freeze`
python -m benchmarks.annotation DIR peer --label-studio PROGRAM        # its import, and submit plus next task
python -m benchmarks.annotation DIR alpha --pandalm FILE               # agreement of PandaLM's annotators

Several steps can be named in one run.
"""

import argparse
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
import psutil

from benchmarks.annotation_peer import measure_label_studio
from tests.support.servers import wait_until
from tests.support.site import Site

NAME, OVERLAP, TEAM = "Benchmark", 3, 20


def write_tasks(options: argparse.Namespace) -> None:
    """Every text differs, so no cache helps. Half of the responses hold a list and bold words."""
    words, rng = options.text.read_text("utf-8-sig").split(), random.Random(0)

    def sample_words(count: int) -> str:
        start = rng.randrange(len(words) - count)
        return " ".join(words[start : start + count])

    with (options.directory / "tasks.jsonl").open("wb") as file:
        for number in range(options.tasks):
            lists = [
                f"{sample_words(30)}\n\n- **{sample_words(2)}** {sample_words(18)}\n- "
                f"**{sample_words(2)}** {sample_words(18)}"
                for _ in range(2)
            ]
            row = {"prompt": f"{number}. {sample_words(25)}", "responses": [sample_words(70), sample_words(70), *lists]}
            file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))


def run_measured(site: Site, *arguments: object) -> None:
    """Run a command, and print its time and the largest memory of it or of a job's process."""
    began, process, peak = time.perf_counter(), site.start(*arguments), 0
    worker = site.find_process("worker") if len(site.processes) > 1 else None
    while process.poll() is None:
        try:
            running = [psutil.Process(process.pid), *(worker.children(recursive=True) if worker else [])]
            peak = max(peak, *(running_process.memory_info().rss for running_process in running))
        except psutil.Error:
            pass
        time.sleep(0.05)
    print(site.log.read_text().splitlines()[-1])
    print(f"{time.perf_counter() - began:.1f} s, {peak / 2**20:.0f} MB")


def measure_import(options: argparse.Namespace) -> None:
    with Site(options.directory / "home").serve() as site:
        site.run_python("from webapp.jobs.actions import require_worker; require_worker()")
        wait_until(lambda: psutil.Process(site.find_process("engine").pid).cpu_percent(0.3) < 5)
        run_measured(site, "project", "add", NAME, options.directory / "tasks.jsonl", "--overlap", OVERLAP)


def fill(answers: int) -> None:
    """Rows and totals as that many submissions would leave them, in bulk. Runs inside the site."""
    from django.utils import timezone

    from annotate import actions, ledger, tally
    from annotate.answers import SubmittedRanking
    from annotate.models import Assignment, Task, in_batches
    from webapp.accounts.models import User

    rng, now = random.Random(0), timezone.now()
    team = [User.objects.get_or_create(username=f"annotator-{n}", role="annotator")[0] for n in range(1, TEAM + 1)]
    for page in in_batches(actions.find_project(NAME).tasks.filter(state=Task.State.OPEN)):
        with ledger.lock_project(page[0].project_id) as project:
            rows = {}
            for task in page:
                task.state = Task.State.DONE
                assignments = [
                    Assignment(project=project, task=task, annotator=annotator, status="answered", expires=now)
                    for annotator in rng.sample(team, OVERLAP)
                ]
                for row in assignments:
                    row.order, row.finished, row.seconds = rng.sample(range(4), 4), now, rng.lognormvariate(3, 0.7)
                    row.answer = SubmittedRanking(tuple(rng.sample(range(4), 4))).dump()
                rows[task] = assignments
            Assignment.objects.bulk_create(row for assignments in rows.values() for row in assignments)
            for task, assignments in rows.items():
                ledger.add_totals(project, {**tally.of_task(task, assignments), "state open": -1})
            Task.objects.filter(pk__in=[task.pk for task in page]).update(state=Task.State.DONE)
        if (answers := answers - OVERLAP * len(page)) <= 0:
            return


def add_answers(options: argparse.Namespace) -> None:
    Site(options.directory / "home").run_python(f"from benchmarks.annotation import fill; fill({options.answers})")


def copy_tasks(total: int) -> None:
    """Copies of the imported tasks, as further open ones, up to `total`. Runs inside the site."""
    from django.db import connection

    from annotate import actions, ledger

    while True:
        with ledger.lock_project(actions.find_project(NAME).pk) as project, connection.cursor() as cursor:
            last = project.tickets["open"]
            if last >= total:
                return
            cursor.execute(
                "INSERT INTO annotate_task (project_id, state, ticket, digest, note, content) "
                "SELECT project_id, 'open', id + %s, random(), '', content FROM annotate_task WHERE id <= %s",
                [last, min(total - last, 50_000)],
            )
            project.tickets["open"] += cursor.rowcount
            ledger.add_totals(project, {"state open": cursor.rowcount})


def add_tasks(options: argparse.Namespace) -> None:
    Site(options.directory / "home").run_python(
        f"from benchmarks.annotation import copy_tasks; copy_tasks({options.tasks})"
    )


def make_caller(site: Site, name: str) -> Callable[..., bytes]:
    """On one kept connection, as a browser is, and with a client that takes next to no time itself."""
    connection, cookies = http.client.HTTPConnection("127.0.0.1", site.port), site.get_cookies(name)
    headers = {"Cookie": "; ".join(map("=".join, cookies.items())), "X-CSRFToken": cookies["whetstone_csrf"]}

    def call(path: str, body: Any = None) -> bytes:
        connection.request(
            "GET" if body is None else "POST", path, (body is not None and orjson.dumps(body)) or None, headers
        )
        response = connection.getresponse()
        content = response.read()
        assert response.status == 200, content
        return content

    return call


def print_latency(what: str, seconds: list[float]) -> None:
    worst = statistics.quantiles(seconds, n=20)[-1]
    print(f"{what}: median {statistics.median(seconds) * 1000:.1f} ms, 95th percentile {worst * 1000:.1f} ms")


def time_call(call: Callable[..., bytes], *arguments: Any) -> tuple[float, bytes]:
    began = time.perf_counter()
    content = call(*arguments)
    return time.perf_counter() - began, content


def measure_latency(options: argparse.Namespace) -> None:
    with Site(options.directory / "home").serve(role="web") as site:
        names = [f"annotator-{number}" for number in range(1, OVERLAP + 1)]
        site.sign_in("admin", *names)
        seconds, rng = [], random.Random(0)
        for name in names:  # in turn, so that every third answer finishes a task
            call = make_caller(site, name)
            cards = json.loads(call("/annotate/1/next/", {}))["cards"]
            for _ in range(options.repeats):
                path = f"/annotate/1/{cards.pop(0)['id']}/answer/"
                body = {"answer": {"ranks": rng.sample(range(4), 4)}, "seconds": 20, "have": [cards[0]["id"]]}
                took, content = time_call(call, path, body)
                seconds.append(took)
                cards += json.loads(content)["cards"]
        print_latency("Submit plus next task", seconds)
        call = make_caller(site, "admin")
        for path in (
            "/annotate/",
            "/annotate/1/",
            "/projects/1/",
            "/projects/1/tasks/?state=open",
            "/projects/1/tasks/5/",
        ):
            print_latency(path, [time_call(call, path)[0] for _ in range(11)][1:])


def measure_freeze(options: argparse.Namespace) -> None:
    with Site(options.directory / "home") as site:
        run_measured(site, "project", "freeze", NAME, "benchmark")


def measure_peer(options: argparse.Namespace) -> None:
    imported, peak, seconds = measure_label_studio(
        options.label_studio, options.directory / "tasks.jsonl", options.repeats
    )
    print(f"Label Studio's import: {imported:.1f} s, {peak / 2**20:.0f} MB")
    print_latency("Label Studio's submit plus next task", seconds)


def compute_pandalm_alpha(path: str) -> float:
    """In PandaLM's file, 0 is a tie and 1 or 2 the better response. Runs inside the site."""
    from annotate import metrics, tally
    from annotate.answers import SubmittedRanking

    totals, ranks = tally.Tally(), [(0, 0), (0, 1), (1, 0)]
    for row in json.loads(Path(path).read_text("utf-8")):
        totals.update(tally.count_coincidences([SubmittedRanking(ranks[row[f"annotator{n}"]]) for n in (1, 2, 3)], 2))
    return metrics.compute_alpha(totals).value


def print_alpha(options: argparse.Namespace) -> None:
    code = (
        f"from benchmarks.annotation import compute_pandalm_alpha; "
        f"print(compute_pandalm_alpha({str(options.pandalm)!r}))"
    )
    print(Site(options.directory / "home").run_python(code))


def main() -> None:
    steps = {
        "write": write_tasks,
        "import": measure_import,
        "answer": add_answers,
        "grow": add_tasks,
        "time": measure_latency,
        "freeze": measure_freeze,
        "peer": measure_peer,
        "alpha": print_alpha,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("step", choices=steps, nargs="+")
    parser.add_argument("--label-studio", type=Path, help="its program, installed in an environment of its own")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--pandalm", type=Path)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--answers", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=100, help="answers timed for each of three annotators")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for step in options.step:
        steps[step](options)


if __name__ == "__main__":
    main()
