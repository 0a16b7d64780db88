"""Unsaved benchmark runs. What can be known to fail is refused here, before any job starts."""

from collections.abc import Sequence
from typing import Any

from evaluation import tasks
from inference.errors import Refused
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.datasets.models import Judgment, Labels, Version
from webapp.evals import lineage
from webapp.evals.models import WHOLE, Evaluation
from webapp.evals.options import EvaluationOptions
from webapp.rubrics.lookup import resolve_judge, resolve_rubric
from webapp.serving import routing
from webapp.serving.targets import Target

DEFAULT_RUBRIC = "answer"  # the built-in rubric of `matches_expected`
# The fields that decide what a run asks and how it is scored, whatever the model.
CONFIGURATION_FIELDS = (
    *("settings", "rubric", "judge", "rival"),
    *("stored", "version_id", "held_out", "selection", "data_name"),
)


def find_target(name: str) -> Target:
    """As `routing.resolve`, but a model may also be one that generates no text."""
    if LanguageModel.objects.filter(name=name).exists():
        return Target.from_model(catalog.find_model(name))
    return routing.resolve(name)


def plan_options(options: EvaluationOptions, data_name: str = "") -> list[Evaluation]:
    """Return the runs that `options` ask for, baselines first. `data_name` stands for the uploaded files, if any."""
    targets = [find_target(name) for name in dict.fromkeys(options.models)]
    targets = [target for target in targets if target.name != options.baseline] or targets  # It is run in any case.
    version = versions.find(options.dataset) if options.dataset else None
    if version and tasks.find_task(options.task).name == "rubric":
        check_expected_answers(version, options.rubric)
    return plan_comparisons(
        [(target, choose_baseline(target, options.baseline, options.margin)) for target in targets],
        options.to_settings(),
        margin=options.margin or 0.0,
        data_name=data_name,
        version=version,
        rubric=options.rubric,
        judge=options.judge,
        rival=options.against,
    )


def choose_baseline(target: Target, name: str, margin: float | None) -> Target | None:
    """Return the baseline that was asked for by `name`, or by a `margin` alone, which means the parent."""
    if name:
        return find_target(name)
    if margin is None:
        return None
    if target.model.parent is None:
        raise Refused(f"{target.name} has no parent, so a margin needs --baseline.")
    return Target.from_model(target.model.parent)


def plan_comparisons(
    pairs: Sequence[tuple[Target, Target | None]],
    settings: tasks.BenchmarkSettings,
    *,
    margin: float = 0.0,
    data_name: str = "",
    version: Version | None = None,
    rubric: str = "",
    judge: str = "",
    rival: str = "",
    **data_fields: Any,
) -> list[Evaluation]:
    """Return one run of each (target, baseline) in `pairs`, all on the same items, baselines first.

    `data_fields` are fields of `Evaluation` that replace the usual choice of items from `version`.
    """
    task = tasks.find_task(settings.task)
    fields = _resolve_scoring(task, rubric, judge, rival)
    targets = [*(baseline for _, baseline in pairs if baseline), *(target for target, _ in pairs)]
    if data_fields:
        fields |= {"version": version, "data_name": data_name, **data_fields}
    else:
        models = [target.model for target in targets] + ([find_target(rival).model] if rival else [])
        fields |= _resolve_data(task, data_name, version, models)
    runs = {target.reference: plan_evaluation(target, settings, **fields) for target in targets}
    for target, baseline in pairs:
        if baseline:
            set_baseline(runs[target.reference], runs[baseline.reference], margin)
    return list(runs.values())


def set_baseline(evaluation: Evaluation, baseline: Evaluation, margin: float) -> None:
    if evaluation.target_name == baseline.target_name:
        raise Refused(f"{evaluation.target_name} cannot be its own baseline.")
    evaluation.baseline, evaluation.has_chosen_baseline, evaluation.margin = baseline, True, margin


def plan_evaluation(target: Target, settings: tasks.BenchmarkSettings, **fields: Any) -> Evaluation:
    settings = _validate_settings(settings, target)
    if rival := fields.get("rival"):
        if rival == target.reference:
            raise Refused(f"{target.name} cannot be compared with itself.")
        _validate_settings(settings, find_target(rival))
    if judge := fields.get("judge"):
        tasks.require_generator(judge, catalog.find_model(judge).kind)
    deployment = target.reference if target.revision else ""
    return Evaluation(model=target.model, deployment=deployment, settings=settings.to_stored(), **fields)


