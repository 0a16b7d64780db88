"""The routers that apps add to /api/. They are named and not imported, so that start-up does not load pydantic."""

ROUTERS: dict[str, str] = {}


def add_router(prefix: str, router: str) -> None:
    """Serve the `webapp.api.routing.Router` at the dotted path `router` under /api/PREFIX. Call it from `apps.py`."""
    ROUTERS[f"api/{prefix}"] = router
