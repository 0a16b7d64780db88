"""Test sets scored by a rubric, and the verdict against a baseline."""

import io
import json
from dataclasses import replace

import pytest
from django.core.management import CommandError, call_command
from django.urls import reverse

from evaluation.rubrics.schema import validate_rubric
from inference.errors import Refused
from tests.support.benchmarks import write_table
from tests.support.mock_endpoint import get_last_text
from tests.support.rubrics import make_question_script
from training.records import Record, Response, compute_split_point
from training.verdict import load_comparison
from webapp.api import stored
from webapp.catalog import actions as catalog
from webapp.datasets import test_sets, versions
from webapp.evals import post_training, suites
from webapp.evals.models import Evaluation
from webapp.evals.options import VerdictOptions
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.rubrics.actions import save_rubric

QUEUES = ["billing", "shipping"]


def make_ticket(number):
    meta = {"plan": "pro" if number < 10 else "free"}
    return Record([{"role": "user", "content": f"Ticket {number}"}], [Response(QUEUES[number % 2])], meta=meta)


def make_router(wrong_below=0, wrong_answer="billing"):
    def route(body):
        number = int(get_last_text(body).split()[1])
        return wrong_answer if number < wrong_below else QUEUES[number % 2]

    return route


def make_job(**params):
    return Job.objects.create(kind="train", status="running", attempt=1, params={"settings": {"held_out": 0}} | params)


@pytest.fixture
def tickets(db):
    return versions.freeze("tickets", map(make_ticket, range(40)), test_set=True)


def test_a_test_set_is_scored_whole_by_criterion_column_and_label(add, evaluate, tickets, users, signed_in):
    add("base", make_router(10))
    result = evaluate("base", "rubric", "--dataset", "tickets")
    assert (result["score"], list(result["criteria"].values()), len(result["items"])) == (0.875, [0.875], 40)
    assert [(row["value"], row["score"]) for row in result["columns"]["plan"]] == [("pro", 0.5), ("free", 1)]
    assert result["confusion"] == {"billing": {"billing": 20}, "shipping": {"billing": 5, "shipping": 15}}
    admin, url = signed_in(users.admin), reverse("evals:run", args=[result["evaluation"]])
    page = admin.get(url).text
    assert "Confusion matrix" in page and page.count(">Expected</h4>") == 5
    assert admin.get(url, {"criterion": next(iter(result["criteria"]))}).text.count(">Expected</h4>") == 5


def test_a_run_on_the_held_out_split_of_an_ordinary_dataset_says_so(add, evaluate):
    add("base", make_router())
    version = versions.freeze("plain", map(make_ticket, range(40)))
    assert f"{version.held_out} of its 40 records" in evaluate("base", "rubric", "--dataset", "plain")["notes"][0]


@pytest.mark.parametrize("task", ["rubric", "questions"])
def test_a_case_is_asked_with_its_system_prompt_history_tools_and_schema(add, evaluate, mock_endpoint, task):
    add("base", '{"queue": "billing"}', system_prompt="The model's own.")
    tools = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    meta = {"system": "Route it.", "request": {"response_format": {"type": "json_object"}}}
    case = Record([*history, *make_ticket(0).context], [Response('{"queue":"billing"}')], meta=meta, tools=tools)
    versions.freeze("cases", [case], test_set=True)
    assert evaluate("base", task, "--dataset", "cases")["score"] == 1
    request = mock_endpoint.requests[-1]
    assert [turn["content"] for turn in request["messages"][1:]] == ["Hi", "Hello", "Ticket 0"]
    assert request["messages"][0]["content"].endswith("Route it.")
    assert (request["tools"], request["response_format"]) == (tools, {"type": "json_object"})


def test_a_missing_judgment_is_neither_a_pass_nor_a_fail(add, evaluate, tickets):
    add("base", make_router())
    add("judge", make_question_script(lambda _, material: "Hmm" if material["Reply"] == "billing" else True))
    save_rubric("polite", validate_rubric({"criteria": [{"name": "kind", "question": "Is the reply kind?"}]}))
    with pytest.raises(CommandError, match="needs a judge"):
        evaluate("base", "rubric", "--dataset", "tickets", "--rubric", "polite")
    result = evaluate("base", "rubric", "--dataset", "tickets", "--rubric", "polite", "--judge", "judge")
    assert (result["score"], result["count"], result["criteria_details"][0]["missing"]) == (1, 20, 20)


@pytest.mark.parametrize(
    ("router", "margin", "status", "outcome"),
    [
        (make_router(), "0.1", 0, "no_worse"),
        (make_router(), "0.02", 3, "unclear"),
        (make_router(20), "0.1", 3, "worse"),
    ],
)
def test_the_exit_status_gates_a_pipeline(add, evaluate, tickets, router, margin, status, outcome):
    add("hosted", make_router())
    add("small", router)
    output, code = io.StringIO(), 0
    arguments = ["small", "rubric", "--dataset", "tickets", "--baseline", "hosted", "--margin", margin, "--json"]
    try:
        call_command("eval", *arguments, stdout=output)
    except SystemExit as error:
        code = error.code
    result = json.loads(output.getvalue())
    assert (code, result["verdict"], result["baseline"]) == (status, outcome, "hosted")


def test_degenerate_answers_are_a_regression_whatever_the_score(add, evaluate, tickets):
    parent = add("parent", "I do not know.")
    add("child", make_router(12, "the cat " * 40), parent=parent)
    with pytest.raises(SystemExit):
        evaluate("child", "rubric", "--dataset", "tickets", "--margin", "0")
    verdict = Evaluation.objects.get(regressed=True).verdict
    assert (verdict.label, verdict.value) == ("Worse: degenerate answers", 0.7)


