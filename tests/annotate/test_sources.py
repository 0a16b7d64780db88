import json

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from annotate import actions, intake, results, sampling, work
from annotate.actions import split_prompts
from annotate.models import Assignment, Project, Source, Task
from inference.errors import Refused
from tests.support.annotation import (
    add_records,
    assert_totals_match_the_rows,
    make_project,
    make_question,
    submit_ranking,
)
from tests.support.mock_endpoint import get_last_text, make_error_response
from training.records import Record, Response
from webapp.accounts import personal
from webapp.catalog import actions as catalog
from webapp.datasets import sharing, versions
from webapp.jobs import actions as jobs

FORM = {"name": "New", "overlap": 1, "gold_percent": 10, "lease_minutes": 20}
FORM |= {"count": 4, "temperatures": "0.9", "max_tokens": 64}
CONTEXT = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def create(users, signed_in, run_jobs):
    def post(**fields):
        response = signed_in(users.admin).post("/projects/new/", FORM | fields)
        assert response.status_code == 302, response.context["form"].errors or response.context["tasks"].errors
        [job] = run_jobs()
        return Project.objects.get(), job

    return post


@pytest.fixture
def writers(db, mock_endpoint):
    for name in "one", "two":
        mock_endpoint.set_script(name, text=lambda body: f"Seed {body['seed']}" if body["temperature"] else "Greedy")
        catalog.register(name, "endpoint", location=mock_endpoint.url, remote_name=name)
    return mock_endpoint


def test_responses_are_spread_over_models_and_temperatures():
    planned = [tuple(sampler.values()) for sampler in sampling.plan_samplers(["a", "b"], 7, [0.7, 1.0], greedy=True)]
    assert sorted(planned) == [("a", 0, 1), ("a", 0.7, 2), ("a", 1, 1), ("b", 0, 1), ("b", 0.7, 1), ("b", 1, 1)]


def test_pasted_prompts_are_lines_or_parts_between_dashes():
    assert split_prompts("One\r\n\r\n Two \r\n") == ["One", "Two"]
    assert split_prompts("One\r\nmore\r\n---\r\nTwo\n---\n") == ["One\nmore", "Two"]


def test_several_models_are_sampled_and_equal_responses_merged(create, writers):
    project, job = create(origin="paste", prompts="Why?\nHow?\nWhy?", models=["one", "two"], greedy="on")
    assert (job.status, job.result["tasks"], job.result["duplicates"]) == ("done", 2, 1)
    for task in project.tasks.all():
        assert sorted(response["models"] for response in task.content["responses"]) == [
            ["one"],
            ["one", "two"],
            ["two"],
        ]
        assert task.state == "open"
    assert_totals_match_the_rows(project)


def test_a_task_whose_responses_are_all_the_same_is_dropped(create, writers):
    writers.set_script("one", text="Always this.")
    project, _ = create(origin="paste", prompts="Why?", models=["one"])
    assert project.tasks.values_list("state", "note").get() == ("dropped", "The responses were all the same, or empty.")


def test_sampling_resumes_after_a_failure_without_repeating_itself(create, writers, run_jobs):
    script = writers.scripts["one"]

    def fail_midway(body):
        script.status = 400 if len(writers.requests) > 30 else 200
        return f"Seed {body['seed']}"

    script.text = fail_midway
    project, job = create(origin="starter", models=["one"], count=2)
    opened = project.tasks.filter(state="open").count()
    assert (job.status, 0 < opened < 40) == ("failed", True)
    writers.set_script("one", text=lambda body: f"Again {body['seed']}")
    jobs.resume(job)
    assert run_jobs()[0].status == "done"
    texts = [task.texts[0].split()[0] for task in project.tasks.filter(state="open")]
    assert (texts.count("Seed"), len(texts)) == (opened, 40)


def test_prompts_that_one_model_failed_on_can_go_to_another(create, writers, users, signed_in, run_jobs):
    writers.set_script("one", status=400)
    project, _ = create(origin="paste", prompts="Why?", models=["one"])
    admin = signed_in(users.admin)
    admin.post(f"/projects/{project.pk}/add/", FORM | {"origin": "paste", "prompts": "Why?", "models": ["two"]})
    run_jobs()
    assert "Sampling stopped with 1 task" in admin.get(project.get_absolute_url()).text
    admin.post(f"/projects/{project.pk}/discard-waiting/")
    assert project.tasks.get().state == "open"
    assert_totals_match_the_rows(project)
    submit_ranking(project, users.annotator, all_bad=True)
    assert results.freeze(project, "x", results.Selection()).sources[1:] == [
        "From pasted prompts: 1 added, each sampled 4 × two at temperature 0.9"
    ]


