import os
from collections.abc import Awaitable, Callable
from typing import IO, Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpRequest, HttpResponseBase

Application = Callable[[Any, Any, Any], Awaitable[None]]  # ASGI


class OneThreadHandler(ASGIHandler):
    """Runs the middleware and the view in one trip to a thread, where Django's handler makes two per middleware.

    Async views and streamed bodies still run on the event loop.
    """

    def load_middleware(self, is_async: bool = False) -> None:
        super().load_middleware(is_async=False)

    def create_request(self, scope: Any, body_file: IO[bytes]) -> Any:
        """Django takes a chunked upload, as some SDKs send, for empty. Its length is known now that it is spooled."""
        request, refusal = super().create_request(scope, body_file)
        if request and "CONTENT_LENGTH" not in request.META:
            request.META["CONTENT_LENGTH"] = str(body_file.seek(0, os.SEEK_END))
            body_file.seek(0)
        return request, refusal

    async def get_response_async(self, request: HttpRequest) -> HttpResponseBase:
        return await sync_to_async(self.get_response)(request)
