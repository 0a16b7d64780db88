import pytest
from django.core.management import CommandError

from inference.errors import Refused
from tests.support.mock_endpoint import MockEndpoint
from tests.support.tuning import make_preferences, make_prompt
from training.records import Record, Response
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.jobs.models import Job
from webapp.tuning import actions
from webapp.tuning.labelling import actions as labelling
from webapp.tuning.labelling import job as labelling_job
from webapp.tuning.labelling import sources
from webapp.tuning.labelling.options import LabelJob, LabelOptions


def test_a_reward_model_scores_and_ranks_answers_for_dpo(trained, real_engine, run_jobs, command, signed_in, users):
    LanguageModel.objects.update(quantize="none")
    assert (
        trained("reward", "ranked", "judge", "--learning-rate", 0.01, "--epochs", 3, "--batch-size", 8).kind == "reward"
    )
    good, bad = command("reward", "score", "judge", "--prompt", "cat?", "the cat naps!", "the cat naps.")["scores"]
    assert good > bad
    admin = signed_in(users.admin)
    form = {"reward_model": "judge", "prompt": "cat?", "text": "the cat naps!", "other": "the cat naps."}
    assert f"{good:.3f}" in admin.post("/tuning/score/", form).text

    form = {"reward_model": "judge", "version": versions.find("prompts").pk, "writer": "tiny", "name": "sampled"}
    response = admin.post("/tuning/label/", form | {"samples": 3, "max_new_tokens": 9})
    run_jobs()
    assert "model-labelled rankings" in admin.get(response.url).text
    version = versions.find("sampled")
    assert (version.labels, version.kind, version.records) == ("model", "preferences", 6)
    for record in versions.read(version):
        best = min(record.responses, key=lambda response: response.rank)
        assert actions.score("judge", record.prompt, [best.text]) == pytest.approx(
            [max(record.meta["scores"])], abs=1e-4
        )
    assert trained("dpo", "sampled", "new").versions.get() == version
    assert trained("ppo", "prompts", "practised", "--reward-model", "judge", "--max-new-tokens", 3).method == "ppo"

    labelling.submit(LabelOptions(name="again", reward_model="judge", dataset="ranked"))
    run_jobs()
    assert [list(record.pairs()) for record in versions.read(versions.find("again"))] == [[(1, 0)]] * 16
    with pytest.raises(CommandError, match="no answers to compare"):
        command("reward", "label", "judge", "--dataset", "prompts", "--name", "x")


def test_any_teacher_can_write_the_dataset_and_is_not_asked_twice(submit, real_engine, run_jobs, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_SIZE", 2)
    answers, requested_records = labelling_job.generate_answers, []

    def fail_once(records, *arguments):
        requested_records.extend(records)
        if len(requested_records) == 4:
            raise Refused("The teacher is away.")
        return answers(records, *arguments)

    monkeypatch.setattr(labelling_job, "generate_answers", fail_once)
    with MockEndpoint() as mock:
        mock.set_script("big", text="As the teacher says.")
        catalog.register("teacher", "endpoint", location=mock.url, remote_name="big")
        submit("distill", "prompts", "pupil", "--teacher", "teacher")
        [job] = run_jobs()
        actions.jobs.resume(job)
        assert [job.error for job in run_jobs()] == [""]
    data = catalog.find_model("pupil").versions.get()
    assert (data.name, data.labels, len(requested_records)) == ("pupil-answers", "model", 8)
    assert [record.responses[0].text for record in versions.read(data)] == ["As the teacher says."] * 6


def test_a_dataset_with_answers_teaches_token_distributions(trained):
    trained("sft", "answers", "teacher", "--learning-rate", 0.003)
    scores = trained("distill", "answers", "pupil", "--teacher", "teacher", "--learning-rate", 0.001).held_out
    assert 0 < scores["after"]["loss"] < scores["before"]["loss"] < 1


def test_a_checker_or_a_judge_ranks_answers(tuning_site, real_engine, run_jobs):
    some = versions.freeze(
        "some", [Record(make_prompt("JSON?"), [Response("no"), Response("{}", 1)]), *make_preferences(2)]
    )
    with MockEndpoint() as mock:
        mock.set_script("big", text="Verdict: 3")
        catalog.register("judge", "endpoint", location=mock.url, remote_name="big")
        labelling.submit(LabelOptions(name="checked", checker="json", dataset=str(some)))
        labelling.submit(LabelOptions(name="judged", judge="judge", dataset=str(some)))
        _, judged = run_jobs()
    [record] = versions.read(versions.find("checked"))
    assert (list(record.pairs()), record.meta["scores"]) == ([(1, 0)], [0, 1])
    assert "all alike" in judged.error  # It gave every answer one grade.


def test_labelling_through_the_api_keeps_the_split_and_stays_apart_from_peoples_labels(users, api, run_jobs):
    record = Record([{"role": "user", "content": "JSON?"}], [Response("no"), Response("{}", 1)], split_point=0.01)
    versions.freeze("ranked", [record], labels="people")
    admin, body = api(users.admin), {"checker": "json", "dataset": "ranked", "name": "ranked"}
    assert "kept apart" in admin.post("/api/labelling", body, "application/json").text
    assert (
        "needs a judge"
        in admin.post("/api/labelling", body | {"name": "new", "pairwise": True}, "application/json").text
    )
    admin.post("/api/labelling", body | {"name": "new"}, "application/json")
    assert [job.error for job in run_jobs()] == [""]
    [labelled] = versions.read(versions.find("new"))
    assert (list(labelled.pairs()), labelled.split_point, labelled.labelled_by) == ([(1, 0)], 0.01, "model")


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"reward_model": "scorer", "writer": "tiny", "version": 1}, ["scorer", "tiny"]),
        ({"reward_model": "json", "reward_kind": "checker", "writer": "", "version": 1}, []),
        ({"project": 1, "models": ["critic"], "dataset": ""}, ["critic"]),
    ],
)
def test_jobs_of_earlier_releases_name_their_models(params, expected):
    assert Job(kind="label", params=params).get_options(LabelJob).list_references("model") == expected
