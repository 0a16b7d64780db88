"""A version's dataset card, in the Markdown that the Hugging Face Hub shows."""

import json
import re

from training.records import DEFAULT_HELD_OUT
from webapp.datasets.models import Labels, Version

CREATORS = {Labels.MODEL: ["machine-generated"], Labels.MIXED: ["machine-generated", "other"], Labels.PEOPLE: ["other"]}
SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M")


def compute_longer_win_rate(version: Version) -> float | None:
    """Of the pairs whose lengths differ, the share in which the longer response is preferred."""
    longer, shorter = version.statistics["longer_won"], version.statistics["shorter_won"]
    return longer / (longer + shorter) if longer + shorter else None


def render_markdown(version: Version) -> str:
    statistics = version.statistics
    front = {
        "pretty_name": str(version),
        "task_categories": ["text-generation"],
        "size_categories": [SIZES[min(max(len(str(version.records)) - 3, 0), len(SIZES) - 1)]],
        "annotations_creators": CREATORS.get(Labels(version.labels), []),
        "tags": ["whetstone", version.kind],
    }
    facts = {
        "Kind": version.get_kind_display(),
        "Records": f"{version.records:,}",
        "Responses": f"{statistics['responses']:,}",
        "Preference pairs": f"{version.pairs:,}",
        "Records with earlier assistant turns": f"{statistics['multi_turn']:,}",
        "Labels": version.get_labels_display(),
        "Frozen": f"{version.created:%Y-%m-%d}",
        "Content hash (SHA-256)": f"`{version.content_hash}`",
    }
    for title, key in ("Records with reasoning", "with_reasoning"), ("Records with tool use", "with_tools"):
        if statistics.get(key):
            facts[title] = f"{statistics[key]:,}"
    if len(label_counts := statistics.get("labels", {})) > 1:
        facts |= {f"Records: {Labels(name).label.lower()}": f"{count:,}" for name, count in label_counts.items()}
    if statistics.get("columns"):
        facts["Other columns"] = _escape_markdown(", ".join(statistics["columns"]))
    if (share := compute_longer_win_rate(version)) is not None:
        facts["Pairs of unequal length won by the longer response"] = f"{share:.0%}"
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value), "---"]),
        f"# {_escape_markdown(version)}",
        _render_table(("Fact", "Value"), list(facts.items())),
        _render_section("Sources", [_escape_markdown(line) for line in version.sources]),
        _render_section("Filters", [_escape_markdown(line) for line in version.filters]),
        _render_section(
            "Responses by model", [f"{_escape_markdown(model)}: {count:,}" for model, count in statistics["models"]]
        ),
        "## Splits",
        _render_table(
            ("Split", "Records"),
            [("train", f"{version.records - version.held_out:,}"), ("held-out", f"{version.held_out:,}")],
        ),
        f"A hash of the first user turn holds out about {DEFAULT_HELD_OUT:.0%} of the prompts, "
        "and a record that was masked or edited keeps its split.",
    ]
    for what in "prompt", "response":
        if bins := statistics[f"{what}_lengths"]:
            rows = [(f"{low:,} to {high:,}", f"{count:,}") for low, high, count in bins]
            sections += [f"## {what.title()} lengths", _render_table(("Characters", "Count"), rows)]
    return "\n\n".join(filter(None, sections)) + "\n"


def _escape_markdown(text: object) -> str:
    """Names come from files, and must not turn into markup."""
    return re.sub(r"([\\`*_\[\]<>|#!&~])", r"\\\1", " ".join(str(text).split()))


def _render_section(title: str, lines: list[str]) -> str:
    return f"## {title}\n\n" + "\n".join(f"- {line}" for line in lines) if lines else ""


def _render_table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows])