def test_a_prompt_too_long_for_the_model_is_dropped_and_the_rest_go_on(create, writers):
    writers.scripts["one"].max_messages = 1
    rows = [{"prompt": [{"role": "system", "content": "Be brief."}, *CONTEXT]}, {"prompt": CONTEXT}]
    upload = SimpleUploadedFile("prompts.json", json.dumps(rows).encode())
    project, job = create(origin="file", file=upload, models=["one"])
    assert (job.status, [task.state for task in project.tasks.order_by("pk")]) == ("done", ["dropped", "open"])


def test_a_filtered_prompt_is_dropped_and_the_rest_go_on(create, writers):
    filtered = make_error_response(400, "The prompt was filtered.", "content_filter")
    writers.scripts["two"].refuse = lambda body: filtered if get_last_text(body) == "Rude" else None
    project, job = create(origin="paste", prompts="Why?\nRude\nHow?", models=["one", "two"])
    assert (job.status, [task.state for task in project.tasks.order_by("pk")]) == ("done", ["open", "dropped", "open"])


def test_responses_are_sampled_with_the_projects_system_prompt_and_compared_without_their_reasoning(create, writers):
    writers.set_script("one", text="Paris.", reasoning="One thought.")
    writers.set_script(
        "two", text=lambda body: "Paris." if get_last_text(body) == "Same?" else "Lyon.", reasoning="Another."
    )
    settings = {"system_prompt": "Be brief.", "thinking": "False"}
    project, _ = create(origin="paste", prompts="Same?\nOther?", models=["one", "two"], **settings)
    same, other = project.tasks.order_by("pk")
    assert (same.state, sorted(r["reasoning"] for r in other.content["responses"])) == (
        "dropped",
        ["Another.", "One thought."],
    )
    assert other.content["context"][0] == {"role": "system", "content": "Be brief."}
    assert writers.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_file_with_responses_is_not_sampled_and_reports_skipped_rows(create, writers):
    text = "\ufeffPrompt;Chosen;Rejected\r\nWhy?;NA;007\r\n;a;b\r\nHow?;<b>;x\r\nWho?;same;same\r\n"
    project, job = create(origin="file", file=SimpleUploadedFile("pairs.csv", text.encode()), models=["one"])
    assert (writers.requests, project.sources.get().samplers) == ([], [])
    assert [sorted(task.texts) for task in project.tasks.order_by("pk")] == [["007", "NA"], ["<b>", "x"]]
    assert [skip["row"] for skip in job.result["reasons"]] == [3, 5]


def test_a_dataset_can_be_shown_among_sampled_responses(create, writers):
    version = versions.freeze("answers", [Record(CONTEXT, [Response("Because.")])])
    project, _ = create(origin="dataset", dataset=version.pk, responses="extend", models=["one"], count=1)
    assert sorted(text.split()[0] for text in project.tasks.get().texts) == ["Because.", "Seed"]


def test_a_file_that_makes_no_task_fails_with_the_cause(create, users, signed_in):
    project, _ = create(origin="file", file=SimpleUploadedFile("prompts.jsonl", b'{"prompt": "Why?"}\n'))
    assert "no model was picked" in signed_in(users.admin).get(project.get_absolute_url()).text


def test_a_refused_form_makes_no_project_and_keeps_what_was_typed(users, signed_in):
    page = signed_in(users.admin).post("/projects/new/", FORM | {"origin": "paste", "prompts": "My prompt"}).text
    assert "Pick at least one model" in page
    assert "My prompt" in page
    assert not Project.objects.exists()


def test_input_that_fails_half_way_adds_nothing(db):
    def fail_midway():
        yield make_question(2)
        raise Refused("Broken.")

    project = make_project(1)
    with pytest.raises(Refused):
        add_records(project, fail_midway())
    assert project.tasks.count() == 1


