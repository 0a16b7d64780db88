"""Fixtures for tests that call deployments of mock models through the real web application."""

from types import SimpleNamespace

import openai
import pytest

from tests.support.servers import serve_app
from webapp.accounts import keys
from webapp.catalog import actions as catalog
from webapp.serving import usage


@pytest.fixture(scope="module")
def web_url():
    from webapp.asgi import application

    with serve_app(application) as url:
        yield url


@pytest.fixture
def mock_models(db, mock_endpoint):
    """.hosted and .small: unpublished models that answer with their own names. Each has its `.script`."""
    usage._pending.clear()
    models = SimpleNamespace()
    for name in "hosted", "small":
        model = catalog.register(name, "endpoint", location=mock_endpoint.url, remote_name=name)
        model.script = mock_endpoint.set_script(name, text=f"I am {name} here.")
        setattr(models, name, model)
    return models


@pytest.fixture
def caller(web_url, transactional_db, users, mock_models):
    """The official client, with an ordinary user's key and no retries."""
    with openai.OpenAI(base_url=f"{web_url}/v1", api_key=keys.create(users.user, "app"), max_retries=0) as client:
        yield client


def send_chat(client, text="Hello", model="support", **options):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)
