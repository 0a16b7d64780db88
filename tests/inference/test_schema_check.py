import pytest

from inference import schema_check

DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ('{"a": 1}', {"type": "object", "required": ["a"]}, True),
        ('{"b": 1}', DRAFT | {"type": "object", "required": ["a"]}, False),
        ('{"a": 1', {}, False),
        ('"ab"', {"$defs": {"code": {"pattern": "^a+$"}}, "$ref": "#/$defs/code"}, False),
        ("1", {"$ref": "missing.json"}, True),
        ("1", {"type": 5}, True),
    ],
)
def test_only_a_shown_violation_is_invalid(text, schema, expected):
    assert schema_check.is_valid_json(text, schema) is expected


def test_a_schema_that_takes_exponential_time_is_given_up(monkeypatch):
    monkeypatch.setattr(schema_check, "TIMEOUT_SECONDS", 0.02)
    definitions = {f"d{depth}": {"anyOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2} for depth in range(40)}
    assert schema_check.is_valid(1, DRAFT | {"$defs": definitions | {"d40": {"type": "string"}}, "$ref": "#/$defs/d0"})
    assert schema_check.is_valid("a" * 60 + "b", {"pattern": "^(a|aa)+$"})
