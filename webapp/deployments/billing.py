"""The prices of models, and the rate limit and budget of API keys."""

from typing import TYPE_CHECKING, Any

from inference.errors import NotFound
from webapp.accounts.models import ApiKey
from webapp.catalog.models import LanguageModel
from webapp.serving import usage
from webapp.serving.models import KeyLimit

if TYPE_CHECKING:
    from webapp.deployments.options import KeyLimits, Prices


def set_prices(model: LanguageModel, prices: "Prices") -> None:
    model.input_price, model.output_price = prices.input_price, prices.output_price
    model.save(update_fields=["input_price", "output_price"])


def describe_prices(model: LanguageModel) -> dict[str, Any]:
    return {"model": model.name, "input_price": model.input_price, "output_price": model.output_price}


def find_key(pk: int) -> ApiKey:
    if key := ApiKey.objects.select_related("user").filter(pk=pk).first():
        return key
    raise NotFound(f"There is no API key {pk}.")


def format_key(key: ApiKey) -> str:
    """Return the start of the key and its owner. The name that the owner gave it is private."""
    return f"{key.hint}… of {key.user}"


def set_key_limits(key: ApiKey, limits: "KeyLimits") -> None:
    """Replace both limits. One that is None is removed."""
    key.limit, _ = KeyLimit.objects.update_or_create(key=key, defaults=limits.model_dump())


def describe_key(key: ApiKey) -> dict[str, Any]:
    limit = getattr(key, "limit", None) or KeyLimit()
    return {
        "id": key.pk,
        "hint": key.hint,
        "user": key.user.username,
        "requests_per_minute": limit.requests_per_minute,
        "monthly_budget": limit.monthly_budget,
        "monthly_cost": usage.get_monthly_cost(key.pk),
    }
