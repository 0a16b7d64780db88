"""The benchmark pages over HTTP, with 2,000 runs, of which eight have as many items as MMLU.

python -m benchmarks.evaluation_pages DIRECTORY fill   # not timed
python -m benchmarks.evaluation_pages DIRECTORY time
"""

import argparse
import json
import random
import statistics
import time
from dataclasses import asdict
from pathlib import Path

from tests.support.site import Site

MODELS, BENCHMARKS, ITEMS, SUBJECTS = 40, 50, 14_042, 57
PAGES = ["", "runs/", "runs/1/", "runs/1/?show=wrong&page=300", "pair/?first=1&second=2", "new/", "../models/2/"]


def fill() -> None:
    from django.utils import timezone

    from evaluation.tasks import BenchmarkSettings
    from webapp.catalog.actions import register
    from webapp.evals.models import Evaluation, Item
    from webapp.jobs.models import Job

    draw, job = random.Random(0), Job.objects.create(kind="evaluate", status="done")
    models = [register(f"model-{number}", "endpoint") for number in range(MODELS)]
    part = {"count": ITEMS, "score": 0.5, "interval": [0.49, 0.51]}
    summary = part | {"metric": "accuracy", "bounded": True, "higher_is_better": True, "metrics": {}, "chance": 0.25}
    summary["letters"] = {"predicted": [0.25] * 4, "gold": [0.25] * 4}
    summary["subjects"] = [part | {"subject": f"subject_{number}"} for number in range(SUBJECTS)]
    common = {"job": job, "settings": asdict(BenchmarkSettings("mmlu")), "summary": summary, "finished": timezone.now()}
    runs = Evaluation.objects.bulk_create(
        Evaluation(model=model, benchmark=str(benchmark), data_hash=str(benchmark), is_current=True, **common)
        for benchmark in range(BENCHMARKS)
        for model in models
    )
    data = json.dumps({"question": "word " * 100, "expected": "A", "answer": "B", "score": 0})
    for run in runs[:8]:
        Item.objects.bulk_create(
            Item(
                evaluation=run,
                position=n,
                key=f"{n:012}",
                score=draw.randrange(2),
                weight=1,
                contaminated=False,
                data=data,
            )
            for n in range(ITEMS)
        )


def time_pages(site: Site) -> None:
    with site.serve(), site.create_http_client("admin") as client:
        for page in PAGES:
            took = []
            for _ in range(12):
                began = time.perf_counter()
                client.get(f"{site.url}/benchmarks/{page}").raise_for_status()
                took.append(1000 * (time.perf_counter() - began))
            print(f"/benchmarks/{page}: median {statistics.median(took):.0f} ms, first {took[0]:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("step", choices=["fill", "time"])
    options = parser.parse_args()
    if options.step == "fill":
        Site(options.directory).run_python("from benchmarks.evaluation_pages import fill; fill()")
    else:
        time_pages(Site(options.directory))
