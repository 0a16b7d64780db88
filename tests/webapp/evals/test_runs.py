import csv
import io
import json

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management.base import CommandError
from django.db import connection
from django.template import Context, Template
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from inference.client import Client
from inference.errors import ContextFull, Refused
from tests.support.benchmarks import write_table
from tests.support.mock_endpoint import get_last_text
from training.records import Record, Response, compute_split_point, is_held_out
from webapp.catalog import actions as catalog
from webapp.datasets import judgments, sharing, versions
from webapp.datasets.models import Judgment
from webapp.evals import actions, exports, lineage, passages, planning, suites
from webapp.evals.models import Evaluation
from webapp.evals.options import EvaluationOptions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.storage import files


def make_question(number):
    return f"Tell me which whole number is written in this sentence: {number}"


def make_responder(limit):
    def respond(body):
        number = int(get_last_text(body).rpartition("sentence: ")[2].split()[0])
        return str(number) if number < limit else "=wrong <b>\0"

    return respond


def make_record(number):
    return Record([{"role": "user", "content": make_question(number)}], [Response(str(number))])


@pytest.fixture
def questions(tmp_path):
    return write_table(tmp_path / "own.csv", [["question", "answer"], *([make_question(n), n] for n in range(40))])


@pytest.fixture
def start(questions):
    def start(*models, task="questions", judge="", **settings):
        options = EvaluationOptions(models=[model.name for model in models], task=task, judge=judge, **settings)
        planned = planning.plan_options(options, "own.csv")
        return actions.start_evaluations(planned, [("own.csv", questions.open("rb"))])

    return start


@pytest.fixture
def run(start, run_jobs):
    def run(*arguments, **options):
        started = start(*arguments, **options)
        assert [job.error for job in run_jobs()] == [""]
        return [Evaluation.objects.get(pk=entry.pk) for entry in started]

    return run


def test_the_command_gives_score_interval_items_settings_and_hash(add, evaluate, questions):
    add("base", make_responder(3))
    result = evaluate("base", "questions", "--data", questions, "--limit", 4, "--chat-template")
    assert (result["score"], [item["score"] for item in result["items"]]) == (0.75, [1, 1, 1, 0])
    assert result["interval"] == pytest.approx([0.3006, 0.9544], abs=1e-4)
    assert (result["settings"]["chat_template"], len(result["data_hash"])) == (True, 64)


def test_thinking_is_switched_off_and_makes_another_benchmark(add, evaluate, questions, mock_endpoint):
    add("base", make_responder(3))
    default, off = (evaluate("base", "questions", "--data", questions, *more) for more in ([], ["--no-thinking"]))
    assert ("thinking" in default["settings"], off["settings"]["thinking"]) == (False, False)
    assert mock_endpoint.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert Evaluation.objects.current().count() == 2


def test_refused_items_are_shown_and_exported_but_not_compared(add, run, users, signed_in, monkeypatch):
    parent, stream = add("parent", make_responder(40)), Client.stream

    def stream_or_refuse(client, request):
        if request.model.name == "child" and request.prompt[-1]["content"].endswith("7"):
            raise ContextFull("It is too long.")
        return stream(client, request)

    monkeypatch.setattr(Client, "stream", stream_or_refuse)
    _, child = run(parent, add("child", make_responder(40), parent=parent))
    assert (child.summary["score"], child.change["count"], child.change["lower"]) == (1, 36, 0)
    assert [item["score"] for item in exports.iter_items(child)].count(None) == 4
    page = signed_in(users.admin).get(f"{child.get_absolute_url()}?show=refused").text
    assert page.count(">not scored<") == 4


