import math
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db.models import ProtectedError

from inference.errors import Refused, Unavailable
from inference.home import get_home
from tests.support.tiny import save_tiny_model
from tests.support.tuning import make_instructions, make_preferences, make_prompt, make_unpaired_labels
from training.config.descriptions import METHODS
from training.config.estimate import Device
from training.records import Record, Response, is_held_out
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job, Worker
from webapp.jobs.run import Run
from webapp.storage import files
from webapp.tuning import actions, memory_planning, planning, sessions


def test_the_result_enters_the_catalog_with_its_lineage_and_scores(trained, command):
    model = trained("sft", "answers", "new", "--dataset", "ranked", "--batch-size", 5)
    summary = command("job", "show", model.job_id)
    assert (model.parent.name, model.method, model.published, model.quantize) == ("tiny", "sft", False, "int8")
    assert {str(version) for version in model.versions.all()} == {"answers@1", "ranked@1"}
    assert (
        model.held_out == summary["held_out"] | {"comparison": summary["comparison"]} and summary["verdict"] != "worse"
    )
    assert len(summary["losses"]) == math.ceil(summary["examples"] / 5) == model.job.metrics.count()
    assert summary["train_seconds"] > 0 and summary["peak_memory_mb"] > 100 and len(summary["samples"]) == 3
    assert not list(get_home().glob("cache/training/*"))


def test_a_chain_is_submitted_once(submit, run_jobs):
    first = submit("sft", "answers", "new", "--then-dpo", "ranked", "--then-evaluate")
    assert [job["kind"] for job in first["then"]] == ["train", "evaluate"]
    jobs.cancel(jobs.find_job(first["then"][1]["job"]))  # It needs an engine, and has tests of its own.
    _, dpo = run_jobs()
    assert [model.name for model in catalog.find_model("new-dpo").get_lineage()] == ["new-dpo", "new", "tiny"]
    assert dpo.result["losses"][0] == pytest.approx(math.log(2))
    assert set(dpo.result["held_out"]["after"]) >= {"loss", "accuracy"}


def test_a_model_from_nothing_has_no_parent_and_can_be_tuned(trained):
    new = trained("pretrain", "prose", "new", "--from-scratch", "tiny", model="")
    assert (new.parent, new.adapter, new.info["context_length"]) == (None, "", 1024)
    assert trained("sft", "answers", "chat", model="new").stored == new.stored


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft answers tiny", "already a model called tiny"),
        ("sft answers a?b", "cannot be a model's name"),
        ("sft nothing new", "no dataset named nothing"),
        ("sft answers new --model missing", "no model called 'missing'"),
        ("sft answers new --model remote", "cannot be tuned"),
        ("sft prompts new", "holds prompts, and SFT needs a prompt with a good answer"),
        ("dpo answers new", "holds instructions, and DPO needs"),
        ("sft answers new --then-dpo answers", "holds instructions, and DPO needs"),
        ("sft answers new --then-evaluate nonsense", "no suite named nonsense"),
        ("ppo prompts new", "needs a reward model"),
        ("ppo prompts new --reward-model tiny", "not a reward model"),
        ("grpo prompts new --checker json --judge tiny", "not several"),
        ("grpo prompts new --checker answer", "No record can be scored by the answer checker, which needs"),
        ("grpo answers new --checker answer --samples 1", "needs at least 2"),
        ("dpo ranked new --beta 0", "Beta must be above 0"),
        ("kto answers new", "needs bad answers"),
        ("sft answers new --then-evaluate repeat", "tiny has been run on no benchmark"),
        ("distill answers new --teacher remote", "vocabulary"),
        ("sft answers new --beta 0.2", "Beta has no meaning for SFT"),
        ("sft answers new --epochs nan", "Invalid --epochs .* finite"),
        ("sft answers new --batch-size 0", "Invalid --batch-size .* greater than or equal to 1"),
        ("sft answers new --held-out 1", "Invalid --held-out .* less than or equal to 0.9"),
        ("sft answers new --precision float16", "--precision: invalid choice"),
    ],
)
def test_bad_input_is_refused_and_queues_nothing(submit, line, message):
    catalog.register("remote", "endpoint", location="http://127.0.0.1:9/v1")
    with pytest.raises(CommandError, match=message):
        submit(*line.split())
    assert not Job.objects.exists()


