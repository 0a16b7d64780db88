"""What the code relies on in the client of S3."""

import json

from tests.support.servers import wait_until
from tests.support.site import Site, find_free_port

S3 = """
import io, json, threading
from urllib.request import urlopen
from django.core.files.storage import default_storage as storage
from webapp.storage import files
headers = set()
storage.connection.meta.client.meta.events.register("before-send", lambda request, **_: headers.update(request.headers))
key = files.write("uploads/a/rows.jsonl.gz", io.BytesIO(b"packed"))
assert headers and not any("checksum" in name.lower() or "trailer" in name.lower() for name in headers), headers
connections = [storage.connection]
thread = threading.Thread(target=lambda: connections.append(storage.connection))
thread.start(), thread.join()
encoding = urlopen(storage.url(key)).headers["Content-Encoding"]
opened = storage.open(key)
files.delete(key)
print(json.dumps([connections[0] is connections[1], encoding, opened.read().decode()]))
"""


def test_s3_has_one_client_keeps_bytes_as_they_are_and_reads_what_was_opened(tmp_path, minio):
    assert json.loads(Site(tmp_path / "home", **minio.create_bucket()).run_python(S3)) == [True, None, "packed"]


def test_an_s3_that_does_not_answer_is_an_outage(tmp_path, minio):
    settings = minio.create_bucket() | {
        "S3_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}",
        "AWS_MAX_ATTEMPTS": "1",
    }
    done = Site(tmp_path / "home", **settings).run("backup", tmp_path / "b.zip")
    assert done.stderr == "Error: The file storage is not answering. Try again in a moment.\n"


def test_a_deleted_file_leaves_the_cache_of_every_machine(tmp_path, minio):
    settings = minio.create_bucket()
    web, worker = Site(tmp_path / "web", **settings), Site(tmp_path / "worker", **settings)
    prelude = "import io; from webapp.storage import files; keys = 'uploads/a/chats.json', 'models/b/weights'\n"
    cache_both = "files.get_local_path(keys[0]), files.get_local_path('models/b')\n"

    def list_cached_names(site):
        return sorted(path.name for path in (site.home / "cache/files").glob("*/*"))

    worker.run_python(f"{prelude}for key in keys: files.write(key, io.BytesIO(b'private'))\n{cache_both}")
    assert list_cached_names(worker) == ["chats.json", "weights"]
    web.run_python(f"{prelude}{cache_both}files.delete_upload(keys[0])")
    assert list_cached_names(web) == ["weights"]
    with worker:
        worker.start("worker")
        wait_until(lambda: list_cached_names(worker) == ["weights"])