def test_short_questions_from_the_training_file_are_flagged(add, evaluate, tmp_path):
    rows = [[f"Capital of {name}?", "Paris"] for name in ("France", "Peru")]
    records = [Record([{"role": "user", "content": rows[0][0]}], [Response("Paris")])]
    job = Job.objects.create(kind="train", status="done", params={"settings": {"held_out": 0}})
    tuned = add("tuned", "Paris", versions=[versions.freeze("sft", records)], job=job, parent=add("base", "Lyon"))
    path = write_table(tmp_path / "own.csv", [["question", "answer"], *rows])
    assert ["overlap" in item for item in evaluate("tuned", "questions", "--data", path)["items"]] == [True, False]
    assert [item[0] for item in passages.load_benchmark_items("questions", path)] == [row[0] for row in rows]
    [(pk, label)] = passages.list_runs()
    assert (label, passages.load_run_items(pk)[1][0]) == ("Own questions (own.csv, 2 items)", "Capital of Peru?")
    evaluate("tuned", "questions", "--data", path, "--limit", 1)
    warning = Template("{% load evals %}{% regressions model %}").render(Context({"model": tuned}))
    assert "every item is in its training data" in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mmlu", "needs the log-probabilities"),
        ("gsm8k --limit 0", "Invalid --limit"),
        ("gsm8k --choices-only", "cannot be run with choices only"),
        ("gsm8k --data /no/such/file", "no file or directory"),
        ("questions", "needs a file"),
        ("hle", "needs a judge"),
        ("agreement", "Nobody has ranked"),
        ("../x", "not the name of a task"),
    ],
)
def test_what_cannot_work_is_refused_before_a_job_starts(add, evaluate, arguments, message):
    add("base", "")
    with pytest.raises(CommandError, match=message):
        evaluate("base", *arguments.split())
    assert not Job.objects.exists()


def test_a_run_resumes_without_asking_again_what_it_has_saved(add, start, run_jobs, mock_endpoint):
    def fail_on_item(body):
        mock_endpoint.scripts["base"].status = (
            400 if make_question(17) in get_last_text(body) else mock_endpoint.scripts["base"].status
        )
        return make_responder(30)(body)

    (started,) = start(add("base", fail_on_item))
    (job,) = run_jobs()
    assert (job.status, started.items.count()) == ("failed", 16)
    mock_endpoint.set_script("base", text=make_responder(30))
    jobs.resume(job)
    run_jobs()
    started.refresh_from_db()
    assert (started.summary["score"], started.items.count(), started.error) == (0.75, 40, "")
    assert sum(get_last_text(body) == make_question(3) for body in mock_endpoint.requests) == 1


def test_contamination_planted_in_an_ancestors_training_split_is_found(add, run):
    planted = [n for n in range(12) if not is_held_out(make_record(n), 0.3)]
    assert 0 < len(planted) < 12
    job = Job.objects.create(kind="train", status="done", params={"settings": {"held_out": 0.3}})
    parent = add("parent", "", versions=[versions.freeze("leaky", map(make_record, range(12)))], job=job)
    (result,) = run(add("child", make_responder(12), parent=parent))
    seen = [item.content for item in result.items.filter(contaminated=True)]
    assert [item["position"] for item in seen] == planted
    assert seen[0]["overlap"]["source"] == "leaky@1"
    assert result.summary["uncontaminated"]["score"] == (12 - len(planted)) / (40 - len(planted))


def test_knowing_its_training_data_does_not_make_a_model_better(add, run):
    parent = add("parent", make_responder(0))
    job = Job.objects.create(kind="train", status="done", params={"settings": {"held_out": 0}})
    child = add(
        "child",
        make_responder(30),
        parent=parent,
        job=job,
        versions=[versions.freeze("own", map(make_record, range(30)))],
    )
    _, result = run(parent, child)
    assert (result.change["count"], result.change["significant"]) == (10, False)
    assert run(parent, child, limit=30)[1].baseline is None


def test_the_held_out_split_is_the_one_that_training_left(add, evaluate):
    version = versions.freeze("sums", map(make_record, range(200)))
    for name, fraction in ("careful", 0.03), ("greedy", 0):
        job = Job.objects.create(kind="train", status="done", params={"settings": {"held_out": fraction}})
        add(name, make_responder(999), versions=[version], job=job)
    result = evaluate("careful", "questions", "--dataset", "sums")
    assert (result["count"], result["contaminated"]) == (sum(is_held_out(make_record(n), 0.03) for n in range(200)), 0)
    with pytest.raises(CommandError, match="trained on all of sums"):
        evaluate("greedy", "questions", "--dataset", "sums")


