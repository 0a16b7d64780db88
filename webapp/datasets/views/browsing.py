import codecs
from itertools import chain
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.db.models import Exists, OuterRef
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.safestring import SafeString
from django.views.decorators.http import require_POST

from inference.errors import Refused
from training.records import is_held_out
from webapp.accounts.access import Request, Role, requires
from webapp.datasets import actions, card, search, versions
from webapp.datasets.forms import DownloadForm
from webapp.datasets.models import DatasetKind, Version
from webapp.datasets.versions import SPLITS
from webapp.datasets.views.display import build_record_context
from webapp.http import charts
from webapp.http.downloads import download
from webapp.http.pages import paginate

MAX_FINDINGS = 200
_findings: dict[tuple[str, str, str], dict[str, Any]] = {}


def get_version_or_404(pk: int) -> Version:
    return get_object_or_404(Version.objects.published().select_related("created_by"), pk=pk)


@requires(Role.ADMIN)
def list_datasets(request: Request) -> HttpResponse:
    newer = Version.objects.filter(name=OuterRef("name"), number__gt=OuterRef("number"))
    latest = Version.objects.published().filter(~Exists(newer)).defer("statistics").order_by("-pk")
    return render(request, "datasets/list.html", {"page": paginate(request, latest)})


@requires(Role.ADMIN)
def show_overview(request: Request, pk: int) -> HttpResponse:
    version = get_version_or_404(pk)
    names = {"prompt_lengths": "Prompt", "response_lengths": "Text" if version.kind == DatasetKind.TEXT else "Response"}
    context = {
        "version": version,
        "form": DownloadForm(actions.get_row_choices(version)),
        **_sample_findings(version, actions.get_row_choices(version)[0], "all"),
        "histograms": [
            _render_histogram(name, bins) for key, name in names.items() if (bins := version.statistics[key])
        ],
        "longer_wins": card.compute_longer_win_rate(version),
        "history": Version.objects.published().filter(name=version.name).defer("statistics")[:20],
    }
    return render(request, "datasets/overview.html", context)


@requires(Role.ADMIN)
def show_omitted_records(request: Request, pk: int) -> HttpResponse:
    """The notice under the download form, for the rows and the split that it now asks for."""
    version = get_version_or_404(pk)
    choices, rows, split = actions.get_row_choices(version), request.GET.get("rows"), request.GET.get("split", "")
    result = _sample_findings(version, rows if rows in choices else choices[0], split if split in SPLITS else "all")
    return render(request, "datasets/_left_out.html", result)


def _sample_findings(version: Version, rows: str, split: str) -> dict[str, Any]:
    """The advice, and what the formats leave out. Equal content gives equal findings, so they are kept."""
    from webapp.datasets.curation import advice  # It loads numpy, which the web process otherwise does without.

    result = _findings.get(key := (version.content_hash, rows, split))
    if result is None:
        sample = [record for _, record in versions.sample(version)]
        chosen = [entry for entry in sample if split == "all" or is_held_out(entry) == (split == "held-out")]
        if len(_findings) >= MAX_FINDINGS:
            _findings.clear()
        result = _findings[key] = {
            "advice": [(entry, urlencode(entry.options)) for entry in advice.build_advice(version, sample)],
            "left_out": actions.count_omitted_records(chosen, rows),
            "looked_at": len(chosen),
            "is_sample": len(sample) < version.records,
        }
    return result


def _render_histogram(name: str, bins: list[list[int]]) -> tuple[str, SafeString]:
    title = f"{name} lengths"
    labels = [f"<{(high + 1) // 1024}k" if high > 1000 else f"<{high + 1}" for _, high, _ in bins]
    return title, charts.draw_bar_chart(
        title, labels, {f"{name}s": [count for *_, count in bins]}, x_title="Characters"
    )


@requires(Role.ADMIN)
def list_records(request: Request, pk: int) -> HttpResponse:
    """`?at=` shows one record whole. A search goes on by itself from `?start=` until the screen is full."""
    version = get_version_or_404(pk)
    query, split = request.GET.get("q", "")[: search.MAX_QUERY], request.GET.get("split", "")
    split = split if split in ("train", "held-out") else "all"
    show_full_record = "at" in request.GET
    start = request.GET.get("at" if show_full_record else "start", "")
    result = search.search(version, query, split, int(start) if start.isdecimal() and len(start) < 10 else 0)
    listed = result.records[: 1 if show_full_record else None]
    context = {
        "version": version,
        "query": query,
        "split": split,
        "records": [
            (position, build_record_context(record, query.split(), clip=not show_full_record))
            for position, record in listed
        ],
        "next": result.end if result.end < version.records and not show_full_record else None,
        "whole": show_full_record,
        "any_found": bool(listed or request.GET.get("found")),
    }
    return render(request, "datasets/_found.html" if request.htmx else "datasets/records.html", context)


@requires(Role.ADMIN)
def list_skipped_rows(request: Request, pk: int) -> HttpResponse:
    version = get_version_or_404(pk)
    page = paginate(request, version.skipped.order_by("pk"), 100)
    return render(request, "datasets/skipped.html", {"version": version, "page": page})


@requires(Role.ADMIN)
def show_card(request: Request, pk: int) -> HttpResponseBase:
    version = get_version_or_404(pk)
    if "download" in request.GET:
        return download([card.render_markdown(version)], "README.md", "text/markdown; charset=utf-8")
    return render(request, "datasets/card.html", {"version": version, "card": card.render_markdown(version)})


@requires(Role.ADMIN)
def export(request: Request, pk: int) -> HttpResponseBase:
    version = get_version_or_404(pk)
    format, split = request.GET.get("format", "trl"), request.GET.get("split", "all")
    lines = actions.export(version, format, split, request.GET.get("rows", "")).iter_lines()
    stem = f"{version.name}-v{version.number}" + (f"-{split}" if split != "all" else "")
    if format == "csv":  # Without the mark, Excel takes the file for a legacy encoding.
        return download(chain([codecs.BOM_UTF8], lines), f"{stem}.csv", "text/csv; charset=utf-8")
    return download(lines, f"{stem}-{format}.jsonl", "application/jsonl")


@requires(Role.ADMIN)
@require_POST
def delete(request: Request, pk: int) -> HttpResponse:
    version = get_version_or_404(pk)
    try:
        actions.delete(version)
    except Refused as error:
        messages.error(request, str(error))
        return redirect(version)
    messages.success(request, f"Deleted {version}.")
    return redirect("datasets:list")
