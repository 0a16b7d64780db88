"""The django-ninja API: /api/ and the stateful part of /v1. A URLconf of its own, loaded by the first call."""

import re
from functools import cache
from typing import Any

import orjson
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.urls import path, resolve
from ninja import NinjaAPI
from ninja.errors import HttpError, ValidationError
from ninja.parser import Parser
from ninja.renderers import JSONRenderer
from ninja.security import HttpBearer

from inference.errors import NotFound, Refused
from webapp.api.openai import completions, files, fine_tuning, responses
from webapp.api.registry import ROUTERS
from webapp.api.routing import make_validation_error
from webapp.api.views import MethodNotAllowed

_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")


class ApiKey(HttpBearer):
    """Declares the scheme in the OpenAPI description. The key has been checked before a request gets here."""

    def __call__(self, request: HttpRequest) -> object:
        return request.user

    def authenticate(self, request: HttpRequest, token: str) -> object:
        return request.user


class JsonParser(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        """Refuses text that a database cannot store: orjson takes no lone surrogate, and PostgreSQL no NUL."""
        if _NUL.search(request.body):
            raise ValueError("It holds a NUL character")
        return orjson.loads(request.body)


class JsonRenderer(JSONRenderer):
    def render(self, request: HttpRequest, data: Any, *, response_status: int) -> bytes:
        """An infinite number becomes null, where the default would write something that is not JSON."""
        return orjson.dumps(data, default=self.encoder_class().default, option=orjson.OPT_NON_STR_KEYS)


api = NinjaAPI(
    title="Whetstone",
    description="Datasets, annotation, tuning and evaluation. `x-role` is the least role that a call needs.",
    version="1",
    auth=ApiKey(),
    parser=JsonParser(),
    renderer=JsonRenderer(),
    openapi_url=None,
    docs_url=None,
    urls_namespace="ninja",
)
api.add_router("v1/files", files.router, tags=["OpenAI"])
api.add_router("v1/fine_tuning/jobs", fine_tuning.router, tags=["OpenAI"])
api.add_router("v1/chat/completions", completions.router, tags=["OpenAI"])
api.add_router("v1/responses", responses.router, tags=["OpenAI"])
for prefix, router in ROUTERS.items():
    api.add_router(prefix, router, tags=[prefix.partition("/")[2]])
urlpatterns = [path("", api.urls)]


@cache
def get_openapi_schema() -> dict[str, Any]:
    return api.get_openapi_schema(path_prefix="/")


def dispatch(request: HttpRequest) -> HttpResponseBase:
    """Every failure is raised as `Refused`, so that both APIs give errors one shape."""
    if "\0" in request.path or "%00" in request.META["QUERY_STRING"]:
        raise Refused("The address holds a NUL character.")
    try:
        match = resolve(request.path_info, __name__)
    except Http404:
        raise NotFound(f"There is no call at {request.path}. /api/openapi.json lists them.") from None
    response = match.func(request, **match.kwargs)
    if response.status_code == 405:
        raise MethodNotAllowed(f"{request.path} takes {response['Allow']} requests.")
    return response


@api.exception_handler(Exception)
def _reraise(request: HttpRequest, error: Exception) -> HttpResponse:
    raise error


@api.exception_handler(Http404)
def _handle_not_found(request: HttpRequest, error: Http404) -> HttpResponse:
    raise NotFound(f"There is nothing at {request.path}, or it is not yours to see.")


@api.exception_handler(HttpError)
def _handle_unreadable_body(request: HttpRequest, error: HttpError) -> HttpResponse:
    raise Refused(f"The request's body is not JSON that can be read: {error.__cause__ or error}.")


@api.exception_handler(ValidationError)
def _handle_validation_error(request: HttpRequest, error: ValidationError) -> HttpResponse:
    first = error.errors[0]
    source, *location = first["loc"]
    raise make_validation_error(first | {"loc": location[1:] if source == "body" else location}, source)