def test_a_result_is_stale_after_a_new_system_prompt_and_a_rerun_compares_with_it(
    add, evaluate, tickets, users, signed_in, run_jobs
):
    model = add("base", lambda body: "sales" if len(body["messages"]) > 1 else make_router()(body))
    first, admin = evaluate("base", "rubric", "--dataset", "tickets"), signed_in(users.admin)
    assert "stale" not in admin.get(model.get_absolute_url()).text
    catalog.set_system_prompt(model, "Always say sales.")
    assert "1 result is stale" in admin.get(model.get_absolute_url()).text
    admin.post(reverse("evals:repeat", args=[first["evaluation"]]), {"model": "base"})
    run_jobs()
    rerun = Evaluation.objects.current().get()
    assert (rerun.is_stale, rerun.serving["system_prompt"]) == (False, "Always say sales.")
    assert "0.0% against 100.0% for its previous settings" in admin.get(rerun.get_absolute_url()).text


def test_a_training_job_takes_its_verdict_from_the_test_set_that_it_left_out(add, tickets):
    parent, run = add("parent", make_router(30)), Run(make_job())
    training = versions.freeze("training", map(make_ticket, range(30, 60)))
    assert len(test_sets.exclude_test_cases(run, versions.read(training))) == 20
    model = add("tuned", make_router(), parent=parent, job=run.job, versions=[training], method="sft")
    options = VerdictOptions(test_set="tickets")
    for _ in range(2):  # The second is a resumed attempt.
        result = post_training.evaluate_trained_model(run, model, options, {})
    comparison = load_comparison(result)
    assert (comparison.label, comparison.prompts, Evaluation.objects.count()) == ("Better: pass rate", 40, 2)
    assert catalog.find_model("tuned").comparison == comparison
    catalog.set_system_prompt(model, "Changed.")
    assert model.comparison.is_stale


def test_a_test_set_without_expected_answers_needs_a_rubric(db):
    versions.freeze("prompts", [replace(make_ticket(0), responses=[])], test_set=True)
    with pytest.raises(Refused, match="needs --rubric"):
        post_training.check_verdict_options(VerdictOptions(test_set="prompts"))


def test_the_held_out_suite_uses_a_validation_set_whole_against_any_baseline(add, run_jobs):
    add("hosted", make_router())
    validation = versions.freeze("validation", map(make_ticket, range(40)))
    training = versions.freeze("training", map(make_ticket, range(40, 60)))
    add("tuned", make_router(20), job=make_job(validation=[validation.pk]), versions=[training])
    suites.submit_after("tuned", None, None, "held-out", baseline="hosted")
    assert [job.error for job in run_jobs()] == [""]
    verdict = Evaluation.objects.get(model__name="tuned").verdict
    assert (verdict.count, verdict.baseline, verdict.outcome) == (40, "hosted", "worse")


def test_a_model_from_improve_is_compared_on_the_prompts_that_it_held_out(add, run_jobs):
    prompts = [replace(make_ticket(number), responses=[]) for number in range(20)]
    job = make_job()
    Job.objects.filter(pk=job.pk).update(result={"held_out_prompts": list(map(compute_split_point, prompts[:8]))})
    fields = {"job": job, "versions": [versions.freeze("prompts", prompts)], "method": "improve"}
    add("improved", make_router(), parent=add("parent", make_router()), **fields)
    suites.submit_after("improved", None, None)
    assert [job.error for job in run_jobs()] == [""]
    assert Evaluation.objects.get(model__name="improved").verdict.count == 8


def test_stored_traffic_becomes_a_test_set_that_is_asked_as_its_caller_asked(
    add, evaluate, users, signed_in, run_jobs, mock_endpoint
):
    options = {"response_format": {"type": "json_object"}, "temperature": 0.3, "max_tokens": 30}
    request = {"model": "base", "messages": make_ticket(0).context, **options}
    choice = {"index": 0, "message": {"role": "assistant", "content": '{"queue": 1}'}, "finish_reason": "stop"}
    stored.store_completion(users.user, request, {"id": "chatcmpl-1", "model": "base", "choices": [choice]})
    signed_in(users.admin).post(reverse("api:stored"), {"name": "traffic", "test_set": "on"})
    run_jobs()
    add("base", '{"queue":1}')
    assert evaluate("base", "rubric", "--dataset", "traffic")["score"] == 1
    assert mock_endpoint.requests[-1].items() >= options.items()


def test_a_run_that_made_no_model_says_so_in_the_lists(users, signed_in):
    Job.objects.create(kind="train", status="done", result={"reason": "The rankings hold no signal."})
    assert "No model made" in signed_in(users.admin).get(reverse("jobs:list")).text


@pytest.mark.parametrize(("other_answer", "expected"), [("Oslo", "B"), ("A", "A"), (None, None)])
def test_an_answer_that_is_a_letter_and_a_choice_is_read_as_the_other_rows_are(
    add, evaluate, tmp_path, other_answer, expected
):
    add("base", "B")
    rows = [["question", "A", "B", "answer"], ["Which blood type?", "O", "A", "A"]]
    path = write_table(
        tmp_path / "own.csv", rows + ([["Which city?", "Oslo", "Rome", other_answer]] if expected else [])
    )
    if expected:
        assert evaluate("base", "questions", "--data", path)["items"][0]["gold"] == "AB".index(expected)
    else:
        with pytest.raises(CommandError, match="in parentheses"):
            evaluate("base", "questions", "--data", path)
