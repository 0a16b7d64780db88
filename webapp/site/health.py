"""The state of an installation, for the status page and for Prometheus."""

import shutil
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.db.models import Count
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from webapp.http.metrics import REGISTRY
from webapp.jobs.kinds import QUEUES
from webapp.jobs.models import Job, Worker
from webapp.runtime import engine


def collect_status() -> dict[str, Any]:
    rows = Job.objects.filter(status__in=Job.ACTIVE).values_list("queue", "status").annotate(Count("pk"))
    counts = {(queue, status): count for queue, status, count in rows}
    return {
        "engines": engine.get_client().get_status(),
        "workers": list(Worker.objects.filter_alive().order_by("name")),
        "queues": {queue: {status.value: counts.get((queue, status), 0) for status in Job.ACTIVE} for queue in QUEUES},
        "disk": shutil.disk_usage(settings.HOME),
    }


class _Installation(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        state = collect_status()
        jobs = GaugeMetricFamily("whetstone_jobs", "Jobs that have not ended", labels=["queue", "status"])
        for queue, counts in state["queues"].items():
            for status, count in counts.items():
                jobs.add_metric([queue, status], count)
        up = GaugeMetricFamily("whetstone_engine_up", "Whether the engine answers", labels=["engine"])
        memory = GaugeMetricFamily("whetstone_engine_memory_bytes", "Held by loaded models", labels=["engine"])
        busy = GaugeMetricFamily("whetstone_engine_requests", "Requests in progress", labels=["engine"])
        for engine_status in state["engines"]:
            up.add_metric([engine_status["url"]], not engine_status["error"])
            memory.add_metric([engine_status["url"]], engine_status.get("used_bytes", 0))
            busy.add_metric([engine_status["url"]], sum(model["requests"] for model in engine_status.get("models", [])))
        yield from (jobs, up, memory, busy)
        yield GaugeMetricFamily("whetstone_workers", "Workers seen lately", len(state["workers"]))
        yield GaugeMetricFamily("whetstone_disk_free_bytes", "Free on the home's disk", state["disk"].free)


REGISTRY.register(_Installation())
