"""The usage page, with the prices of models and the limits of keys."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from webapp.accounts.access import Request, Role, requires
from webapp.accounts.models import ApiKey
from webapp.catalog.models import LanguageModel
from webapp.deployments import billing, reports
from webapp.http import charts
from webapp.http.pages import paginate


@requires(Role.ADMIN)
def show_usage(request: Request) -> HttpResponse:
    from webapp.deployments.forms import UsageFilterForm  # The forms load pydantic, which start-up does without.

    form = UsageFilterForm(request.GET)
    form.is_valid()  # A filter that is not valid is left out.
    filters = form.cleaned_data
    span_name = filters.pop("span", "") or "month"
    report = reports.build_report(span_name, **filters)
    context = {
        "report": report,
        "span_name": span_name,
        "spans": reports.SPANS,
        "filters": {name: value for name, value in filters.items() if value},
        "charts": _draw_charts(report["periods"], reports.SPANS[span_name]),
    }
    return render(request, "deployments/usage.html", context)


def _draw_charts(periods: list[dict[str, Any]], span: reports.Span) -> list[tuple[str, str]]:
    labels = [period["start"].strftime(span.date_format) for period in periods]
    definitions: list[tuple[str, dict[str, str], charts.Formatter]] = [
        ("Requests", {"Requests": "requests"}, charts.format_number),
        ("Tokens", {"Input": "prompt_tokens", "Output": "completion_tokens"}, charts.format_number),
        ("Latency, in seconds", {"Median": "latency_p50", "p95": "latency_p95"}, charts.format_number),
        (
            "Time to first token, in seconds",
            {"Median": "first_token_p50", "p95": "first_token_p95"},
            charts.format_number,
        ),
        ("Errors and fallbacks", {"Errors": "error_share", "Fallbacks": "fallback_share"}, charts.format_percent),
        ("Cost", {"Cost": "cost"}, charts.format_number),
    ]
    drawn: list[tuple[str, str]] = []
    for title, columns, value_format in definitions:
        series = {name: [period[column] for period in periods] for name, column in columns.items()}
        drawn.append((title, charts.draw_bar_chart(title, labels, series, value_format=value_format)))
    return drawn


@requires(Role.ADMIN)
def list_prices_and_limits(request: Request) -> HttpResponse:
    context = {
        "models": LanguageModel.objects.visible_to(None).filter_generative(),
        "page": paginate(request, ApiKey.objects.select_related("user", "limit").order_by("user__username", "pk")),
    }
    return render(request, "deployments/prices_and_limits.html", context)


@requires(Role.ADMIN)
def edit_prices(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments.forms import PriceForm

    model = get_object_or_404(LanguageModel, pk=pk)
    form = PriceForm(request.POST if request.method == "POST" else None, initial=billing.describe_prices(model))
    if form.is_valid():
        billing.set_prices(model, form.get_options())
        messages.success(request, f"The prices of {model} are saved. They apply from now on.")
        return redirect("deployments:prices_and_limits")
    return render(request, "deployments/settings_form.html", {"form": form, "title": f"Prices of {model}"})


@requires(Role.ADMIN)
def edit_key_limits(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments.forms import KeyLimitForm

    key = get_object_or_404(ApiKey.objects.select_related("user"), pk=pk)
    form = KeyLimitForm(request.POST if request.method == "POST" else None, initial=billing.describe_key(key))
    if form.is_valid():
        billing.set_key_limits(key, form.get_options())
        messages.success(request, f"The limits of the key {billing.format_key(key)} are saved.")
        return redirect("deployments:prices_and_limits")
    title = f"Limits of the key {billing.format_key(key)}"
    return render(request, "deployments/settings_form.html", {"form": form, "title": title})
