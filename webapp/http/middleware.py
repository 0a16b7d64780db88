import time

from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponsePermanentRedirect
from django.middleware.common import CommonMiddleware

from webapp.http import metrics
from webapp.http.error_pages import render_expected_error

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


class ResponsePolicy(CommonMiddleware):
    """Shows refusals and outages as messages, sets the headers that every response carries, and counts them."""

    def process_request(self, request: HttpRequest) -> HttpResponsePermanentRedirect | None:
        request.META["whetstone.started"] = time.perf_counter()
        # Monitors call each process by its own address, so theirs are the only paths open to any host name.
        return None if request.path in ("/healthz", "/metrics") else super().process_request(request)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return render_expected_error(request, error)

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        response = super().process_response(request, response)
        response.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        response.setdefault("Cache-Control", "private, no-cache")
        if response.streaming:
            response.setdefault("X-Accel-Buffering", "no")
        metrics.RESPONSES.labels(response.status_code).inc()
        if match := request.resolver_match:
            metrics.SECONDS.labels(match.view_name).observe(time.perf_counter() - request.META["whetstone.started"])
        return response
