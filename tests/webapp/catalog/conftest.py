import pytest

from tests.support.servers import serve_app


@pytest.fixture
def engine(settings):
    from inference.server import create_app

    with serve_app(create_app(settings.ENGINE_SECRET, 2**32)) as url:
        settings.ENGINE_URLS = [url]
        yield
