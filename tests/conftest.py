import pytest
from hypothesis import settings

from inference.endpoint import retries
from inference.garbage_collection import reduce_collection_frequency
from tests.support.tiny import save_tiny_model

pytest_plugins = ["tests.support.fixtures", "tests.support.mock_endpoint", "tests.support.pages", "tests.support.site"]

reduce_collection_frequency()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a tiny Llama chat model."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    """A mock's HTTP 500 is retried as often as a real one, but without the waits."""
    delays = {priority: [0] * len(seconds) for priority, seconds in retries.SERVER_ERROR_DELAYS.items()}
    monkeypatch.setattr(retries, "SERVER_ERROR_DELAYS", delays)


def pytest_addoption(parser):
    parser.addoption("--database-only", action="store_true", help="run only the tests that depend on the database")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--database-only"):
        items[:] = filter(depends_on_database, items)


def depends_on_database(item):
    """Tests that run a real model are left out: tests/system/test_several_machines.py does that on PostgreSQL."""
    fixtures = set(item.fixturenames)
    uses_database = item.get_closest_marker("django_db") or fixtures & {"db", "transactional_db"}
    return uses_database and not fixtures & {"tiny_model", "agent_directories"}
