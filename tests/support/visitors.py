"""A person on a real site, doing over HTTP and sockets what the pages' scripts do."""

import itertools
import json
import re
import secrets
from contextlib import contextmanager
from types import SimpleNamespace

from websockets.sync.client import connect

from tests.support.servers import wait_until


class Socket:
    def __init__(self, connection):
        self.connection, self.numbers = connection, itertools.count(1)

    def receive(self):
        return json.loads(self.connection.recv(300))

    def send(self, verb, **fields):
        number = next(self.numbers)
        self.connection.send(json.dumps({"do": verb, "id": number, **fields}))
        return number

    def call(self, verb, **fields):
        number = self.send(verb, **fields)
        while (answer := self.receive()).pop("id", None) != number:
            pass
        return answer

    def stream_reply(self, reply):
        """The reply's frames, up to the one with its ending."""
        self.send("follow", reply=reply)
        while True:
            if (frame := self.receive()).get("reply") == reply:
                yield frame
                if "ending" in frame:
                    return


class Visitor:
    """`url` is another address of the same installation, such as a proxy's."""

    def __init__(self, site, name, url=None):
        self.url = url or site.url
        self.http = site.create_http_client(name)
        self.http.base_url = self.url
        self.options = site.get_socket_options(name) | {"origin": self.url}

    @contextmanager
    def open_socket(self, path="chat/socket/"):
        with connect(f"{self.url.replace('http', 'ws', 1)}/{path}", **self.options) as connection:
            yield Socket(connection)

    def send_chat(self, model, text):
        """Start a conversation and wait for the reply to end."""
        with self.open_socket() as socket:
            view = socket.call("send", key=secrets.token_hex(16), model=model, text=text)
            assert "error" not in view, view
            [reply] = view["writing"]
            *_, last = socket.stream_reply(reply)
        return SimpleNamespace(conversation=view["conversation"], reply=reply, **last["ending"])

    def start_battle(self, prompt, models=None):
        """Start a battle and wait for both answers."""
        with self.open_socket("arena/socket/") as socket:
            url = socket.call("send", key=secrets.token_hex(16), prompt=prompt, models=models)["url"]
        replies = re.findall(r'data-answer="(\d+)"', self.http.get(url).text)
        wait_until(lambda: "data-answer" not in self.http.get(url).text, 300)
        return SimpleNamespace(url=url, battle=int(url.split("/")[-2]), reply=replies and int(replies[0]))

    def submit_vote(self, battle, choice="a"):
        return self.http.post(f"{battle.url}vote/", data={"choice": choice, "turns": 1})

    def fetch_cards(self, project):
        return self.http.post(f"/annotate/{project}/next/", json={}).raise_for_status().json()["cards"]

    def rank(self, project, card):
        """The shortest response first."""
        texts = [response["text"] for response in card["responses"]]
        order = sorted(texts, key=lambda text: (len(text), text))
        answer = {"ranks": [order.index(text) for text in texts]}
        return self.http.post(f"/annotate/{project}/{card['id']}/answer/", json={"answer": answer, "seconds": 5})
