"""A user's stored responses. Each is also a stored chat completion."""

from typing import Any

from inference.wire.responses.replies import ResponseWriter
from inference.wire.stored import read_completions, read_origin
from webapp.accounts.access import Request, Role, requires
from webapp.api import stored as completions
from webapp.api.responses import find_response
from webapp.api.routing import Router

router = Router()


@router.get("/{response_id}")
@requires(Role.USER)
def get_response(request: Request, response_id: str) -> dict[str, Any]:
    stored, state = find_response(request.user, response_id)
    completion, settings = stored.completion, state["settings"] | {"metadata": stored.metadata}
    writer = ResponseWriter(response_id, completion["created"], settings, lambda: read_origin(completion))
    return writer.build_response(read_completions(completion)[0])


@router.delete("/{response_id}")
@requires(Role.USER)
def delete_response(request: Request, response_id: str) -> dict[str, Any]:
    stored, _ = find_response(request.user, response_id)
    completions.delete_completion(stored)
    return {"id": response_id, "object": "response", "deleted": True}
