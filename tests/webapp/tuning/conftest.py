import pytest
from django.utils import timezone

from tests.support.tuning import make_instructions, make_preferences, make_texts
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.jobs.models import Worker


@pytest.fixture
def tuning_site(db, tiny_model, monkeypatch):
    """The model "tiny", a dataset of each kind, and a worker's row. `run_jobs` does that worker's work."""
    monkeypatch.setattr("training.methods.language.SAMPLE_TOKENS", 2)
    monkeypatch.setattr("webapp.jobs.actions.require_worker", lambda: None)
    catalog.register("tiny", "causal", location=str(tiny_model), published=True, quantize="int8")
    prompts = [Record(record.context) for record in make_instructions(6)]
    for name, records in {
        "answers": make_instructions(16),
        "ranked": make_preferences(16),
        "prose": make_texts(16),
        "prompts": prompts,
    }.items():
        versions.freeze(name, records)
    device = {"id": "cpu", "name": "2 CPU cores", "memory_mb": 8000}
    Worker.objects.create(
        name="w", queues=["training"], devices=[device], seen=timezone.now() + timezone.timedelta(hours=1)
    )


@pytest.fixture
def submit(tuning_site, command):
    def run(method, dataset, name, *options, model="tiny"):
        return command(
            "train",
            method,
            "--model",
            model,
            "--dataset",
            dataset,
            "--name",
            name,
            "--epochs",
            1,
            "--held-out",
            0.25,
            *options,
        )

    return run


@pytest.fixture
def trained(submit, run_jobs):
    """trained("sft", "answers", "new") is the model that the command makes."""

    def run(method, dataset, name, *options, **more):
        submit(method, dataset, name, *options, **more)
        [job] = run_jobs()
        assert job.status == "done", [job.error, *job.lines.all()]
        return catalog.find_model(name)

    return run


@pytest.fixture
def real_engine(monkeypatch):
    from inference.client import Client
    from inference.server import create_app
    from tests.support.servers import serve_app

    with serve_app(create_app("secret", 2**32)) as url:
        client = Client([url], "secret")
        monkeypatch.setattr("webapp.runtime.engine.get_client", lambda: client)
        yield client
