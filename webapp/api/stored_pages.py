"""The page on which admins filter stored completions into a dataset, and from there into a project."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.loader import render_to_string

from webapp.accounts.access import Request, Role, requires
from webapp.api import stored as completions
from webapp.api.models import StoredCompletion
from webapp.api.options import MetadataFilter
from webapp.datasets.forms import NameField
from webapp.datasets.models import Version
from webapp.http.forms import report_errors_on
from webapp.http.pages import paginate
from webapp.jobs.forms import JobForm
from webapp.jobs.models import Job
from webapp.runtime import addresses


class ConditionsForm(JobForm[MetadataFilter]):
    schema = MetadataFilter

    model = forms.ChoiceField(required=False)
    metadata = forms.CharField(required=False, help_text="Such as app=support, language=de")
    since = forms.DateField(label="From", required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(label="To", required=False, widget=forms.DateInput({"type": "date"}))

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        names = StoredCompletion.objects.order_by("model").values_list("model", flat=True).distinct()
        self.fields["model"].choices = [("", "Any"), *((name, name) for name in names)]  # type: ignore[attr-defined]

    def clean_metadata(self) -> dict[str, str]:
        pairs = [pair.partition("=") for pair in self.cleaned_data["metadata"].split(",") if pair.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise forms.ValidationError("Write each pair as key=value, with commas between pairs.")
        return {key.strip(): value.strip() for key, _, value in pairs}


class FreezeForm(forms.Form):
    name = NameField(label="Name of the dataset", initial="traffic")
    test_set = forms.BooleanField(label="Test set: scored whole, never trained on", required=False)


@requires(Role.ADMIN)
def browse(request: Request) -> HttpResponse:
    conditions, freeze = ConditionsForm(request.GET), FreezeForm(request.POST or None)
    selected = (
        completions.select(**conditions.cleaned_data).defer("request_json", "shadow_json")
        if conditions.is_valid()
        else []
    )
    if conditions.is_valid() and freeze.is_valid():
        with report_errors_on(freeze):
            from webapp.api.jobs import submit_freeze_job  # It loads the dataset readers.

            name, test_set = freeze.cleaned_data["name"], freeze.cleaned_data["test_set"]
            return redirect(submit_freeze_job(name, conditions.get_options(), request.user, test_set))
    context = {
        "conditions": conditions,
        "freeze": freeze,
        "page": paginate(request, selected, 20),
        "any_stored": StoredCompletion.objects.exists(),
        "api_url": addresses.build_public_url("/v1"),
    }
    return render(request, "api/stored.html", context)


def render_job_panel(request: HttpRequest, job: Job) -> str:
    if job.kind != "completions-freeze" or job.status != Job.Status.DONE:
        return ""
    version = Version.objects.published().filter(pk=job.result["version_id"]).first()
    return render_to_string("api/_frozen.html", {"version": version})
