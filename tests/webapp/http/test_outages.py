"""The database may fail before a view is reached, since the session is read first."""

import pytest
from asgiref.testing import ApplicationCommunicator
from django.contrib.sessions.backends.db import SessionStore
from django.db import OperationalError

from webapp.http.body_limit import limit_body_size


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(OperationalError, 503, "The database is not answering"), (ZeroDivisionError, 500, "Something went wrong")],
)
def test_a_failure_to_read_the_session_is_named(signed_in, users, monkeypatch, error, status, message):
    def load(self):
        raise error

    client = signed_in(users.admin)
    client.raise_request_exception = False
    monkeypatch.setattr(SessionStore, "load", load)
    response = client.get("/arena/")
    assert response.status_code == status
    assert message in response.text


async def test_an_upload_whose_sender_cannot_be_looked_up_is_told_why():
    async def can_upload(scope):
        raise OperationalError

    headers = [(b"content-type", b"multipart/form-data"), (b"transfer-encoding", b"chunked")]
    upload = ApplicationCommunicator(limit_body_size(None, can_upload), {"path": "/datasets/", "headers": headers})
    assert (await upload.receive_output())["status"] == 503
    assert b"The database is not answering" in (await upload.receive_output())["body"]
