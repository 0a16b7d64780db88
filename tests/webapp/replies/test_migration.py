import json
import sqlite3
import tarfile
from contextlib import closing

from tests.support.site import ROOT, Site

READ = """
import json
from webapp.arena.models import Answer, Vote
from webapp.chat import search
from webapp.chat.models import Message
print(json.dumps({
    "chat": list(Message.objects.order_by("pk").values_list("reasoning", "text")[:2]),
    "arena": list(Answer.objects.order_by("pk").values_list("reasoning", "text")[:2]),
    "found": [search.search_conversations(Message.objects.first().owner, words)[1]
              for words in ("tags creme", "pondering")],
    "blind": list(Vote.objects.values_list("blind", flat=True)),
}))
"""


def test_thoughts_that_version_0_1_0_kept_in_the_text_move_to_their_column(tmp_path):
    with tarfile.open(ROOT / "tests/releases/0.1.0/home.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    texts = {
        "chat_message": ["<think>My own tags</think>", "<think>Pondering.</think>\n\nCrème."],
        "compare_answer": ["<thinking>Still going", "So.\n</think>\n\nParis"],
    }
    with closing(sqlite3.connect(tmp_path / "whetstone.sqlite3")) as database, database:
        for table, both in texts.items():
            database.executemany(f"UPDATE {table} SET text = ? WHERE id = ?", zip(both, (1, 2), strict=True))
        database.execute("UPDATE compare_vote SET counts_in = 'named'")
    assert json.loads(Site(tmp_path).run_python(READ)) == {
        "chat": [["", "<think>My own tags</think>"], ["Pondering.", "Crème."]],
        "arena": [["Still going", ""], ["So.", "Paris"]],
        "found": [1, 0],
        "blind": [False],
    }
