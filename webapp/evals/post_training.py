"""The verdict of a training job that was given a test set, a rubric or a baseline."""

from dataclasses import replace
from typing import Any

from evaluation.tasks import BenchmarkSettings
from evaluation.verdict import Verdict
from inference.errors import Refused, TransientError
from training.verdict import COMPARED_ANSWERS, AnswerPair, Comparison
from webapp.catalog.models import LanguageModel
from webapp.datasets import test_sets
from webapp.evals import data, exports, lineage, planning, test_runs
from webapp.evals.models import Evaluation
from webapp.evals.options import VerdictOptions
from webapp.jobs.run import Run
from webapp.serving.targets import Target

MAX_HELD_OUT_ITEMS = 200  # of a held-out split; a test set or a validation set is used whole
SAMPLE_COUNT = 3  # of the compared answers, repeated in the result's `samples`
MAX_ANSWER_CHARACTERS = 2000


def check_verdict_options(options: VerdictOptions) -> None:
    """Refuse, before any training, options with which no verdict could be reached."""
    if options.test_set:
        planning.check_expected_answers(test_sets.find_test_set(options.test_set), options.rubric)
        planning.resolve_rubric_and_judge(options.rubric, options.judge)
    if options.baseline and not planning.find_target(options.baseline).model.is_generative:
        raise Refused(f"The baseline {options.baseline} does not generate text.")
    if options.margin is not None and not _is_requested(options):
        raise Refused("A margin needs --test-set, --rubric or --baseline.")


def evaluate_trained_model(
    run: Run, model: LanguageModel, options: VerdictOptions, result: dict[str, Any]
) -> dict[str, Any]:
    """Return the training job's `result` with the verdict that `options` ask for, and store that on `model` too."""
    if not (_is_requested(options) and model.is_generative):
        return result
    try:
        planned = _plan_runs(model, options, result)
    except TransientError:
        raise
    except Refused as error:
        if options.test_set:
            raise
        run.log(f"No generated answers were scored. {error}")
        return result
    evaluation = test_runs.run_test(run, planned, "verdict")
    result = result | {"evaluation": exports.serialize_score(evaluation)}
    if (
        verdict := evaluation.verdict
    ) is None:  # There is no baseline, as for a classifier, whose parent is an encoder.
        return result | {"test_summary": _describe_score(evaluation)}
    if evaluation.judge and evaluation.judge == result.get("training_judge") and not options.test_set:
        verdict = replace(verdict, metric=replace(verdict.metric, name="pass rate estimated by the training reward"))
    comparison = _build_comparison(evaluation, verdict).to_json()
    with run.open_fenced_transaction():
        LanguageModel.objects.filter(pk=model.pk).update(held_out=model.held_out | {"comparison": comparison})
    outcome = {"verdict": verdict.outcome, "worse": verdict.outcome == "worse"}
    return result | outcome | {"comparison": comparison, "samples": comparison["answers"][:SAMPLE_COUNT]}


def _describe_score(evaluation: Evaluation) -> str:
    score, interval = evaluation.summary.get("score"), evaluation.summary.get("interval")
    if score is None or not interval:
        return f"No case of {evaluation.data_name} was scored."
    return f"Pass rate on {evaluation.data_name}: {score:.1%} (95% interval {interval[0]:.1%} to {interval[1]:.1%})."


def _is_requested(options: VerdictOptions) -> bool:
    return bool(options.test_set or options.rubric or options.baseline)


def _plan_runs(model: LanguageModel, options: VerdictOptions, result: dict[str, Any]) -> list[Evaluation]:
    target, baseline = Target.from_model(model), None
    if options.baseline:
        baseline = planning.find_target(options.baseline)
    elif model.parent and model.parent.is_generative:
        baseline = Target.from_model(model.parent)
    scoring: dict[str, Any] = {"rubric": options.rubric, "judge": options.judge, "margin": options.margin or 0.0}
    if options.test_set:
        return test_runs.plan_test_run(target, test_sets.find_test_set(options.test_set), baseline=baseline, **scoring)
    for fields in lineage.list_stage_held_out_data(model, result):
        if data.read_dataset(fields["version"], fields["held_out"], fields.get("selection")):
            planning.check_expected_answers(fields["version"], options.rubric)
            settings = BenchmarkSettings("rubric", limit=MAX_HELD_OUT_ITEMS if fields["held_out"] < 1 else None)
            return planning.plan_comparisons([(target, baseline)], settings, **scoring, **fields)
    raise Refused("The run held out no prompts.")


def _build_comparison(evaluation: Evaluation, verdict: Verdict) -> Comparison:
    assert evaluation.baseline
    rows = evaluation.items.filter(weight__gt=0, contaminated=False)[:COMPARED_ANSWERS]
    items = [row.content for row in rows]
    baseline_rows = evaluation.baseline.items.filter(weight__gt=0, key__in=[item["key"] for item in items])
    baseline_items = {row.key: row.content for row in baseline_rows}
    answers = [_pair_items(item, baseline_items[item["key"]]) for item in items if item["key"] in baseline_items]
    return Comparison("pass_rate", verdict, answers, evaluation.pk, evaluation.data_name, evaluation.serving)


def _pair_items(item: dict[str, Any], baseline_item: dict[str, Any]) -> AnswerPair:
    texts = item["question"], baseline_item["answer"], item["answer"], item["expected"]
    prompt, before, after, expected = (text.replace("\0", "")[:MAX_ANSWER_CHARACTERS] for text in texts)
    return AnswerPair(prompt, before, after, False, expected, bool(baseline_item["score"]), bool(item["score"]))