def test_an_import_that_a_crash_broke_off_is_finished_by_running_it_again(db, monkeypatch):
    def raise_interrupt(done, total):
        raise KeyboardInterrupt

    monkeypatch.setattr(intake, "BATCH_BYTES", 1000)
    source = Source.objects.create(project=Project.objects.create(name="Broken off"))
    rows = [(number, make_question(number)) for number in range(10)]
    with pytest.raises(KeyboardInterrupt):
        intake.add_rows(source, rows, progress=raise_interrupt)
    assert 0 < Task.objects.count() < 10
    report = intake.add_rows(source, rows)
    assert (report.tasks, report.duplicates, Task.objects.count()) == (10, 0, 10)
    assert_totals_match_the_rows(source.project)


def test_many_responses_make_several_tasks_and_unusable_rows_are_skipped(db):
    project = Project.objects.create(name="Many")
    many = Record(CONTEXT, [Response(f"Text {number % 14}\\u0000") for number in range(20)])
    unusable = [
        Record(CONTEXT, [Response("a\0"), Response("b")]),
        Record([], [Response("a")]),
        make_question("x" * 10**6),
    ]
    report = add_records(project, [many, *unusable, Record(CONTEXT, many.responses, meta={"exchange": 1})])
    assert [len(task.texts) for task in project.tasks.all()] == [7, 7]
    assert (report.skipped, add_records(project, [many]).duplicates) == (4, 2)
    with pytest.raises(Refused, match="which response is better"):
        add_records(project, [make_question(1)], intake.GOLD)


def share_exchange(owner, kind, origin="chat:1:message:1"):
    return sharing.share(
        owner, kind, origin, Record(CONTEXT, [Response(origin, bad=kind == "disliked")]), comment="Hm."
    )


def freeze_responses(project, kind="instructions"):
    version = results.freeze(project, kind, results.Selection(kind))
    return [[(response.text, response.rank) for response in record.responses] for record in versions.read(version)]


def test_a_liked_answer_becomes_an_example_once_it_is_approved(users):
    good, poor = share_exchange(users.user, "liked", "good"), share_exchange(users.user, "liked", "poor")
    queue = Project.objects.get(kind="approve")
    submit_ranking(queue, users.annotator, "good")
    submit_ranking(queue, users.annotator, all_bad=True)
    assert freeze_responses(queue) == [[("good", 0)]]
    good.refresh_from_db(), poor.refresh_from_db()
    assert (good.status, good.reviewer, poor.status) == ("approved", users.annotator, "rejected")


def test_a_disliked_answer_is_rewritten_into_an_example_and_a_pair(users, signed_in):
    share_exchange(users.user, "disliked", "poor")
    queue = Project.objects.get(kind="rewrite")
    reply = signed_in(users.annotator).post(f"/annotate/{queue.pk}/next/", {}, "application/json").json()
    assert reply["cards"][0]["note"] == "Hm."
    submit_ranking(queue, users.annotator, rewrite="Better.")
    assert freeze_responses(queue) == [[("Better.", 0)]]
    assert freeze_responses(queue, "preferences") == [[("poor", 1), ("Better.", 0)]]


@pytest.mark.parametrize("how", ["withdraw", "other thumb", "erase"])
def test_a_withdrawn_exchange_leaves_nothing_behind(users, how):
    share_exchange(users.user, "disliked", "private"), share_exchange(users.other, "disliked", "kept")
    queue = Project.objects.get(kind="rewrite")
    lease = submit_ranking(queue, users.annotator, rewrite="From the private one.")
    submit_ranking(queue, users.annotator, rewrite="From the kept one.")
    if how == "erase":
        personal.erase(users.user)
    elif how == "withdraw":
        sharing.withdraw(users.user, "private")
    else:
        share_exchange(users.user, "liked", "private")
    assert freeze_responses(queue) == [[("From the kept one.", 0)]]
    assert (queue.tasks.count(), Assignment.objects.count()) == (1, 1)
    assert_totals_match_the_rows(queue)
    with pytest.raises(Refused, match="withdrawn"):
        work.submit_answer(queue.pk, users.annotator, lease.pk, {"all_bad": True})


def test_only_a_project_without_answers_can_be_deleted(users):
    used, unused = make_project(name="Used"), make_project(name="Unused")
    submit_ranking(used, users.annotator, all_bad=True)
    work.lease_tasks(unused.pk, users.annotator)
    actions.delete_project(unused)
    with pytest.raises(Refused, match="holds people's answers"):
        actions.delete_project(used)
    assert (Project.objects.get(), Task.objects.count()) == (used, 3)
