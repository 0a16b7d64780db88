from types import SimpleNamespace

import openai
import pytest

from inference.server import create_app
from tests.support import fake_backend
from tests.support.servers import serve_app
from webapp.accounts import keys
from webapp.catalog.actions import register


@pytest.fixture(scope="module")
def web():
    from webapp.asgi import application

    with serve_app(application) as url:
        yield url


@pytest.fixture
def sdk(web, transactional_db, users):
    """.user, .other and .admin: the official client, with that person's key, against the real web application."""
    names = "user", "other", "admin"
    clients = {
        name: openai.OpenAI(base_url=f"{web}/v1", api_key=keys.create(getattr(users, name), "k")) for name in names
    }
    yield SimpleNamespace(**clients)
    for client in clients.values():
        client.close()


@pytest.fixture
def echo_engine(settings):
    """An engine whose every model repeats its prompt."""
    with serve_app(create_app("secret", 2**30, fake_backend.BACKENDS)) as url:
        settings.ENGINE_URLS, settings.ENGINE_SECRET = [url], "secret"
        yield


@pytest.fixture(scope="session")
def agent_directories(tmp_path_factory):
    from tests.support.agent import save_agent
    from tests.support.tiny_encoder import save_tiny_encoder

    return save_agent(tmp_path_factory.mktemp("agent")), save_tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def agent_servers(web, agent_directories):
    agent, encoder = agent_directories
    with serve_app(create_app("secret", 2**33)) as engine:
        yield SimpleNamespace(engine=engine, web=web + "/v1", agent=agent, encoder=encoder)


@pytest.fixture
def agent_client(agent_servers, transactional_db, users, settings):
    """OpenAI's client, with a user's key, for the models "agent" and "bert" on a real engine."""
    settings.ENGINE_URLS, settings.ENGINE_SECRET = [agent_servers.engine], "secret"
    register("agent", "causal", location=str(agent_servers.agent), published=True)
    register("bert", "encoder", location=str(agent_servers.encoder), published=True)
    with openai.OpenAI(base_url=agent_servers.web, api_key=keys.create(users.user, "test"), max_retries=0) as client:
        yield client
