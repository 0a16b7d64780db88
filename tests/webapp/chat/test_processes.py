"""Real web processes."""

import re
import sqlite3
from contextlib import closing

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.chat import open_site_tab
from tests.support.servers import wait_until
from tests.support.services import Redis
from tests.support.site import Site


def register_mock(site, mock):
    site.run_python(
        "from webapp.catalog.actions import register\n"
        f"register('mock', 'endpoint', location={mock.url!r}, remote_name='mock', published=True)"
    )


def test_a_reply_is_followed_stopped_and_rescued_from_another_process(tmp_path, mock_endpoint):
    mock = mock_endpoint
    mock.set_script(text="one two three four", hold_after=2)
    with (
        Redis() as redis,
        Site(tmp_path / "home", REDIS_URL=redis.url).serve(role="web") as first,
        Site(tmp_path / "home", REDIS_URL=redis.url).serve(role="web") as second,
    ):
        register_mock(first, mock)
        with open_site_tab(first, "user") as here, open_site_tab(second, "user") as there:
            [reply] = here.request("send", text="Count.")["writing"]
            assert there.request("view", conversation=here.conversation)["writing"] == [reply]
            there.follow(reply)
            there.wait_for(reply, "two")
            there.request("stop", reply=reply)
            assert there.wait_for_ending(reply)["status"] == "stopped"
            wait_until(lambda: mock.cancelled == 1)

            # A notice crosses the channel layer, once the other process has joined it.
            wait_until(lambda: here.request("switch", message=reply) and there.request("ping") and there.notices)

            redis.stop()
            [reply] = here.request("regenerate", message=reply)["writing"]
            there.follow(reply)
            there.wait_for(reply, "two")
            first.processes[0].kill()
            first.processes[0].wait()
            with closing(sqlite3.connect(first.home / "whetstone.sqlite3", 60)) as database, database:
                database.execute("UPDATE chat_message SET lease = lease - 60")  # in place of waiting for it
            assert "Interrupted" in there.wait_for_ending(reply)["footer"]

            mock.set_script(text=" three four")
            there.finish("continue", message=reply)
            assert "<p>one two three four</p>" in there.request("view")["parts"][-1][1]


def test_a_clean_shutdown_keeps_every_word_that_was_shown(tmp_path, mock_endpoint):
    mock_endpoint.set_script(text=[f"word{number} " for number in range(2000)], rate=100)
    with Site(tmp_path / "home").serve(role="web") as site:
        register_mock(site, mock_endpoint)
        with open_site_tab(site, "user") as tab:
            [reply] = tab.request("send", text="Count.")["writing"]
            tab.follow(reply)
            tab.wait_for(reply, "word20")
            site.processes[0].terminate()
            with pytest.raises(ConnectionClosed):
                tab.wait_for_ending(reply)
        site.processes[0].wait(60)
    with closing(sqlite3.connect(site.home / "whetstone.sqlite3")) as database:
        [(saved,)] = database.execute("SELECT text FROM chat_message WHERE id = ?", [reply])
    assert set(re.findall(r"word\d+", str(tab.frames[reply]))) <= set(saved.split())
