"""Queries, for which OpenAI has no shape. Each is posted to /v1/queries/NAME and answered by one server-sent event."""

import importlib
from typing import Any, Generic

import orjson

from inference.errors import NotFound
from inference.protocol import Frozen, Query, Reply
from inference.wire import errors

MODULES = ("inference.protocol", "inference.ngram.queries", "inference.encoder.queries")


class QueryAnswer(Frozen, Generic[Reply]):
    reply: Reply


def find_query_class(name: str) -> type[Query]:
    for module in MODULES:
        for value in vars(importlib.import_module(module)).values():
            if isinstance(value, type) and issubclass(value, Query) and vars(value).get("name") == name:
                return value
    raise NotFound(f"The engine knows no query called {name!r}.")


def _get_answer_type(query: Query) -> Any:
    generic = next(base for base in type(query).__mro__ if base.__base__ is Query)
    return QueryAnswer.__class_getitem__(generic.__pydantic_generic_metadata__["args"])  # type: ignore[attr-defined]


def write_reply(query: Query[Reply], reply: Reply) -> bytes:
    return b"data: %b\n\n" % _get_answer_type(query)(reply=reply).model_dump_json().encode()


def read_reply(query: Query[Reply], data: bytes) -> Reply:
    if data.startswith(b'{"error"'):
        raise errors.read(orjson.loads(data))
    return _get_answer_type(query).model_validate_json(data).reply