def test_a_queued_run_keeps_its_name_and_its_dataset(submit):
    job = jobs.find_job(submit("sft", "answers", "new")["job"])
    with pytest.raises(CommandError, match="already making"):
        submit("dpo", "ranked", "new")
    with pytest.raises(ProtectedError):
        versions.find("answers").delete()
    jobs.cancel(job)
    versions.find("answers").delete()


def test_a_name_taken_meanwhile_loses_no_work(submit, run_jobs):
    number = submit("sft", "answers", "new", "--then-dpo", "ranked")["job"]
    catalog.register("new", "endpoint", location="http://127.0.0.1:9/v1")
    run_jobs()
    assert catalog.find_model("new-dpo").parent.name == f"new-job-{number}"


def test_an_interrupted_job_goes_on_from_its_stored_checkpoint(trained, submit, run_jobs, monkeypatch):
    options = "--batch-size", 2
    unbroken = trained("dpo", "ranked", "unbroken", *options).job
    monkeypatch.setattr(sessions, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("webapp.jobs.leases.MIN_RETRY_DELAY", timedelta(0))
    metrics, steps = Run.record_metrics, []

    def fail_once(run, step, **values):
        steps.append(step)
        if steps == [1, 2, 3]:
            raise Unavailable("The connection broke.")
        metrics(run, step, **values)

    monkeypatch.setattr(Run, "record_metrics", fail_once)
    submit("dpo", "ranked", "broken", *options)
    *_, job = run_jobs()
    assert (job.attempt, steps[:4]) == (2, [1, 2, 3, 3])
    assert (job.result["losses"], job.result["held_out"]) == (unbroken.result["losses"], unbroken.result["held_out"])
    assert not list(files.walk(f"jobs/{job.pk}"))

    Job.objects.filter(pk=job.pk).update(status="queued")  # as if it had died just after registering the model
    [again] = run_jobs()
    assert again.result == job.result and LanguageModel.objects.filter(name__startswith="broken").count() == 1


def test_on_policy_distillation_shows_the_teacher_the_rubric(tuning_site):
    options = {"teacher": "tiny", "imitate": "on-policy", "rubric": "json"}
    recipe = actions.build_recipe("distill", "new", "tiny", ["prompts"], **options)
    assert (recipe.settings.method, recipe.teacher_writes) == ("on_policy_distill", False)
    assert "JSON" in sessions._build_guide_spec(recipe, catalog.find_model("tiny")).system_prompt


def test_a_job_that_no_worker_can_take_says_so(submit):
    Worker.objects.update(devices=[{"id": "cpu", "name": "a small machine", "memory_mb": 100}])
    assert "needs the training queue and a device with" in jobs.describe_wait_reason(
        jobs.find_job(submit("sft", "answers", "a")["job"])
    )
    assert "2 GPUs" in jobs.describe_wait_reason(jobs.find_job(submit("sft", "answers", "b", "--devices", 2)["job"]))


def test_the_engine_gives_up_idle_models_to_make_room(submit, run_jobs, real_engine, monkeypatch):
    from inference.protocol import Describe

    def is_loaded():
        return any(model["loaded"] for model in real_engine.get_status()[0]["models"])

    LanguageModel.objects.update(quantize="none")
    real_engine.query(Describe(model=catalog.find_model("tiny").to_spec()))
    monkeypatch.setattr(memory_planning, "_get_free_mb", lambda: 100 if is_loaded() else 4000)
    submit("sft", "answers", "new")
    assert run_jobs()[0].status == "done" and not is_loaded()
    monkeypatch.setattr(memory_planning, "_get_free_mb", lambda: 100)
    submit("sft", "answers", "other")
    assert "100 MB are free" in run_jobs()[0].error


def test_a_job_has_losses_before_its_first_step_and_outlives_its_archived_base(submit, run_jobs, command):
    number = submit("sft", "answers", "new", "--tuning", "qlora")["job"]
    assert command("job", "show", number)["losses"] == []
    LanguageModel.objects.update(archived=True)
    assert run_jobs()[0].error == "" and catalog.find_model("new").quantize == "nf4"


def test_what_an_ancestor_trained_on_is_never_held_out(trained):
    records = make_instructions(60)
    versions.freeze("many", records)
    versions.freeze("same-prompts", make_preferences(60))
    trained("sft", "many", "first", "--held-out", 0.1, "--epochs", 0.1)
    second = trained("dpo", "same-prompts", "second", "--held-out", 0.5, "--epochs", 0.1, model="first")
    assert second.job.result["held_out_examples"] == sum(is_held_out(record, 0.1) for record in records)


def test_a_validation_set_takes_the_place_of_the_held_out_share(trained):
    versions.freeze("other", make_instructions(20)[16:])
    result = trained("sft", "answers", "new", "--validation", "other").job.result
    assert (result["examples"], result["held_out_examples"]) == (16, 4)

    versions.freeze("mixed", make_instructions(23))  # 16 that the parent learned, 4 that its child learns, and 3 more
    child = trained("sft", "other", "child", "--validation", "mixed", model="new").job
    assert child.result["held_out_examples"] == 3 and child.lines.filter(text__startswith="Left out 20 of").exists()


def test_a_long_document_is_much_data(tuning_site):
    book = versions.freeze("book", [Record([], [Response("word " * 500_000)])])
    rates = [actions.build_recipe("pretrain", "new", "tiny", [data]).settings.learning_rate for data in (book, "prose")]
    assert METHODS["pretrain"].lora_rate == rates[0] < rates[1]


@pytest.mark.parametrize(("change", "message"), [("weights", "have been replaced"), ("model", "another has its name")])
def test_a_run_does_not_resume_on_another_base(submit, run_jobs, monkeypatch, tmp_path, change, message):
    def fail(*_, **__):
        raise Refused("Stopped.")

    catalog.register("base", "causal", location=str(save_tiny_model(tmp_path / "base")))
    submit("sft", "answers", "new", model="base")
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Run, "record_metrics", fail)
        [job] = run_jobs()
    assert job.error == "Stopped." and job.state["checkpoint"]
    save_tiny_model(tmp_path / "base", seed=1)
    if change == "model":
        LanguageModel.objects.filter(name="base").delete()
        catalog.register("base", "causal", location=str(tmp_path / "base"))
    jobs.resume(job)
    assert message in run_jobs()[0].error


def test_thumbs_train_with_kto_and_a_checker_rewards_grpo(trained):
    versions.freeze("thumbs", make_unpaired_labels(12))
    assert trained("kto", "thumbs", "liked").job.result["losses"]
    job = trained(
        "grpo", "answers", "checked", "--dataset", "prompts", "--checker", "answer", "--max-new-tokens", 2
    ).job
    assert job.params["settings"]["beta"] == 0 and job.result["comparison"]["measure"] == "reward"
    assert job.lines.filter(text="Skipped 6 of the records: the answer checker cannot score them.").exists()


def test_the_default_length_is_the_longest_that_fits_in_memory(tuning_site, tmp_path):
    directory = save_tiny_model(tmp_path / "long", max_position_embeddings=200_000)
    model = catalog.register("long", "causal", location=str(directory))
    recipe = actions.build_recipe("sft", "new", "long", ["answers"])
    records = [Record(make_prompt("Hi"), [Response("Yo", reasoning="hmm " * 25_000)])]

    def limit(free_mb):
        return planning.build_estimator(
            recipe, model, None, Device(False, free_mb, False, 1e9), records
        ).settings.max_length

    assert limit(10**6) == 0 and 1024 < limit(800) < 100_000 and limit(1) == 1024
