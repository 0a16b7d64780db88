"""The stages of an Improve job: a rubric, prompts, demonstrations, a warm start, on-policy rounds and the verdict.

Each stage saves its outcome in the job's state, so a later attempt goes on after the last one that finished.
"""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluation.rubrics.fitting import fit_rubric
from evaluation.rubrics.schema import Rubric
from inference.errors import Refused, TransientError
from training.config.task import Finished
from training.improve import MIN_RANKINGS
from training.improve.config import DEFAULT_CONFIG, WARM_START_CLASS
from training.improve.prompts import exclude_prompts, split_prompts
from training.records import Record, compute_split_point
from training.rewards import Condition
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import test_sets, versions
from webapp.datasets.models import Labels, Version
from webapp.evals import lineage
from webapp.evals.post_training import evaluate_trained_model
from webapp.generation.actions import generate_prompts
from webapp.jobs.run import Run
from webapp.rubrics.actions import save_rubric
from webapp.rubrics.filters import compile_filter
from webapp.rubrics.lookup import resolve_rubric
from webapp.rubrics.scoring import build_judge, build_scorer
from webapp.runtime import engine
from webapp.storage import files
from webapp.tuning import sessions
from webapp.tuning.improve.actions import derive_name, needs_fit
from webapp.tuning.improve.demonstrations import SOURCES, DemonstrationWriter, count_sources
from webapp.tuning.improve.options import ImproveSources
from webapp.tuning.improve.rules import RuleReward
from webapp.tuning.improve.selection import select_clear_prompts
from webapp.tuning.improve.teacher import Teacher
from webapp.tuning.options import TrainJob
from webapp.tuning.recipe import Recipe, find_versions

MIN_DEMONSTRATIONS = 8  # With fewer, a warm start would teach canned replies.


def run_improve_job(run: Run) -> dict[str, Any]:
    stored = run.get_options(TrainJob)
    sources = stored.improve or ImproveSources()  # Release 0.2.0 stored none.
    if "result" not in run.state:
        ImproveStages(run, Recipe.from_job(stored), sources).train()
    result = run.state["result"]
    model = LanguageModel.objects.filter(job=run.job).first()
    if model is None:
        return result
    rubric = run.state.get("rubric", "")
    verdict_rubric = rubric if rubric and resolve_rubric(rubric).rubric.has_pass_criteria else ""
    return evaluate_trained_model(run, model, sources.model_copy(update={"rubric": verdict_rubric}), result)