def test_a_prompt_that_an_ancestor_learned_from_another_dataset_is_not_held_out(add, evaluate):
    def add_tuned_model(name, numbers, fraction, **fields):
        job = Job.objects.create(kind="train", status="done", params={"settings": {"held_out": fraction}})
        return add(
            name, make_responder(999), versions=[versions.freeze(name, map(make_record, numbers))], job=job, **fields
        )

    parent = add_tuned_model("parent", range(30), 0.1)
    child = add_tuned_model("child", range(60), 0.5, parent=parent)
    unseen = [n for n in range(60) if is_held_out(make_record(n), 0.1 if n < 30 else 0.5)]
    result = evaluate("child", "questions", "--dataset", "child")
    assert [item["expected"] for item in result["items"]] == list(map(str, unseen))
    assert "trained on their prompts" in result["notes"][1]

    improved = add_tuned_model("improved", [100, 101], 0.1, parent=child, method="improve")
    held_out_point, trained_point = (compute_split_point(make_record(n)) for n in (100, 101))
    Job.objects.filter(pk=improved.job_id).update(result={"held_out_prompts": [held_out_point]})
    assert lineage.collect_trained_split_points(
        catalog.find_model("improved"), 1
    ) - lineage.collect_trained_split_points(child, 1) == {trained_point}
    with pytest.raises(CommandError, match="trained on all of improved"):
        evaluate("improved", "questions", "--dataset", "improved")


def test_a_regression_is_flagged_whichever_run_ends_first_and_noise_is_not(add, run):
    parent = add("parent", make_responder(30))
    worse, close = add("worse", make_responder(15), parent=parent), add("close", make_responder(28), parent=parent)
    *_, baseline = run(worse, close, parent)
    assert [entry.model for entry in Evaluation.objects.filter(regressed=True)] == [worse]
    warning = Template("{% load evals %}{% regressions model %}")
    assert "−37.5 points" in warning.render(Context({"model": worse}))
    assert "No regression" in warning.render(Context({"model": close}))
    actions.delete_evaluation(baseline)
    assert "has not been benchmarked" in warning.render(Context({"model": worse}))


def test_a_suite_follows_the_job_that_makes_its_model_and_reuses_the_parents_result(add, run, run_jobs):
    parent = add("parent", make_responder(30))
    with pytest.raises(Refused, match="nothing to repeat"):
        suites.check_suite("repeat", parent)
    (baseline,) = run(parent)
    suites.check_suite("repeat", parent)
    tuning = Job.objects.create(kind="train", status="running")
    suites.submit_after("tuned", None, tuning, "repeat")
    assert run_jobs() == []
    tuned = add("tuned", make_responder(5), parent=parent, job=tuning)
    Job.objects.filter(pk=tuning.pk).update(status="done")
    (job,) = run_jobs()
    assert [(entry["model"], entry["regressed"]) for entry in job.result["evaluations"]] == [("tuned", True)]
    assert tuned.evaluations.get(regressed=True).baseline == baseline


def test_a_suite_runs_the_parent_again_if_its_result_was_marked_by_an_earlier_version(add, run, run_jobs):
    parent = add("parent", make_responder(30))
    (old,) = run(parent, limit=2)
    Evaluation.objects.update(benchmark="earlier", summary={**old.summary, "revision": 0})
    add("tuned", make_responder(5), parent=parent)
    for expected in ["parent", "tuned"], ["tuned"]:
        suites.submit_after("tuned", None, None, "repeat")
        assert [entry["model"] for entry in run_jobs()[0].result["evaluations"]] == expected


