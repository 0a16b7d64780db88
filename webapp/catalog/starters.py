"""The models that a new installation starts with."""

from django.db import transaction

from webapp.catalog import actions, default_deployment
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, Kind, LanguageModel
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job

DEFAULT = "smollm2-360m"
# The n-gram model needs no download and comes first, so that chat works at once.
STARTERS: dict[str, dict[str, object]] = {
    "python-docs-3gram": {"kind": Kind.NGRAM},
    "smollm2-135m": {"kind": Kind.CAUSAL, "location": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantize": "int8"},
    DEFAULT: {"kind": Kind.CAUSAL, "location": "HuggingFaceTB/SmolLM2-360M-Instruct", "quantize": "int8"},
}


@transaction.atomic
def add_starters() -> None:
    """Only once, so that a deleted starter stays deleted. One that failed, as without a network, is tried again."""
    starter_jobs = Job.objects.filter(kind="prepare", params__starter=True)
    if starter_jobs.exists():
        for job in starter_jobs.filter(status=Job.Status.FAILED, made__archived=False):
            jobs.resume(job)
        return
    has_default = Deployment.objects.filter(name=DEFAULT_DEPLOYMENT).exists()
    for name, fields in STARTERS.items():
        model, created = LanguageModel.objects.get_or_create(name=name, defaults=fields)
        if created:
            actions.prepare(model, starter=True)
        if created and name == DEFAULT and not has_default:
            default_deployment.promote_model(model)
