"""Tags and filters that every template has."""

import secrets
from typing import Any

from django import template
from django.template import RequestContext
from django.template.defaulttags import CsrfTokenNode
from django.utils.html import format_html
from django.utils.module_loading import import_string
from django.utils.safestring import SafeString, mark_safe

from webapp.http.forms import SECRET_TO_SHOW, SUBMISSION_FIELD
from webapp.http.navigation import build_navigation
from webapp.http.pages import PANELS

register = template.Library()


@register.inclusion_tag("_navigation.html", takes_context=True)
def navigation(context: RequestContext) -> dict[str, Any]:
    request: Any = context.request
    sections = build_navigation(request.user, context.get("navigation_path") or request.path)
    is_managing = any(section["is_admin"] and section["is_current"] for section in sections)
    return {"sections": sections, "user": request.user, "is_managing": is_managing}


@register.simple_tag(takes_context=True)
def panels(context: RequestContext, slot: str, subject: object = None) -> SafeString:
    return mark_safe("".join(import_string(path)(context.request, subject) for _, path in sorted(PANELS[slot])))


@register.simple_tag(takes_context=True)
def csrf_token(context: RequestContext) -> SafeString:
    """Django's tag, and the key by which `SubmitOnce` knows a form that is posted twice."""
    token, key = CsrfTokenNode().render(context), secrets.token_hex(8)
    return format_html('{}<input type="hidden" name="{}" value="{}">', token, SUBMISSION_FIELD, key)


@register.inclusion_tag("_secret.html", takes_context=True)
def new_secret(context: RequestContext) -> dict[str, str]:
    return context.request.session.pop(SECRET_TO_SHOW, {})


@register.filter
def percent(fraction: float | None, digits: int = 0) -> str:
    return f"{fraction:.{digits}%}" if isinstance(fraction, int | float) else "–"


@register.filter
def duration(seconds: float | None) -> str:
    if not isinstance(seconds, int | float):
        return "–"
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