def test_a_judge_is_checked_against_people_and_its_verdicts_stay_apart(add, run, users, signed_in):
    def judge_reply(body):
        text = get_last_text(body)
        return f"Verdict: {5 if '`reference`' in text else 'A' if text.index('polite') < text.index('rude') else 'B'}"

    for number, ranks in enumerate([(0, 1), (0, 1), (0, 1), (1, 0)]):
        record = Record([{"role": "user", "content": "Private"}], list(map(Response, ["polite", "rude"], ranks)))
        shared = sharing.share(users.user, "picked", f"chat:{number}", record)
        judgments.save(f"task:{number}", f"task:{number}", users.annotator.pk, shared.record)
    add("judge", judge_reply)
    (judged,) = run(add("base", "Hi"), task="judge", judge="judge", limit=2)
    agreement = actions.find_judge_agreement("judge")
    assert (judged.summary["score"], agreement.summary["score"], Judgment.objects.count()) == (1, 0.75, 4)
    assert not agreement.items.filter(data__regex="Private|polite").exists()
    page = signed_in(users.admin).get(judged.get_absolute_url()).text
    assert "Model-labelled: judge" in page
    assert "75.0% of the time" in page


def test_exports_hold_every_item_and_no_formula(add, run, users, signed_in):
    (result,) = run(add("base", make_responder(39)))
    client = signed_in(users.admin)
    as_json, as_csv = (
        client.get(reverse("evals:export", args=[result.pk, kind])).getvalue() for kind in ("json", "csv")
    )
    assert [item["answer"] for item in json.loads(as_json)["items"]][-2:] == ["38", "=wrong <b>\0"]
    rows = list(csv.DictReader(io.StringIO(as_csv.decode("utf-8-sig"))))
    assert (len(rows), rows[-1]["answer"], rows[-1]["score"]) == (40, "'=wrong <b>\0", "0.0")


def test_pages_show_answers_as_text_in_a_constant_number_of_queries(add, run, users, signed_in):
    parent = add("parent", make_responder(30))
    first, second = run(parent, add("child", make_responder(15), parent=parent))
    pair = f"{reverse('evals:pair')}?first={first.pk}&second={second.pk}"
    paths = [
        reverse("evals:table"),
        reverse("evals:runs"),
        pair,
        second.get_absolute_url(),
        first.job.get_absolute_url(),
    ]
    client = signed_in(users.admin)

    def count_queries():
        with CaptureQueriesContext(connection) as captured:
            assert {client.get(path).status_code for path in paths} == {200}
        return len(captured)

    assert "Better: accuracy" in client.get(pair).text
    assert client.get(pair).text.count("=wrong &lt;b&gt;") == 15
    before = count_queries()
    run(*(add(f"other-{n}", make_responder(n), parent=parent) for n in range(3)), parent, limit=3)
    assert count_queries() == before
    assert client.get(f"{reverse('evals:pair')}?first=x").status_code == 404


def test_the_form_keeps_what_was_typed_and_files_go_with_their_last_run(
    add, users, signed_in, questions, run_jobs, django_capture_on_commit_callbacks
):
    base, client = add("base", make_responder(1)), signed_in(users.admin)
    refused = client.post(reverse("evals:new"), {"models": "base", "task": "mmlu", "limit": 77}).text
    assert "needs the log-probabilities" in refused
    assert 'value="77"' in refused
    upload = SimpleUploadedFile("my questions.csv", questions.read_bytes())
    client.post(reverse("evals:new"), {"models": "base", "task": "questions", "limit": 2, "uploads": upload})
    first = Evaluation.objects.get()
    with pytest.raises(Refused, match="still active"):
        actions.delete_evaluation(first)
    client.post(reverse("evals:repeat", args=[first.pk]), {"model": base.name})
    run_jobs()
    for remaining, expected in zip(Evaluation.objects.all(), ([first], []), strict=True):
        assert (Evaluation.objects.current().get(), len(list(files.walk(first.stored)))) == (remaining, 1)
        with django_capture_on_commit_callbacks(execute=True):
            client.post(reverse("evals:delete", args=[remaining.pk]))
        assert list(Evaluation.objects.current()) == expected
    assert not list(files.walk(first.stored))
