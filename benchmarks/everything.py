"""Every page that an admin can reach by links, the API's lists, the light commands, and the start of `serve`.

python -m benchmarks.everything HOME --fill 100000   # stored completions, log entries, jobs, people and usage
python -m benchmarks.everything HOME

The other benchmarks fill the rest of a home: `chat fill`, `annotation import` and `answer`, and `leaderboard pages`.
"""

import argparse
import html
import json
import re
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from urllib.parse import urljoin

import httpx

from tests.support.site import Site

COMMANDS = ["--help", "user user", "model list", "dataset list", "job list", "project list", "leaderboard"]
COMMANDS += ["deployment list", "rubric list", "collection list"]
DOWNLOADS = re.compile(r"download|export|answers|arpa|//")  # and links that a script has yet to fill in
REPEATS, KEY_COUNT = 3, 25
FILTERS = ["/datasets/completions/?text=absent", "/datasets/completions/?feedback=up&metadata=app%3D3"]
FILTERS += ["/datasets/completions/?since=2020-01-01&until=2020-02-01"]
LIST_CALLS = [
    "/v1/chat/completions?limit=1&order=desc",
    "/v1/chat/completions?metadata[app]=3",
    "/api/completions?since=2020-01-01&until=2020-02-01",
    "/api/completions?text=absent",
]


def fill(count: int) -> None:
    """Runs inside the site."""
    from webapp.accounts.models import AuditEntry, User
    from webapp.api.models import StoredCompletion, Tag, generate_id
    from webapp.catalog.models import Revision
    from webapp.jobs.models import Job

    fill_usage()
    revision = Revision.objects.order_by("pk").last()
    admin, text = User.objects.get(username="admin"), "Some words. " * 40
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    fields = {"user": admin, "model": "base", "prompt": text, "search_text": text.lower(), "revision": revision}
    fields["completion_json"] = json.dumps({"id": "chatcmpl-0", "choices": [choice]})
    fields["request_json"] = json.dumps({"messages": [{"role": "user", "content": text}]})
    for start in range(0, count, 1000):
        rows = StoredCompletion.objects.bulk_create(
            StoredCompletion(public_id=generate_id("chatcmpl"), rating="up" * (n < 100), **fields) for n in range(1000)
        )
        Tag.objects.bulk_create(Tag(completion=row, key="app", value=str(row.pk % 10)) for row in rows)
        AuditEntry.objects.bulk_create(AuditEntry(user=admin, action="jobs:cancel") for _ in range(1000))
        Job.objects.bulk_create(Job(kind="other", title="An earlier job", status="done") for _ in range(100))
        User.objects.bulk_create(User(username=f"person-{start + n}") for n in range(10))


def fill_usage() -> None:
    """Add a year of traffic from KEY_COUNT keys to each deployment."""
    from django.utils import timezone

    from webapp.catalog.models import Deployment
    from webapp.serving.models import UsageCount

    hour = timezone.now().replace(minute=0, second=0, microsecond=0)
    days = [hour.replace(hour=0) - timedelta(days=offset) for offset in range(365)]
    hours = [hour - timedelta(hours=offset) for offset in range(48)]
    starts = {"hour": hours, "day": days, "month": {day.replace(day=1) for day in days}}
    histogram = {str(bucket): 5 for bucket in range(20)}
    counts = {"requests": 100, "prompt_tokens": 9000, "latency": histogram, "first_token": histogram}
    UsageCount.objects.bulk_create(
        UsageCount(period=period, start=start, deployment=name, revision=1, model="base", key_id=key_id, **counts)
        for name in Deployment.objects.values_list("name", flat=True)
        for period, period_starts in starts.items()
        for start in period_starts
        for key_id in range(1, KEY_COUNT + 1)
    )


def time_action(action: Callable[[], object]) -> list[float]:
    durations = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        action()
        durations.append(time.perf_counter() - began)
    return durations


def time_pages(browser: httpx.Client) -> dict[str, list[float]]:
    """The times of one page of each shape: addresses that differ only in their numbers count as one."""
    waiting, shapes, times = ["/overview/", "/chat/", *FILTERS], set(), {}
    for path in waiting:
        path_without_filters = re.sub(r"(/usage/\?).*&.*", r"\1several", path)  # Their combinations are endless.
        shape = re.sub(r"\d+|(?<=model=)[^&]*|(?<=deployment=)[^&]*", "N", path_without_filters)
        if shape not in shapes and not DOWNLOADS.search(path):
            shapes.add(shape)
            times[path] = time_action(partial(browser.get, path))
            links = re.findall(r'<a [^>]*href="([/?][^"#]*)', browser.get(path).raise_for_status().text)
            waiting += [urljoin(path, html.unescape(link)) for link in links]
    return times


def time_list_calls(api: httpx.Client) -> dict[str, list[float]]:
    """The times of the calls that need no argument."""
    described = api.get("/api/openapi.json").json()["paths"]
    paths = [path for path, methods in described.items() if "get" in methods and "{" not in path]
    return {path: time_action(lambda path=path: api.get(path).raise_for_status()) for path in paths + LIST_CALLS}


def report(noun: str, times: dict[str, list[float]], slowest: int) -> None:
    medians = {path: 1000 * statistics.median(durations) for path, durations in times.items()}
    print(f"{len(times)} {noun}; the median one takes {statistics.median(medians.values()):.0f} ms. The slowest:")
    for path in sorted(medians, key=medians.__getitem__, reverse=True)[:slowest]:
        print(f"{path}: {medians[path]:.0f} ms, and {1000 * times[path][0]:.0f} ms the first time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("home", type=Path)
    parser.add_argument("--fill", type=int, help="add this many rows, and time nothing")
    options = parser.parse_args()
    site = Site(options.home)
    site.sign_in("admin")
    if options.fill:
        site.run_python(f"from benchmarks.everything import fill; fill({options.fill})")
        return
    for command in COMMANDS:
        print(f"whetstone {command}: {statistics.median(time_action(partial(site.run, *command.split()))):.2f} s")
    key = site.run_command("user", "admin", "--api-key")["api_key"]
    with site:
        began = time.perf_counter()
        site.serve()
        print(f"serve answers after {time.perf_counter() - began:.1f} s")
        time.sleep(8)  # until the engine and the worker have started too
        with site.create_http_client("admin") as browser:
            browser.follow_redirects = True
            report("pages", time_pages(browser), 12)
        report("calls", time_list_calls(site.create_api_client(key)), 4)


if __name__ == "__main__":
    main()
