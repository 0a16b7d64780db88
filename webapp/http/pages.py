"""What apps add to pages that they do not own: panels and steps of the loop. Also paging."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from django.core.paginator import Page, Paginator
from django.http import HttpRequest


@dataclass(frozen=True, order=True)
class OverviewStep:
    order: int
    title: str
    about: str
    url_name: str
    achieved: str
    path: str


STEPS: list[OverviewStep] = []
PANELS: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)


def add_panel(slot: str, function: str, *, order: int = 50) -> None:
    """Show HTML where a template says `{% panels slot subject %}`.

    `function` is a dotted path to `(request, subject) -> str`, which returns rendered HTML or an empty string.
    """
    PANELS[slot].append((order, function))


def add_step(title: str, about: str, url_name: str, achieved: str, *, order: int, path: str = "ranking") -> None:
    """Add a step to one `path` of the overview. `achieved` names a `() -> str` that is empty until the step is done."""
    STEPS.append(OverviewStep(order, title, about, url_name, achieved, path))


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "3 models", or an empty string if `count` is 0."""
    return f"{count:,} {noun}{'s' * (count != 1)}" if count else ""


def paginate(request: HttpRequest, rows: Any, size: int = 50) -> Page:
    """The page that `?page=` asks for. Draw its links with `{% include "_paging.html" %}`."""
    return Paginator(rows, size).get_page(request.GET.get("page"))
