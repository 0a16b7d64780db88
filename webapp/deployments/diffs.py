"""What differs between two revisions."""

import difflib
import json
from dataclasses import dataclass
from typing import Any, Literal

from webapp.catalog.models import Revision


@dataclass(frozen=True)
class DiffLine:
    kind: Literal["added", "removed", "context"]
    text: str


@dataclass(frozen=True)
class SettingDiff:
    name: str
    lines: list[DiffLine]


def describe_settings(revision: Revision | None) -> dict[str, Any]:
    """Return the revision's settings by the names of their options, without those that are unset."""
    if revision is None:
        return {}
    settings = {
        "model": revision.model_name,
        "system_prompt": revision.system_prompt,
        "collection": revision.collection and revision.collection.name,
        **revision.sampling,
        "tools": revision.tools or None,
        "fallback": revision.fallback_name,
        "timeout": revision.timeout_seconds if revision.fallback_name else None,
        "min_accuracy": revision.min_accuracy,
    }
    return {name: value for name, value in settings.items() if value not in (None, "")}


def compute_diff(before: Revision | None, after: Revision) -> list[SettingDiff]:
    old, new = describe_settings(before), describe_settings(after)
    names = [name for name in new | old if old.get(name) != new.get(name)]
    return [SettingDiff(name, _diff_lines(_to_lines(old.get(name)), _to_lines(new.get(name)))) for name in names]


def _to_lines(value: Any) -> list[str]:
    if value is None:
        return []
    return (value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)).splitlines()


def _diff_lines(old: list[str], new: list[str]) -> list[DiffLine]:
    lines = []
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(1):
        for operation, old_start, old_end, new_start, new_end in group:
            if operation == "equal":
                lines += [DiffLine("context", text) for text in old[old_start:old_end]]
            else:
                lines += [DiffLine("removed", text) for text in old[old_start:old_end]]
                lines += [DiffLine("added", text) for text in new[new_start:new_end]]
    return lines
