"""The training job: it feeds the loop, keeps what the loop reports, and enters the result in the catalog."""

from dataclasses import replace
from functools import partial
from typing import Any

from training.data.answer_format import AnswerFormat, infer_answer_format
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.datasets import test_sets
from webapp.evals.post_training import evaluate_trained_model
from webapp.jobs.run import Run
from webapp.tuning import checks, sessions
from webapp.tuning.improve.running import run_improve_job
from webapp.tuning.labelling.job import generate_teacher_dataset
from webapp.tuning.options import TrainJob
from webapp.tuning.recipe import Recipe, find_versions


def train(run: Run) -> dict[str, Any]:
    options = run.get_options(TrainJob)
    if options.settings.method == "improve":
        return run_improve_job(run)
    if "result" not in run.state:  # Otherwise an earlier attempt died after it had registered the model.
        _train_and_register(run, Recipe.from_job(options))
    result = run.state["result"]
    if model := run.job.made.filter(name=result["model"]).first():
        return evaluate_trained_model(run, model, options.verdict, result)
    return result


def _train_and_register(run: Run, recipe: Recipe) -> None:
    model, guide = checks.find_models(recipe, partial(catalog.find_for_job, run))
    if guide and recipe.teacher_writes:
        if "taught" not in run.state:
            run.save(taught=generate_teacher_dataset(run, recipe, guide).pk)
        recipe = replace(recipe, versions=find_versions([run.state["taught"]]))
    run.report_progress(0, 0, "Reading the records")
    records = test_sets.exclude_test_cases(run, sessions.read_records(run, recipe, recipe.versions))
    answer_format = _select_answer_format(run, recipe, records)
    with sessions.create_work_directory(run.job) as directory:
        finished = sessions.run_session(run, recipe, model, guide, records, directory, answer_format=answer_format)
        sessions.save_result(run, recipe, None if recipe.settings.from_scratch else model, finished)


def _select_answer_format(run: Run, recipe: Recipe, records: list[Record]) -> AnswerFormat:
    if recipe.settings.method != "sft" or recipe.settings.free_text:
        return {}
    answer_format = infer_answer_format(records)
    if answer_format:
        content = "share a JSON schema" if "schema" in answer_format else f"are {len(answer_format['labels']):,} labels"
        run.log(f"The answers {content}, to which the model will be constrained. --free-text turns that off.")
    return answer_format
