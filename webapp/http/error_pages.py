"""What a person sees when a request fails."""

import logging
import sys

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string

from inference.errors import Refused
from inference.wire.anthropic import errors as anthropic_errors
from webapp.runtime.outages import describe_outage

logger = logging.getLogger(__name__)

API_PATHS = ("/v1/", "/api/")


def build_api_error(path: str, message: str, status: int) -> dict[str, object]:
    """Return an error's body in the shape of the protocol that is served at `path`."""
    if path.startswith(anthropic_errors.PATH_PREFIX):
        return anthropic_errors.build_error(message, status)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def render_error(request: HttpRequest, message: str, status: int) -> HttpResponse:
    """A page for a browser's navigation, OpenAI's error shape for the API, and plain text for scripts.

    The page needs no database, since that may be what failed.
    """
    if request.path.startswith(API_PATHS):
        return JsonResponse(build_api_error(request.path, message, status), status=status)
    if not is_navigation(request):
        return HttpResponse(message, status=status, content_type="text/plain; charset=utf-8")
    return HttpResponse(render_to_string("problem.html", {"message": message, "status": status}), status=status)


def is_navigation(request: HttpRequest) -> bool:
    """Whether the browser will show the response as a page, rather than hand it to htmx or another script."""
    return "HX-Request" not in request.headers and "text/html" in request.headers.get("Accept", "text/html")


def handle_bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, RequestDataTooBig):
        return render_error(request, "That is more than 10 MB of text. Send it as a file.", 413)
    return render_error(
        request, "That request is not valid. If you reached this server by a new name, set PUBLIC_URL.", 400
    )


def handle_forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return render_error(request, str(exception) or "Your account may not do this.", 403)


def handle_not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return render_error(request, "There is nothing here, or it is not yours to see.", 404)


def render_expected_error(request: HttpRequest, error: BaseException | None) -> HttpResponse | None:
    """The response to a refusal or an outage, and None for any other error."""
    if isinstance(error, Refused):
        return render_error(request, str(error), error.status)
    if error and (message := describe_outage(error)):
        logger.error("%s (%s)", message, error)
        return render_error(request, message, 503)
    return None


def handle_server_error(request: HttpRequest) -> HttpResponse:
    """An error in middleware, which reads the session, comes here without passing `process_exception`."""
    return render_expected_error(request, sys.exception()) or render_error(
        request, "Something went wrong on the server. Its log has the details.", 500
    )


def handle_csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    return render_error(request, "This page was opened before you last signed in. Reload it and try again.", 403)
