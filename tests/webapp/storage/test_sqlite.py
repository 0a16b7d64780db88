import threading
import time

import pytest
from django.db import connection, transaction

from webapp.accounts import personal
from webapp.accounts.models import AuditEntry, User

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(connection.vendor != "sqlite", reason="These are about SQLite."),
]


def test_a_bulk_writer_does_not_starve_another():
    """Counted in the bulk writer's transactions. Without turns, a write waits for hundreds of them."""
    stop, started = threading.Event(), threading.Event()

    def write_in_bulk():
        while not stop.is_set():
            with transaction.atomic():
                AuditEntry.objects.create(action="bulk")
                started.set()
                time.sleep(0.05)
        connection.close()

    writer = threading.Thread(target=write_in_bulk)
    writer.start()
    started.wait()
    waits = []
    for _ in range(5):
        time.sleep(0.12)
        before = AuditEntry.objects.latest("pk").pk
        waits.append(AuditEntry.objects.create(action="one").pk - before)
    stop.set()
    writer.join()
    assert sorted(waits)[2] <= 3


def test_an_erased_name_is_in_none_of_the_databases_files():
    user = User.objects.create(username="Marlowe-Quince")
    personal.erase(user)
    database = connection.settings_dict["NAME"]
    assert not any(b"Marlowe-Quince" in file.read_bytes() for file in database.parent.glob(f"{database.name}*"))
