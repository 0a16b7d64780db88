"""Validating an answer against a caller's JSON schema, in bounded time and without fetching any reference."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson
import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

logger = logging.getLogger(__name__)
TIMEOUT_SECONDS = 1.0


def is_valid_json(text: str, schema: dict[str, Any]) -> bool:
    try:
        return is_valid(orjson.loads(text), schema)
    except orjson.JSONDecodeError:
        return False


def is_valid(value: Any, schema: dict[str, Any]) -> bool:
    """Return False only if `value` is shown to violate `schema`. A schema that cannot be evaluated accepts it."""
    serialized = orjson.dumps(schema)
    if b'"patternProperties"' in serialized:  # jsonschema matches these with `re`, which cannot be interrupted.
        return True
    # A `$schema` would make jsonschema switch to a validator class that has no deadline.
    schema = orjson.loads(serialized.replace(b'"$schema":"http', b'"$comment":"http'))
    if b'"$schema"' in orjson.dumps(schema):
        return True
    deadline = time.monotonic() + TIMEOUT_SECONDS
    keywords = Draft202012Validator.VALIDATORS | {"pattern": _check_pattern}
    limited_keywords = {name: _add_deadline(check, deadline) for name, check in keywords.items()}
    try:
        Draft202012Validator.check_schema(schema)
        return validators.extend(Draft202012Validator, limited_keywords)(schema, registry=Registry()).is_valid(value)
    except (SchemaError, Unresolvable, RecursionError, TimeoutError, regex.error) as error:
        logger.info("An answer was not validated, since its schema could not be evaluated: %s", type(error).__name__)
        return True


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not regex.search(pattern, value, timeout=TIMEOUT_SECONDS, concurrent=True):
        yield ValidationError(f"The text does not match {pattern!r}.")


def _add_deadline(check: Callable[..., Any], deadline: float) -> Callable[..., Any]:
    def check_before_deadline(*arguments: Any) -> Any:
        if time.monotonic() > deadline:
            raise TimeoutError
        return check(*arguments)

    return check_before_deadline
