"""People who keep chatting, voting, ranking and submitting jobs through a fault, and note what was acknowledged.

As the pages do, each sends a request again until it is answered. The database must then hold each exactly once.
"""

import itertools
import json
import secrets
import threading
import time
from collections import Counter
from contextlib import suppress

import httpx
from websockets.exceptions import WebSocketException

from tests.support.servers import wait_until
from tests.support.visitors import Visitor

PAUSE = 0.6  # keeps each person within the rate limits
SET_UP = """
from tests.support.annotation import make_project
from webapp.catalog.actions import register
for name in "left", "right":
    register(name, "endpoint", location={url!r}, remote_name="mock", published=True)
print(make_project(tasks=1000, gold_percent=0).pk)
"""
STORED = """
import json
from annotate.models import Assignment
from tests.support.annotation import Project, assert_totals_match_the_rows
from webapp.chat.models import Message
from webapp.arena.models import Answer, Vote
from webapp.jobs.models import Job, Line
assert_totals_match_the_rows(Project.objects.get())
stored = {
    "chat": list(Message.objects.filter(role="user", text__startswith="message").values_list("text", flat=True)),
    "vote": list(Vote.objects.values_list("battle", flat=True)),
    "rank": list(Assignment.objects.filter(status="answered", earlier=[]).values_list("pk", flat=True)),
    "unfinished": sum(model.objects.filter(status="writing").count() for model in (Message, Answer))
    + Job.objects.filter(status__in=Job.ACTIVE).count(),
    "jobs": [
        [job.status, [line.text for line in job.lines.order_by("pk") if line.text.startswith("counted")]]
        for job in Job.objects.filter(kind="count-light")
    ],
}
"""
COUNT = 80


class UnacknowledgedError(Exception):
    pass


class Load:
    """`user_actions` maps each name to what that person does: the name of a method here, without its underscore."""

    chat_model = "left"
    stored = STORED

    def __init__(self, site, mock, user_actions=None):
        mock.set_script(text="one two three four five six seven eight", rate=20)
        self.site, self.project = site, int(site.run_python(SET_UP.format(url=mock.url)))
        self.user_actions = user_actions or {"user-1": "chat", "user-2": "vote", "annotator": "rank"}
        site.sign_in(*self.user_actions)
        self.acknowledged = {kind: [] for kind in self.user_actions.values()}
        self.waits = {
            name: [] for name in self.user_actions
        }  # seconds until each request was acknowledged, with its retries
        self.refusals, self.jobs, self.running = set(), 0, True
        self.threads = [threading.Thread(target=self._run_user, name=name, daemon=True) for name in self.user_actions]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        self.wait_for_recovery()
        return self

    def __exit__(self, *error):
        self.running = False

    def start_job(self):
        """Returns while it is running."""
        self.site.run_python(
            "import time; from webapp.jobs.actions import submit\n"
            "from tests.support.probe import CountOptions\n"
            f"job = submit('count-light', 'Count', CountOptions(to={COUNT}, pause=0.05))\n"
            "while not job.done: time.sleep(0.05); job.refresh_from_db()"
        )
        self.jobs += 1

    def wait_for_recovery(self):
        """Each kind of request is acknowledged again."""
        before = {kind: len(done) for kind, done in self.acknowledged.items()}
        wait_until(lambda: all(len(self.acknowledged[kind]) > count + 1 for kind, count in before.items()), 180)

    def assert_nothing_is_lost_or_doubled(self):
        self.running = False
        for thread in self.threads:
            thread.join(180)

        def read_settled_state():
            time.sleep(1)
            stored = json.loads(self.site.run_python(f"{self.stored}\nprint(json.dumps(stored))"))
            return not stored["unfinished"] and stored

        stored = wait_until(read_settled_state, 240)
        for kind, acknowledged in self.acknowledged.items():
            assert Counter(stored[kind]) == Counter(acknowledged), kind
        assert stored["jobs"] == [["done", [f"counted {number}" for number in range(COUNT)]]] * self.jobs

    def _run_user(self):
        name = threading.current_thread().name
        kind, visitor = self.user_actions[name], Visitor(self.site, name)
        for number in itertools.count():
            if not self.running:
                return
            if done := getattr(self, f"_{kind}")(visitor, f"{name} {number}"):
                self.acknowledged[kind].append(done)
            self._pause(name)

    def _pause(self, name):
        time.sleep(PAUSE)

    def _retry_until_answered(self, try_once):
        began = time.monotonic()
        for _ in range(400):
            with suppress(UnacknowledgedError, OSError, EOFError, httpx.TransportError, WebSocketException):
                answer = try_once()
                self.waits[threading.current_thread().name].append(time.monotonic() - began)
                return answer
            time.sleep(PAUSE)
        raise AssertionError(self.refusals)

    def _send(self, visitor, path, **fields):
        key = secrets.token_hex(16)

        def try_once():
            with visitor.open_socket(path) as socket:
                answer = socket.call("send", key=key, **fields)
            if "error" in answer:
                self.refusals.add(answer["error"])
                raise UnacknowledgedError
            return answer

        return self._retry_until_answered(try_once)

    def _request(self, send):
        def try_once():
            response = send()
            if response.status_code >= 400:
                self.refusals.add(f"{response.status_code} {response.text[:200]}")
                raise UnacknowledgedError
            return response

        return self._retry_until_answered(try_once)

    def _chat(self, visitor, label):
        self._send(visitor, "chat/socket/", model=self.chat_model, text=f"message {label}")
        return f"message {label}"

    def _vote(self, visitor, label):
        url = self._send(visitor, "arena/socket/", prompt=f"battle {label}")["url"]
        while "data-answer" in self._request(lambda: visitor.http.get(url)).text:
            time.sleep(0.3)
        self._request(lambda: visitor.http.post(f"{url}vote/", data={"choice": "a", "turns": 1}))
        return "That vote was not saved" not in self._request(lambda: visitor.http.get(url)).text and int(
            url.split("/")[-2]
        )

    def _rank(self, visitor, label):
        card = self._request(lambda: visitor.http.post(f"/annotate/{self.project}/next/", json={})).json()["cards"][0]
        self._request(lambda: visitor.rank(self.project, card))
        return card["id"]
