"""The quotas of unfinished requests, and the models that a caller may use."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from inference.encoder.queries import Embed
from inference.errors import Busy, NotFound, Unsupported
from inference.owners import OwnerSemaphores
from inference.wire import requests
from inference.wire.embeddings import EmbeddingsBody
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.models import Deployment, LanguageModel
from webapp.serving import routing, usage

TEXTS_PER_SAMPLE = 32  # how embeddings count toward SAMPLES


@dataclass
class Quota:
    """How much of something each person's unfinished requests may hold in this web process. Not thread-safe."""

    limit: int
    error_message: str  # with {} for the limit
    used: Counter[int] = field(default_factory=Counter)

    @contextmanager
    def reserve(self, user: User, amount: int = 0) -> Iterator[Callable[[int], None]]:
        """Take `amount` until the block ends. Gives a function that takes more."""
        reserved = 0

        def reserve_more(more: int) -> None:
            nonlocal reserved
            if self.used[user.pk] + more > self.limit:
                raise Busy(self.error_message.format(f"{self.limit:,}"))
            self.used[user.pk] += more
            reserved += more

        try:
            reserve_more(amount)
            yield reserve_more
        finally:
            self.used[user.pk] -= reserved


SAMPLES = Quota(256, "The API writes at most {} answers at once for one person. Wait for some to end.")
BODY_BYTES = Quota(64 * 10**6, "Your unfinished requests would take over {} bytes. Wait for some to end.")
# Tokens and their alternatives, at about 300 bytes each, in answers that are sent or stored whole.
LOGPROBS = Quota(500_000, "Your unstreamed answers hold over {} log-probabilities. Stream them.")
PARSING = OwnerSemaphores(2)  # A large body takes tens of milliseconds to check.


class ModelNotFound(NotFound):
    code = "model_not_found"


def find_model(name: str, user: User) -> LanguageModel:
    try:
        return catalog.find_model(name, user)
    except NotFound as error:
        raise ModelNotFound(str(error)) from None


def describe_model(name: str, user: User) -> dict[str, Any]:
    """Return OpenAI's model object for a deployment or a model."""
    deployment = next((deployment for deployment in routing.list_deployments(user) if deployment.name == name), None)
    return _to_model_object(deployment or find_model(name, user))


def list_models(user: User) -> list[dict[str, Any]]:
    models = LanguageModel.objects.visible_to(user).filter_generative().ready()
    return [*map(_to_model_object, models), *map(_to_model_object, routing.list_deployments(user))]


def _to_model_object(entry: LanguageModel | Deployment) -> dict[str, Any]:
    return {"id": entry.name, "object": "model", "created": int(entry.created.timestamp()), "owned_by": "whetstone"}


def prepare_embeddings(raw: bytes, user: User) -> tuple[EmbeddingsBody, Embed, LanguageModel]:
    body = requests.read(EmbeddingsBody, raw)
    model = find_model(body.model, user)
    if model.kind not in ("encoder", "endpoint"):
        raise Unsupported(f"{model.name} gives no embeddings. An encoder such as all-MiniLM-L6-v2 does.")
    return body, Embed(model=model.to_spec(), texts=body.input, owner=str(user.pk)), model


def record_embedding_usage(model: LanguageModel, key_id: int, token_count: int) -> None:
    key = usage.UsageKey(deployment="", revision=0, rollout=0, model=model.name, key_id=key_id, shadow=False)
    counters = {"requests": 1, "prompt_tokens": token_count, "cost": model.compute_cost(token_count, 0)}
    usage.record_usage(key, counters, {})
