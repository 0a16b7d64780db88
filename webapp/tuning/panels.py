"""What tuning adds to other apps' pages."""

import json

from django.http import HttpRequest
from django.template.loader import render_to_string

from training import verdict
from training.config.descriptions import TUNINGS
from training.improve import MIN_RANKINGS
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets.models import DatasetKind, Version
from webapp.http import pages
from webapp.jobs.models import Job
from webapp.tuning import actions, checks, curves
from webapp.tuning.improve import actions as improving
from webapp.tuning.improve import history
from webapp.tuning.options import TrainJob

LATEST = ("loss", "accuracy", "margin", "reward", "kl", "tokens_per_second")


def render_job_panel(request: HttpRequest, job: Job) -> str:
    if job.kind != "train":
        return ""
    options = job.get_options(TrainJob)
    steps = curves.read_steps(job)
    latest = steps[-1][1] if steps else {}
    context = {
        "job": job,
        "options": options,
        "settings": options.settings,
        "tuning": TUNINGS[options.settings.tuning],
        "plan": job.state.get("plan"),
        "versions": Version.objects.filter(
            pk__in=[*options.versions, job.state.get("taught"), *improving.list_generated_version_ids(job)]
        ),
        "latest": [
            (curves.TITLES[name], curves.format_metric(name, latest[name])) for name in LATEST if name in latest
        ],
        "charts": curves.draw({"Training": steps}),
        "guide": actions.describe_guide(options),
        "comparison": verdict.load_comparison(job.result),
        "rubric_url": improving.find_rubric_url(job.result.get("rubric", "")),
        "kept": next((check for check in reversed(job.result.get("checks", [])) if check["kept"]), None),
        "scores": curves.list_held_out_rows(job.result.get("held_out")),
    }
    return render_to_string("tuning/_run.html", context)


def render_model_actions(request: HttpRequest, model: LanguageModel) -> str:
    if model.kind not in (Kind.CAUSAL, Kind.ENCODER, Kind.REWARD) or checks.is_elmo(model):
        return ""
    return render_to_string("tuning/_model_actions.html", {"model": model})


def render_model_panel(request: HttpRequest, model: LanguageModel) -> str:
    if model.comparison is None:
        return ""
    rounds = history.load_rounds(model) if model.method == "improve" else []
    context = {
        "model": model,
        "comparison": model.comparison,
        "scores": curves.list_held_out_rows(model.held_out),
        "rounds": rounds,
        "chart": history.draw_chart(rounds) if len(rounds) > 1 else "",
        "has_next_round": improving.can_improve(model) and bool(improving.list_rankings([model])),
    }
    return render_to_string("tuning/improve/_model.html", context, request)


def render_answer_format_panel(request: HttpRequest, model: LanguageModel) -> str:
    if not model.answer_format:
        return ""
    schema = model.answer_format.get("schema")
    context = {"model": model, "schema": schema and json.dumps(schema, indent=2, ensure_ascii=False)}
    return render_to_string("tuning/_answer_format.html", context)


def render_improve_panel(request: HttpRequest, version: Version) -> str:
    if version.kind != DatasetKind.PREFERENCES or not version.pairs:
        return ""
    context = {"version": version, "model": improving.infer_model(version), "fewest": MIN_RANKINGS}
    return render_to_string("tuning/improve/_offer.html", context, request)


def render_version_panel(request: HttpRequest, version: Version) -> str:
    return render_to_string(
        "tuning/_version.html", {"version": version, "methods": actions.list_suitable_methods(version)}
    )


def format_tuned_model_count() -> str:
    return pages.format_count(Job.objects.filter(kind="train", made__isnull=False).count(), "tuned model")