def copy_evaluation(evaluation: Evaluation, target: Target, **changes: Any) -> Evaluation:
    """Return a run of `target` on the same items, with the same settings but for `changes`."""
    fields = {name: getattr(evaluation, name) for name in CONFIGURATION_FIELDS}
    version = evaluation.version
    trained_names = {trained.name for trained in lineage.get_training_versions(target.model)}
    if version and evaluation.held_out < WHOLE and version.name in trained_names:
        fields["held_out"] = min(evaluation.held_out, lineage.compute_held_out_fraction([target.model], version))
    return plan_evaluation(target, tasks.BenchmarkSettings(**fields.pop("settings") | changes), **fields)


def describe_default_source(task: tasks.BenchmarkTask) -> str:
    if task.source == "hub":
        return "the hub"
    if task.name != "agreement":
        raise Refused(f"“{task.label}” needs a file or a dataset.")
    if not Judgment.objects.exists():
        raise Refused("Nobody has ranked anything yet. Give a file or a dataset of people's rankings.")
    return "annotators' rankings"


def resolve_rubric_and_judge(reference: str, judge: str) -> dict[str, str]:
    """Return the `rubric` and `judge` fields of a run: the rubric's exact version, and a judge only if it needs one."""
    resolved = resolve_rubric(reference or DEFAULT_RUBRIC)
    if not resolved.rubric.has_pass_criteria:
        raise Refused(f"The rubric {resolved} has only style features, so no reply can pass or fail it.")
    model = resolve_judge(resolved, judge)
    return {"rubric": resolved.reference, "judge": model.name if model else ""}


def check_expected_answers(version: Version, rubric: str) -> None:
    """Refuse `version` if a sample of its records has nothing that the rubric named by `rubric` can score."""
    from evaluation.rubrics.checks import is_scorable  # It loads the checks, which light commands do without.

    resolved = resolve_rubric(rubric or DEFAULT_RUBRIC)
    if not any(
        record.context and is_scorable(resolved.rubric, record, may_retrieve=True)
        for _, record in versions.sample(version)
    ):
        need = (
            f"nothing that the rubric {resolved} can check" if rubric else "no expected answers, so it needs --rubric"
        )
        raise Refused(f"{version} has {need}.")


def _validate_settings(settings: tasks.BenchmarkSettings, target: Target) -> tasks.BenchmarkSettings:
    model, task = target.model, tasks.find_task(settings.task)
    if target.revision and task.likelihood:
        raise Refused(f"{task.label} scores given text, which a deployment cannot do. Name its model, {model}.")
    return tasks.validate_settings(settings, model.name, model.kind, model.info.get("chat_template", False))


def _resolve_scoring(task: tasks.BenchmarkTask, rubric: str, judge: str, rival: str) -> dict[str, Any]:
    if task.name == "rubric" and not rival:
        return dict(resolve_rubric_and_judge(rubric, judge))
    roles = (
        ("a model to compare with", rival, task.has_opponent),
        ("a judge", judge, task.judged),
        ("a rubric", rubric, False),
    )
    for role, name, is_needed in roles:
        if bool(name) != is_needed:
            raise Refused(f"“{task.label}” {'needs' if is_needed else 'does not take'} {role}.")
    return {"judge": judge, "rival": find_target(rival).reference if rival else ""}


def _resolve_data(
    task: tasks.BenchmarkTask, data_name: str, version: Version | None, models: list[LanguageModel]
) -> dict[str, Any]:
    if version is None:
        return {"data_name": data_name[:200] or describe_default_source(task)}
    if data_name or task.source == "hub":
        raise Refused("Give either files or a dataset." if data_name else f"{task.label} cannot be run on a dataset.")
    if task.name == "agreement" and version.labels == Labels.MODEL:
        raise Refused(f"{version} is model-labelled, so it cannot show agreement with people.")
    if version.is_test_set:
        return {"version": version, "data_name": str(version), "held_out": WHOLE}
    held_out = lineage.compute_held_out_fraction(models, version)
    return {"version": version, "data_name": f"{version} held out", "held_out": held_out}
