import pytest

from tests.support.chat import open_local_tabs
from tests.support.mock_endpoint import MockEndpoint
from webapp.catalog.actions import register


@pytest.fixture(scope="module")
def server():
    with MockEndpoint() as running:
        yield running


@pytest.fixture
def mock(server, transactional_db):
    """The endpoint behind the models "mock" and "second". They repeat what they are told."""
    server.requests.clear()
    server.proceed.clear()
    server.cancelled = 0
    for name in "mock", "second":
        server.set_script(name, text=lambda body: f"You said {body['messages'][-1]['content']}")
        register(name, "endpoint", location=server.url, remote_name=name, published=True)
    return server


@pytest.fixture
def open_tab(mock):
    with open_local_tabs() as open_:
        yield open_


@pytest.fixture
def tab(open_tab, users):
    return open_tab(users.user)
