import pytest

from inference.server import create_app
from tests.support.ngrams import PROSE
from tests.support.servers import serve_app


@pytest.fixture(scope="module")
def engine_url():
    with serve_app(create_app("secret", 2**32)) as url:
        yield url


@pytest.fixture
def engine(settings, engine_url, transactional_db):
    settings.ENGINE_URLS, settings.ENGINE_SECRET = [engine_url], "secret"


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "prose.txt"
    path.write_text(PROSE * 8)
    return path


@pytest.fixture
def llm(engine, tiny_model):
    from webapp.catalog.actions import register

    return register("tiny", "causal", location=str(tiny_model), dtype="float32", published=True)