class ImproveStages:
    def __init__(self, run: Run, recipe: Recipe, sources: ImproveSources) -> None:
        self.run, self.recipe, self.sources, self.config = run, recipe, sources, DEFAULT_CONFIG
        self.owner = f"job:{run.job.pk}"
        find = partial(catalog.find_for_job, run)
        self.model = find(recipe.model)
        self.teacher = find(sources.teacher) if sources.teacher else self.model
        self.judge = find(sources.judge) if sources.judge else None

    def train(self) -> None:
        """Run every stage before the verdict, register the model, and save `result` in the job's state."""
        run = self.run
        if "rubric" not in run.state and run.state.get("checkpoint"):
            run.log("An earlier release began this run. Its checkpoint does not fit this recipe, so it starts again.")
            run.job.metrics.all().delete()
            sessions.discard_checkpoint(run)
        run.report_progress(0, 0, "Reading the records")
        records = test_sets.exclude_test_cases(run, _read_records(self.recipe.versions))
        reward = self._build_reward(records)
        if reward or self.sources.teacher:
            records += self._generate_prompts(records)
        split = split_prompts(records, lineage.collect_trained_split_points(self.model, 1.0))
        report: dict[str, Any] = {
            "held_out_prompts": list(map(compute_split_point, split.held_out)),
            "held_out_examples": len(split.held_out),
        }
        with sessions.create_work_directory(run.job) as directory:
            if reward:
                finished = self._train_on_rules(reward, split.training, records, split.held_out, directory)
                report |= {"rubric": run.state["rubric"], "demonstrations": run.state.get("demonstration_sources")}
                report["training_judge"] = self.sources.judge if reward.scorer.rubric.needs_judge else ""
            else:
                finished = self._run_session(self.recipe, records, directory, validation=split.held_out)
                report["held_out_ranked"] = sum(bool(record.responses) for record in split.held_out)
            sessions.save_result(run, self.recipe, self.model, replace(finished, result=finished.result | report))
        files.delete(run.state.get("warm_start", {}).get("key", ""))

    def _build_reward(self, records: list[Record]) -> RuleReward | None:
        if "rubric" not in self.run.state:
            is_fitted = needs_fit(self.sources, self.recipe.versions)
            self.run.save(rubric=self._fit_rubric(records) if is_fitted else self.sources.rubric)
        if not self.run.state["rubric"]:
            return None
        scorer = build_scorer(self.run.state["rubric"], self.judge, owner=self.owner)
        return RuleReward(scorer, self.run.state.get("insertions"), self.recipe.settings.seed, self.config)

    def _fit_rubric(self, records: list[Record]) -> str:
        """Return the reference of a rubric for the guidelines and the feedback, or "" if the rankings must do."""
        run, sources = self.run, self.sources
        has_rankings = sum(any(record.pairs()) for record in records) >= MIN_RANKINGS
        try:
            fit = fit_rubric(
                records,
                guidelines=sources.guidelines,
                judge=build_judge(self.judge, owner=self.owner) if self.judge else None,
                base=resolve_rubric(sources.rubric).rubric if sources.rubric else None,
                compile_filter=compile_filter,
                progress=lambda _, message: run.report_progress(0, 0, message),
            )
        except TransientError:
            raise
        except Refused as error:
            if not (has_rankings or sources.rubric):
                raise
            run.log(f"No rubric was fitted. {error}")
            return sources.rubric
        for note in fit.notes:
            run.log(note)
        # The style reward fits the same rankings with more features, and gives each token a reward of its own.
        criteria = [entry for entry in fit.rubric.criteria if not (has_rankings and entry.fitted and entry.style)]
        if not criteria:
            return ""
        name, note = derive_name(self.recipe.name, "rubric"), f"Fitted by job {run.job.pk}"
        version = save_rubric(name, Rubric(criteria=tuple(criteria)), user=run.job.user, note=note, judge=self.judge)
        run.log(f"Fitted the rubric {version}, with {len(criteria)} criteria.")
        return str(version)

    def _generate_prompts(self, records: list[Record]) -> list[Record]:
        """Return prompts that the teacher writes like those of `records`, if those are too few."""
        run = self.run
        missing_count = self.config.min_prompts - len(set(map(compute_split_point, records)))
        if "generated_prompts" not in run.state:
            version_ids = []
            try:
                if missing_count > 0:
                    prompts = generate_prompts(run, teacher=self.teacher, count=missing_count, examples=records)
                    version_ids = [self._freeze("prompts", prompts, f"Prompts generated by {self.teacher}").pk]
            except TransientError:
                raise
            except Refused as error:
                run.log(f"No further prompts were generated. {error}")
            run.save(generated_prompts=version_ids)
        return _read_records(self._include_versions("generated_prompts"))

    def _train_on_rules(
        self, reward: RuleReward, prompts: list[Record], records: list[Record], held_out: list[Record], directory: Path
    ) -> Finished:
        rubric = reward.scorer.rubric
        prompt_count = self.config.get_max_prompts(rubric.needs_judge)
        prompts = [record for record in prompts if reward.scorer.applies_to(record)][:prompt_count]
        if not prompts:
            raise Refused(f"No prompt is left that the rubric {self.run.state['rubric']} can score.")
        report_progress = partial(self.run.report_progress, 0, 0)
        prompts = select_clear_prompts(reward.scorer, prompts, self.config.min_condition_certainty, report_progress)
        demonstrations = self._write_demonstrations(reward, prompts) if rubric.has_pass_criteria else []
        conditions = reward.list_conditions(prompts) if demonstrations and self.config.train_decisions else []
        warm_start = self._train_warm_start(demonstrations, conditions, directory) if demonstrations else None
        task_fields: dict[str, Any] = {"reward": reward, "conditions": conditions}
        task_fields["validation"] = () if rubric.has_pass_criteria else held_out
        start_model = self.model
        if warm_start:
            start_model = copy.copy(self.model)  # It is never saved.
            start_model.adapter = warm_start["key"]
            task_fields["step_offset"] = warm_start["steps"]
        has_questions = any(criterion.question for criterion in rubric.criteria)
        recipe = replace(self.recipe, settings=self.config.to_rule_settings(self.recipe.settings, has_questions))
        rankings = [record for record in exclude_prompts(records, held_out) if len(record.responses) > 1]
        records = rankings + exclude_prompts(prompts, rankings)
        finished = sessions.run_session(self.run, recipe, start_model, None, records, directory, **task_fields)
        if finished.directory or not warm_start:
            return finished
        self.run.log("The on-policy rounds added nothing, so the model is that of the warm start.")
        result = {name: value for name, value in finished.result.items() if name != "reason"}
        return Finished(files.get_local_path(warm_start["key"]), result, warm_start["info"])

    def _train_warm_start(
        self, demonstrations: list[Record], conditions: list[Condition], directory: Path
    ) -> dict[str, Any]:
        """Return the stored adapter's `key`, its `steps` and its `info`."""
        run = self.run
        previous = run.state.get("warm_start")
        if previous and any(files.walk(previous["key"])):
            return previous
        if previous:
            run.log("The warm start's adapter has been cleaned up, so the run starts again.")
            sessions.discard_checkpoint(run, warm_start={})
        recipe = replace(self.recipe, settings=self.config.to_warm_start_settings(self.recipe.settings))
        (stage_directory := directory / "warm-start").mkdir()
        finished = self._run_session(
            recipe, demonstrations, stage_directory, conditions=conditions, implementation=WARM_START_CLASS
        )
        assert finished.directory is not None
        key, steps = files.store(finished.directory, run.storage_prefix), len(finished.result["losses"])
        sessions.discard_checkpoint(run, warm_start={"key": key, "steps": steps, "info": finished.info})
        return run.state["warm_start"]

    def _write_demonstrations(self, reward: RuleReward, prompts: list[Record]) -> list[Record]:
        run = self.run
        if "demonstrations" not in run.state:
            teacher = Teacher(engine.get_client(), self.teacher.to_spec(), self.owner, self.recipe.settings.seed)
            records = DemonstrationWriter(reward, teacher, self.config).write(
                prompts, partial(run.report_progress, 0, 0)
            )
            counts = count_sources(records)
            run.log(
                f"{len(records):,} replies to {min(len(prompts), self.config.demonstration_count):,} prompts pass the "
                f"rubric, for {teacher.token_count:,} tokens of {self.teacher}."
            )
            version_ids = []
            if len(records) >= MIN_DEMONSTRATIONS:
                version_ids = [self._freeze("demonstrations", records, f"Replies written by {self.teacher}").pk]
            else:
                run.log("That is too few for a warm start. A larger teacher may do better.")
            sources = {SOURCES[source]: count for source, count in counts.items()}
            run.save(demonstrations=version_ids, demonstration_sources=sources, insertions=reward.insertions)
        return _read_records(self._include_versions("demonstrations"))

    def _run_session(self, recipe: Recipe, records: list[Record], directory: Path, **options: Any) -> Finished:
        return sessions.run_session(self.run, recipe, self.model, None, records, directory, **options)

    def _freeze(self, suffix: str, records: list[Record], source: str) -> Version:
        name = derive_name(self.recipe.name, suffix)
        sources = [*(f"Based on {version}" for version in self.recipe.versions), source]
        version = versions.freeze(name, records, sources=sources, labels=Labels.MODEL, user=self.run.job.user)
        self.run.log(f"Froze {version.records:,} model-labelled records as {version}.")
        return version

    def _include_versions(self, state_key: str) -> list[Version]:
        """Add the datasets whose ids the job's state has under `state_key` to the model's lineage, and return them."""
        datasets = find_versions(self.run.state[state_key])
        self.recipe = replace(self.recipe, versions=[*self.recipe.versions, *datasets])
        return datasets


def _read_records(datasets: list[Version]) -> list[Record]:
    return [record for version in datasets for record in versions.read(version)]
