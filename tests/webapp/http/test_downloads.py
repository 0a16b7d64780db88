import pytest
from asgiref.sync import async_to_sync
from django.db import connection

from webapp.accounts.models import User
from webapp.http.downloads import download


@pytest.mark.django_db(transaction=True)
@pytest.mark.skipif(connection.vendor != "postgresql", reason="Only PostgreSQL's connections come from a pool.")
def test_a_download_holds_no_connection_while_it_waits_for_its_reader():
    response = download((str(User.objects.count()) * 2**18 for _ in range(2)), "zeros.txt", "text/plain")
    chunks = aiter(response)

    @async_to_sync
    async def read_first_chunk():
        return await anext(chunks)

    assert read_first_chunk() == b"0" * 2**18
    assert connection.connection is None
