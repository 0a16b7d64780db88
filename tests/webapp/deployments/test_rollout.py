"""Comparing the arms of a rollout, and usage reports."""

from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from annotate.models import Project
from evaluation.rubrics.schema import validate_rubric
from tests.support.deployments import send_chat
from tests.support.fixtures import JSON
from tests.support.mock_endpoint import get_last_text
from tests.support.servers import wait_until
from webapp.api.models import StoredCompletion
from webapp.catalog.models import Deployment
from webapp.deployments import comparison, reports, sweeps
from webapp.rubrics.actions import save_rubric
from webapp.serving import histograms, usage
from webapp.serving.models import UsageCount


def test_shadowed_arms_are_compared_and_their_disagreements_become_a_project(
    caller, mock_models, deployment_command, run_jobs, users, signed_in
):
    save_rubric("polite", validate_rubric({"criteria": [{"name": "thanks", "contains": "thanks"}]}))
    mock_models.hosted.script.text = "Thanks."
    mock_models.small.script.text = lambda body: get_last_text(body)
    deployment_command("create", "--model", "hosted", "--rubric", "polite")
    deployment_command("update", "--model", "small", "--shadow")
    answers = [send_chat(caller, text, store=True) for text in ("Thanks.", "Many thanks.", "No.", "Go away.")]
    caller.post(f"/chat/completions/{answers[0].id}/feedback", body={"rating": "up"}, cast_to=object)
    wait_until(lambda: not StoredCompletion.objects.filter(shadow_revision=None).exists())
    for _ in range(2):
        sweeps.score_rollouts()
    assert [job.result for job in run_jobs()] == [{"scored": 8}]
    live, candidate = deployment_command("show")["arms"]
    assert (live["requests"], candidate["requests"], candidate["shadow_requests"]) == (4, 0, 4)
    assert [arm["rubric"]["estimate"]["value"] for arm in (live, candidate)] == [1, 0.5]
    assert (live["feedback"]["count"], candidate["errors"]["estimate"]["value"]) == (1, 0)
    assert live["rubric"]["estimate"]["low"] < 0.5

    admin, deployment = signed_in(users.admin), Deployment.objects.get()
    assert "They disagree on 2 stored requests" in admin.get(deployment.get_absolute_url()).text
    for _ in range(2):
        admin.post(f"/projects/disagreements/{deployment.pk}/")
        run_jobs()
    assert [task.size for task in Project.objects.get(name__startswith="support").tasks.all()] == [2, 2]


def test_the_interval_of_the_median_holds_at_every_look():
    durations, histogram = np.random.default_rng(0).lognormal(np.log(0.2), 1, 500), {}
    for count, seconds in enumerate(durations, 1):
        bucket = histograms.get_bucket(seconds)
        histogram[bucket] = histogram.get(bucket, 0) + 1
        if count in (2, 20, 100, 500):
            median = comparison.estimate_median(histogram).estimate
            assert median.low is None if count == 2 else median.low < 0.2 < median.high
    assert median.high / median.low < 2 and median.value == pytest.approx(np.median(durations), rel=0.1)


def test_usage_by_deployment_model_and_key(caller, mock_models, deployment_command, users, api, signed_in, settings):
    admin = api(users.admin)
    admin.put("/api/usage/prices/hosted", {"input_price": 1000, "output_price": 2000}, JSON)
    deployment_command("create", "--model", "small", "--fallback", "hosted")
    for mock_models.small.script.status in 200, 200, 200, 503:
        send_chat(caller)
    report = admin.get("/api/usage?span=year&deployment=support").json()
    assert report["total"].items() >= {"requests": 4, "errors": 0, "fallback_share": 0.25, "cost": 0.009}.items()
    assert [(row["name"], row["requests"], row["errors"]) for row in report["models"]] == [
        ("small", 4, 1),
        ("hosted", 1, 0),
    ]
    [key] = report["keys"]
    assert (key["name"], len(report["periods"]), report["periods"][-1]["requests"]) == (
        f"{caller.api_key[:7]}… of user",
        12,
        4,
    )
    assert admin.put(f"/api/usage/keys/{key['id']}", {"monthly_budget": 5}, JSON).json()["monthly_cost"] == 0.009
    assert signed_in(users.admin).get("/usage/?span=day&key=x").text.count('<figure class="chart">') == 6
    settings.METRICS_TOKEN = "token"
    metrics = admin.get("/metrics", headers={"Authorization": "Bearer token"}).text
    assert f'whetstone_generation_fallbacks_total{{deployment="support",key="{key["id"]}",model="small"' in metrics


def test_a_year_of_traffic_leaves_few_rows_to_read(db, mock_models, monkeypatch):
    now, key = timezone.now(), usage.UsageKey("support", 1, 0, "hosted", 0, False)
    for days in range(330, -1, -10):
        monkeypatch.setattr(timezone, "now", lambda days=days: now - timedelta(days=days))
        usage.record_usage(key, {"requests": 10}, {"latency": 0.1})
        usage.flush_counts()
    usage.delete_expired_counts()
    assert [reports.build_report(span)["total"]["requests"] for span in reports.SPANS] == [10, 30, 340]
    assert UsageCount.objects.filter(period="hour").count() == 1
    assert UsageCount.objects.filter(period="month").count() <= 12
