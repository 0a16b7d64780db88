"""A page's end of the chat socket, and conversations to test with."""

import asyncio
import json
import queue
import threading
import uuid
from collections import defaultdict
from contextlib import contextmanager

from websockets.sync.client import connect


class Tab:
    """Remembers its conversation, as a page does. `frames[reply]` holds what has come of a followed reply."""

    def __init__(self, send, receive, model="mock"):
        self.put, self._receive, self.model = send, receive, model
        self.conversation = None
        self.frames, self.notices = defaultdict(list), []

    def receive(self):
        frame = json.loads(self._receive(timeout=60))
        if "patches" in frame:
            self.frames[frame["reply"]].append(frame)
        elif "id" not in frame:
            self.notices.append(frame)
        return frame

    def try_request(self, do, **fields):
        request = {"do": do, "id": 1, "key": uuid.uuid4().hex, "conversation": self.conversation, "model": self.model}
        self.put(json.dumps(request | fields))
        while "id" not in (answer := self.receive()):
            pass
        self.conversation = answer.get("conversation", self.conversation)
        return answer

    def request(self, do, **fields):
        answer = self.try_request(do, **fields)
        assert "error" not in answer, answer
        return answer

    def follow(self, reply):
        self.frames.pop(reply, None)
        self.put(json.dumps({"do": "follow", "reply": reply}))

    def wait_for(self, reply, text):
        while text not in str([frame["patches"] for frame in self.frames[reply]]):
            self.receive()

    def wait_for_ending(self, reply):
        while not (self.frames[reply] and "ending" in self.frames[reply][-1]):
            self.receive()
        return self.frames[reply][-1]["ending"]

    def finish(self, do, **fields):
        """Ask, wait for what is written, and give the id of the last message on show."""
        view = self.request(do, **fields)
        for reply in view["writing"]:
            self.follow(reply)
            self.wait_for_ending(reply)
        return view["writing"][-1] if view["writing"] else int(view["parts"][-1][0].split()[0])


@contextmanager
def open_site_tab(site, name, model="mock"):
    with connect(site.url.replace("http", "ws") + "/chat/socket/", **site.get_socket_options(name)) as socket:
        yield Tab(socket.send, socket.recv, model)


@contextmanager
def open_local_tabs():
    """Gives a function from a user to a `Tab` whose consumer runs in this process. `tab.close()` hangs up."""
    from webapp.chat.consumers import ChatConsumer
    from webapp.replies import writing

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def open_tab(user, model="mock"):
        inbox, outbox = asyncio.Queue(), queue.Queue()

        def deliver(kind, **fields):
            loop.call_soon_threadsafe(inbox.put_nowait, {"type": f"websocket.{kind}", **fields})

        async def send(message):
            if "text" in message:
                outbox.put(message["text"])

        asyncio.run_coroutine_threadsafe(ChatConsumer.as_asgi()({"user": user}, inbox.get, send), loop)
        deliver("connect")
        tab = Tab(lambda text: deliver("receive", text=text), outbox.get, model)
        tab.close = lambda: deliver("disconnect", code=1000)
        tabs.append(tab)
        return tab

    async def shut_down():
        for reply in list(writing._saver.unsaved):
            reply.stop()
            await reply.saved.wait()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)

    tabs = []
    try:
        yield open_tab
    finally:
        for tab in tabs:
            tab.close()
        asyncio.run_coroutine_threadsafe(shut_down(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def create_chat(owner, *texts, **fields):
    """A conversation of alternating turns, and its messages."""
    from webapp.chat.models import Conversation

    conversation, messages = Conversation.objects.create(owner=owner, **fields), []
    for number, text in enumerate(texts):
        role, model = ("assistant", "mock") if number % 2 else ("user", "")
        parent = messages[-1] if messages else None
        messages.append(
            conversation.messages.create(owner=owner, role=role, text=text, parent=parent, model_name=model)
        )
        conversation.leaf = messages[-1].pk
    conversation.save()
    return conversation, messages
