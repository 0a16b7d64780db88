"""Deriving a version from another: a preview of the steps on a sample, and the editor of one record."""

from collections import Counter
from functools import cache
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from inference.errors import NotFound, Refused
from training.records import to_json
from webapp.accounts.access import Request, Role, requires
from webapp.datasets import actions, search, versions
from webapp.datasets.curation.forms import DerivedNameForm, DeriveForm, RecordForm
from webapp.datasets.curation.recipe import Derivation
from webapp.datasets.models import Version
from webapp.datasets.views.browsing import get_version_or_404
from webapp.datasets.views.display import build_record_context
from webapp.http.forms import report_errors_on

EXAMPLES = 2  # of each fate
MAX_INLINE_BYTES = 2**20  # A larger version is derived by a job.


@requires(Role.ADMIN)
def curate(request: Request, pk: int) -> HttpResponse:
    """A GET previews the steps chosen so far, and a POST runs them."""
    from webapp.datasets.curation.expressions import VARIABLES

    version = get_version_or_404(pk)
    data = (request.POST if request.method == "POST" else request.GET).copy()
    data["remove"] = ", ".join(data.getlist("remove"))
    form, naming = DeriveForm(data, version), DerivedNameForm(request.POST or None, initial={"name": version.name})
    context = {"version": version, "form": form, "naming": naming}
    context["names"] = list(dict.fromkeys([*versions.get_columns(version), *VARIABLES]))
    context["more"] = any(data.get(name) for name in ("remove", "rubric", "not_in_run", "not_in", "mix_with"))
    try:
        derivation = form.build_derivation()
        if naming.is_valid():
            return _derive(request, naming.cleaned_data["name"], derivation)
        context |= _preview(derivation)
    except Refused as error:
        context["problem"] = " ".join(
            [str(error), *(str(field_error) for errors in form.errors.values() for field_error in errors)]
        )
    return render(request, "datasets/curate.html", context)


@requires(Role.ADMIN)
def edit(request: Request, pk: int, number: int) -> HttpResponse:
    version = get_version_or_404(pk)
    if not 0 < number <= version.records:
        raise NotFound(f"{version} has no record {number}.")
    [(_, record), *_] = search.search(version, start=number - 1).records
    form = RecordForm(request.POST or None, record)
    if form.is_valid():
        with report_errors_on(form):
            if (edited := to_json(form.build_record())) == to_json(record):
                raise Refused("Nothing was changed.")
            return _derive(request, version.name, Derivation([version.pk], edits={str(number): edited}))
    context = {"version": version, "latest": versions.find(version.name), "number": number, "form": form}
    return render(request, "datasets/edit.html", context)


def _derive(request: Request, name: str, derivation: Derivation) -> HttpResponse:
    read = Version.objects.filter(pk__in=[*derivation.sources, *derivation.not_in_versions])
    is_slow = derivation.not_in_runs or derivation.rubric
    if is_slow or sum(read.values_list("size", flat=True)) > MAX_INLINE_BYTES:
        return redirect(actions.submit_derivation(name, derivation, request.user))
    version, _ = actions.derive(name, derivation, user=request.user)
    messages.success(request, f"Made {version}.")
    return redirect(version)


def _preview(derivation: Derivation) -> dict[str, Any]:
    from webapp.datasets.curation.pipeline import RETAINED, Pipeline, count_lost_pairs  # It loads numpy.

    sample = cache(versions.sample)
    pipeline = Pipeline(derivation, sample)
    outcome = pipeline.classify_records()
    originals = (record for version in pipeline.sources for _, record in sample(version))
    examples, seen = [], Counter[str]()
    for (code, number, record), original in zip(pipeline.iter_records(outcome), originals, strict=True):
        if code != RETAINED:
            title = outcome.reasons[code]
        elif count_lost_pairs(original, record):
            title = "Masked: two responses are now equal"
        else:
            title = "Masked" if record != original else ""
        if title and seen[title] < EXAMPLES:
            seen[title] += 1
            examples.append((title, number, build_record_context(record)))
    return {
        "kept": outcome.counts[RETAINED],
        "looked_at": sum(outcome.counts),
        "is_sample": sum(outcome.counts) < sum(version.records for version in pipeline.sources),
        "steps": pipeline.describe_steps(outcome),
        "examples": examples,
    }
