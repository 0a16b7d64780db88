"""The sidebar. The sections for admins follow the loop: traffic, data, training, evaluation, deployments."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from django.urls import reverse


@dataclass(frozen=True)
class Section:
    """`pages` maps labels to URL names. The section links to the first, and lists them all while one is open."""

    label: str
    icon: str  # the id of a symbol in static/icons.svg
    role: str
    pages: dict[str, str]


SECTIONS = (
    Section("Chat", "chat", "user", {"Chat": "chat:new"}),
    Section("Annotate", "annotate", "annotator", {"Annotate": "annotate:queues"}),
    Section("Arena", "arena", "user", {"New battle": "arena:arena", "Leaderboard": "arena:leaderboard"}),
    Section("Lab", "lab", "user", {"Lab": "lab:home"}),
    Section("Overview", "overview", "admin", {"Overview": "overview"}),
    Section(
        "Traffic",
        "traffic",
        "admin",
        {"Usage": "deployments:usage", "Stored completions": "api:stored", "Chat feedback": "datasets:feedback"},
    ),
    Section(
        "Data",
        "data",
        "admin",
        {"Datasets": "datasets:list", "Annotation projects": "annotate:projects", "Documents": "documents:list"},
    ),
    Section("Training", "training", "admin", {"Runs": "tuning:list", "Improve": "tuning:improve"}),
    Section("Evaluation", "evaluation", "admin", {"Results": "evals:table", "Rubrics": "rubrics:list"}),
    Section("Models", "models", "admin", {"Models": "catalog:list"}),
    Section("Deployments", "deployments", "admin", {"Deployments": "deployments:list"}),
    Section("System", "system", "admin", {"Jobs": "jobs:list", "People": "accounts:people", "Status": "status"}),
)
_reverse_cached = cache(reverse)


def build_navigation(user: Any, path: str) -> list[dict[str, Any]]:
    """Return the sections that `user` may open. The current page is the one with the longest prefix of `path`."""
    sections = [section for section in SECTIONS if user.has_role(section.role)]
    urls = [_reverse_cached(name) for section in sections for name in section.pages.values()]
    current_url = max((url for url in urls if path.startswith(url)), key=len, default="")
    return [_describe_section(section, current_url) for section in sections]


def _describe_section(section: Section, current_url: str) -> dict[str, Any]:
    urls = {label: _reverse_cached(name) for label, name in section.pages.items()}
    pages = [{"label": label, "url": url, "is_current": url == current_url} for label, url in urls.items()]
    is_current = current_url in urls.values()
    return {
        "label": section.label,
        "icon": section.icon,
        "url": pages[0]["url"],
        "is_admin": section.role == "admin",
        "is_current": is_current,
        "pages": pages if is_current and len(pages) > 1 else [],
    }
