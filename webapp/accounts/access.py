"""Who may open which view. A view that does not say is closed to all."""

from collections.abc import Callable
from typing import Any, TypeVar

from channels.auth import get_user
from channels.db import database_sync_to_async
from channels.sessions import CookieMiddleware, SessionMiddleware
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin
from django_htmx.middleware import HtmxDetails

from webapp.accounts import audit, keys
from webapp.accounts.idempotency import REPLAYED
from webapp.accounts.models import Role, User
from webapp.http.error_pages import is_navigation, render_error

__all__ = ["AccessMiddleware", "Request", "Role", "is_authenticated", "public", "requires"]

View = TypeVar("View", bound=Callable[..., Any])
PUBLIC = "public"
_TARGET = "whetstone.audit_target"


class Request(HttpRequest):
    """The type of a request that `requires` has let through."""

    user: User
    htmx: HtmxDetails


def requires(role: str, *, logged: bool = True) -> Callable[[View], View]:
    """Open a view to people with `role` or above. Posts to an admin view are `logged` unless they change nothing."""

    def mark(view: View) -> View:
        view.__dict__.update(required_role=role, logged=logged and role == Role.ADMIN)
        return view

    return mark


def public(view: View) -> View:
    """Open a view to anonymous requests. It checks any key or token itself."""
    return requires(PUBLIC)(view)


class AccessMiddleware(MiddlewareMixin):
    def process_view(self, request: HttpRequest, view: Any, args: Any, kwargs: Any) -> HttpResponse | None:
        role = getattr(view, "required_role", None)
        if role == PUBLIC:
            return None
        if not isinstance(request.user, User):
            if is_navigation(request):
                return redirect_to_login(request.get_full_path() if request.method == "GET" else "/")
            return render_error(request, "You are signed out. Sign in again in another tab, then retry.", 401)
        if role is None or not request.user.has_role(role):
            raise PermissionDenied(f"This is for {role}s. Ask an admin if you need it." if role else "")
        if request.method not in ("GET", "HEAD") and view.logged:
            request.META[_TARGET] = audit.find_object_name(request.path)  # now, since the view may delete it
        return None

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        match, changed = request.resolver_match, response.status_code < 400 and REPLAYED not in response
        if _TARGET in request.META and changed and match and isinstance(request.user, User):
            target = request.META[_TARGET] or audit.find_object_name(response.get("Location", ""))
            audit.record_request(request, request.user, match.view_name, target)
        return response


async def is_authenticated(scope: dict[str, Any]) -> bool:
    """Whether an ASGI request carries a session or an API key. For use before Django has read its body."""

    async def has_session(scope: dict[str, Any], receive: Any, send: Any) -> bool:
        return (await get_user(scope)).is_authenticated

    authorization = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
    has_key = await database_sync_to_async(keys.authenticate_header)(authorization) is not None
    return has_key or await CookieMiddleware(SessionMiddleware(has_session))(scope, None, None)
