"""The log of what admins do. An entry points to the people that it is about, and holds none of their names."""

import re
from contextlib import suppress

from django.apps import apps
from django.http import HttpRequest
from django.urls import NoReverseMatch, Resolver404, resolve

from webapp.accounts.models import AuditEntry, Role, User
from webapp.http.forms import SUBMISSION_FIELD

_UNLOGGED_FIELD = re.compile(f"key|password|secret|token|^{SUBMISSION_FIELD}$")
_NUMBERED_PAGE = re.compile(r"[^?\d]*/(\d{1,18})/")


def record(user: User | None, action: str, detail: str = "", *, subject: User | None = None) -> None:
    """`user` did it, or None for the command line. `subject` is the person whose account it changed."""
    AuditEntry.objects.create(user=user, action=action, detail=detail[:500].replace("\0", ""), subject=subject)


def record_request(request: HttpRequest, user: User, action: str, target: str) -> None:
    """`target` names the model, dataset, project or job that the request changed or made."""
    fields = [
        f"{name}={value!s:.60}" for name, value in request.POST.items() if value and not _UNLOGGED_FIELD.search(name)
    ]
    record(user, action, " ".join(filter(None, [target and f"“{target}”", request.path, *fields])))


def find_object_name(path: str) -> str:
    """The name of the row whose admin page `path` starts with, such as the model of /models/3/change/, if any."""
    if not (page := _NUMBERED_PAGE.match(path)):
        return ""
    for model in apps.get_models():
        with suppress(AttributeError, NoReverseMatch, Resolver404):  # Most models have no page.
            if model(pk=page[1]).get_absolute_url() == page[0] and _is_for_admins(page[0]):  # type: ignore[attr-defined]
                return str(model._base_manager.filter(pk=page[1]).first() or "")[:100]
    return ""


def _is_for_admins(path: str) -> bool:
    """The title of somebody's chat does not belong in the log."""
    return getattr(resolve(path).func, "required_role", None) == Role.ADMIN


def replace_name(name: str, replacement: str) -> None:
    """Remove a name that an admin typed. The entries that Whetstone words itself have none, and have a `subject`."""
    typed = re.compile(rf"(?<![\w/])(?<!role=){re.escape(name)}(?![\w/=])", re.IGNORECASE)
    for pk, detail in list(AuditEntry.objects.filter(subject=None).values_list("pk", "detail")):
        if typed.search(detail):
            AuditEntry.objects.filter(pk=pk).update(detail=typed.sub(replacement, detail))
