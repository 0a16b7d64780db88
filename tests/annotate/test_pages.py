import io
import json
import zipfile
from collections import Counter

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from annotate import actions, results, work
from annotate.models import Project
from annotate.views import projects
from inference.errors import Refused
from tests.support.annotation import (
    add_records,
    create_annotators,
    make_project,
    make_question,
    parse_ranks,
    submit_ranking,
)
from training.records import Record, Response
from webapp.accounts import personal
from webapp.datasets import versions

ORDER = "charlie > alpha = delta > bravo"
PAIRS = {("charlie", "alpha"), ("charlie", "delta"), ("charlie", "bravo"), ("alpha", "bravo"), ("delta", "bravo")}
FREEZE = {"name": "ranked", "kind": "preferences", "min_margin": 1, "in_review": "on"}


def call(client, project, path, **body):
    return client.post(f"/annotate/{project.pk}/{path}/", body, "application/json")


def freeze_records(project, **selection):
    project.refresh_from_db()
    return list(versions.read(results.freeze(project, "frozen", results.Selection(**selection))))


def get_text_pairs(record):
    return {(record.responses[winner].text, record.responses[loser].text) for winner, loser in record.pairs()}


@pytest.mark.parametrize("at_once", [300, 0])
def test_a_ranking_with_a_tie_survives_from_the_shuffled_page_to_the_export(
    users, signed_in, run_jobs, monkeypatch, at_once
):
    monkeypatch.setattr(projects, "MAX_SYNCHRONOUS_FREEZE", at_once)
    project, client = make_project(6), signed_in(users.annotator)
    cards = call(client, project, "next").json()["cards"]
    while cards:
        card = cards.pop(0)
        answer = {"ranks": parse_ranks([response["text"] for response in card["responses"]], ORDER)}
        reply = call(client, project, f"{card['id']}/answer", answer=answer, have=[c["id"] for c in cards]).json()
        cards += reply["cards"]
    assert (reply["status"], reply["mine"]) == ("done", 6)
    assert call(client, project, "previous").json()["card"]["answer"]["ranks"] == answer["ranks"]

    admin = signed_in(users.admin)
    target = admin.post(f"/projects/{project.pk}/freeze/", FREEZE).url
    assert len(run_jobs()) == (not at_once)
    assert versions.find("ranked").get_absolute_url() in (target if at_once else admin.get(target).text)

    def export(form):
        output = io.StringIO()
        call_command("dataset", "export", "ranked", "--format", form, stdout=output)
        return [json.loads(line) for line in output.getvalue().splitlines()]

    pairs = Counter((row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in export("trl"))
    assert pairs == dict.fromkeys(PAIRS, 6)
    assert len(export("rankings")) == 6


def test_a_card_is_blind_and_hides_the_others_answers(users, signed_in):
    project = make_project(1, overlap=2)
    submit_ranking(project, users.admin, ORDER, comment="My secret opinion")
    client = signed_in(users.annotator)
    reply = call(client, project, "next")
    [card] = reply.json()["cards"]
    assert (card["answer"], card["draft"]) == (None, "")
    assert not any(word in reply.text for word in ("model-", "secret", "gold"))
    other_assignment_id = project.assignments.get(annotator=users.admin).pk
    for path in (
        other_assignment_id,
        f"{other_assignment_id}/answer",
        f"{other_assignment_id}/skip",
        f"{other_assignment_id}/draft",
    ):
        assert call(client, project, path, answer={"all_bad": True}, draft="{}").status_code == 404
    assert call(client, project, "previous", before=other_assignment_id).status_code == 404


def test_all_leased_is_not_all_done(users, signed_in):
    project, client = make_project(1), signed_in(users.annotator)
    work.lease_tasks(project.pk, users.admin)
    assert call(client, project, "next").json()["status"] == "all-leased"
    submit_ranking(project, users.admin, ORDER)
    assert call(client, project, "next").json()["status"] == "done"


@pytest.mark.parametrize("body", ["{", "[]", '{"have": 3}', '{"seconds": "x"}', '{"answer": {"comment": "\\ud800"}}'])
def test_a_malformed_request_is_refused(users, signed_in, body):
    project = make_project(1)
    url = f"/annotate/{project.pk}/{work.lease_tasks(project.pk, users.annotator).leases[0].pk}/answer/"
    assert signed_in(users.annotator).post(url, body, "application/json").status_code == 400


def test_a_rewrite_ranks_above_the_rest_and_is_an_example(users):
    project = make_project(3, size=2)
    submit_ranking(project, users.annotator, "alpha > bravo", rewrite="Mine.")
    submit_ranking(project, users.annotator, "bravo > alpha")
    submit_ranking(project, users.annotator, "alpha > bravo", all_bad=True)
    first = freeze_records(project)[0]
    assert get_text_pairs(first) == {("Mine.", "alpha"), ("Mine.", "bravo"), ("alpha", "bravo")}
    assert first.meta["rankings"][0]["ranks"] == parse_ranks([r.text for r in first.responses], "Mine. > alpha > bravo")
    assert [record.responses[0].text for record in freeze_records(project, kind="instructions")] == ["Mine."]
    assert [record.responses[0].text for record in freeze_records(project, kind="instructions", winners=True)] == [
        "Mine.",
        "bravo",
    ]


def test_a_version_keeps_every_answer_and_names_nobody(db):
    project, (first_annotator, second_annotator) = make_project(2, size=2, overlap=2), create_annotators(2)
    submit_ranking(project, first_annotator, "alpha > bravo")
    with pytest.raises(Refused, match="Include unfinished"):
        freeze_records(project)
    assert len(freeze_records(project, unfinished=True)) == 1
    submit_ranking(project, second_annotator, "bravo > alpha", comment="Close.")
    archive = io.BytesIO()
    personal.export(second_annotator, archive)
    assert b"Close." in zipfile.ZipFile(archive).read("rankings.jsonl")
    personal.erase(second_annotator)
    [record] = freeze_records(project)
    assert record.preferred == []
    assert [(raw["annotator"], raw["comment"]) for raw in record.meta["rankings"]] == [
        (f"person-{first_annotator.pk}", ""),
        (f"person-{second_annotator.pk}", "Close."),
    ]
    assert "annotator-" not in json.dumps(record.meta)


def test_raw_answers_include_dropped_tasks(users, signed_in):
    project = make_project(2)
    actions.resolve_task(project.pk, submit_ranking(project, users.annotator, ORDER).task_id, users.admin, "dropped")
    [line] = b"".join(signed_in(users.admin).get(f"/projects/{project.pk}/answers/")).splitlines()
    assert (json.loads(line)["state"], len(json.loads(line)["meta"]["rankings"])) == ("dropped", 1)


def test_pages_take_the_same_queries_however_large_the_project(users, signed_in):
    admin, team = signed_in(users.admin), create_annotators(4)

    def count_queries(project):
        task, counts = project.tasks.order_by("pk").first(), []
        paths = ["", "tasks/", "tasks/?state=done", f"tasks/{task.pk}/", "add/", "settings/", "freeze/", "judge/"]
        for url in [
            "/annotate/",
            f"/annotate/{project.pk}/",
            "/projects/",
            *(f"/projects/{project.pk}/{p}" for p in paths),
        ]:
            with CaptureQueriesContext(connection) as captured:
                assert admin.get(url).status_code == 200
            counts.append(len(captured))
        return counts

    small = make_project(1, name="Small")
    submit_ranking(small, team[0], ORDER)
    few = count_queries(small)
    large = make_project(60, name="Large", overlap=4)
    for team_member in team * 3:
        submit_ranking(large, team_member, ORDER)
    assert count_queries(large) == few


def test_the_list_of_tasks_goes_page_by_page(users, signed_in):
    url, admin = f"/projects/{make_project(51).pk}/tasks/", signed_in(users.admin)
    for query in {}, {"state": "open"}:
        after = admin.get(url, query).context["after"]
        assert [
            task.content["context"][0]["content"] for task in admin.get(url, query | {"after": after}).context["tasks"]
        ] == ["Question 51"]


def test_a_project_stays_closed_when_its_last_member_leaves(users, signed_in):
    project, [member] = make_project(), create_annotators(1)
    url, admin = f"/projects/{project.pk}/settings/", signed_in(users.admin)
    settings = {"name": "Closed", "overlap": 1, "gold_percent": 0, "lease_minutes": 5}

    def open_to_others():
        return signed_in(users.annotator).get(f"/annotate/{project.pk}/").status_code == 200

    admin.post(url, settings | {"members": [member.pk]})
    assert not open_to_others()
    admin.post(url, settings)
    assert open_to_others()
    admin.post(url, settings | {"members": [member.pk]})
    personal.erase(member)
    admin.post(url, settings)
    assert not open_to_others()
    assert Project.objects.get().tally == project.tally


def test_the_command_lists_and_freezes(users, command):
    project = make_project(2)
    submit_ranking(project, users.annotator, ORDER)
    [row] = command("project", "list")
    assert (row["name"], row["answers"], row["states"]["done"]) == ("Project", 1, 1)
    assert command("project", "freeze", "Project", "ranked")["pairs"] == 5


def get_labels(record):
    return {record.responses[index].text: good for index, good in record.labels()}


def test_an_outvoted_response_is_not_called_good_and_one_rewrite_has_one_vote(db):
    project, team = make_project(3, overlap=3), create_annotators(3)
    split = ["alpha > bravo > charlie > delta"] * 2 + ["bravo > alpha > charlie > delta"]
    circle = [
        f"{order} > delta"
        for order in ("alpha > bravo > charlie", "bravo > charlie > alpha", "charlie > alpha > bravo")
    ]
    for team_member, first, second in zip(team, split, circle, strict=True):
        submit_ranking(project, team_member, first), submit_ranking(project, team_member, second)
        submit_ranking(project, team_member, split[0], rewrite="Mine." * (team_member == team[0]))
    outvoted, circular, rewritten = freeze_records(project, min_margin=3)
    assert get_labels(outvoted) == {"alpha": True, "charlie": False, "delta": False}
    assert get_labels(circular) == {"delta": False}
    assert not any(winner == "Mine." for winner, _ in get_text_pairs(rewritten))
    assert ("Mine.", "alpha") in get_text_pairs(freeze_records(project)[2])


def test_a_task_is_listed_by_its_question_and_not_by_a_tool_result(users, signed_in):
    context = [{"role": "user", "content": "Is it cold in Oslo?"}, {"role": "tool", "content": "3 C"}]
    project = Project.objects.create(name="Tools")
    add_records(project, [Record(context, [Response("Yes."), Response("No.")])])
    assert ">Is it cold in Oslo?</a>" in signed_in(users.admin).get(f"/projects/{project.pk}/tasks/").text


def test_tool_calls_are_ranked_blind_rewritten_and_frozen(users, signed_in):
    def make_weather_call(city, **more):
        return [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}, **more}]

    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"required": ["city"]}}}]
    calls = [make_weather_call("Oslo", id="toolu_1"), make_weather_call("Oslo", id="call_2"), make_weather_call("Rome")]
    responses = [Response("", reasoning=f"Thought {n}", tool_calls=entry) for n, entry in enumerate(calls)]
    project, client = Project.objects.create(name="Tools"), signed_in(users.annotator)
    add_records(project, [Record(make_question(1).context, responses, tools=tools, meta={"id": "q7"})])
    reply = call(client, project, "next")
    [card] = reply.json()["cards"]
    assert len(card["responses"]) == 2 and "toolu_1" not in reply.text and "1 tool on offer" in card["tools"]
    assert all('<details class="reasoning"' in entry["html"] for entry in card["responses"])
    order = [int("Rome" in entry["calls"]) for entry in card["responses"]]

    def submit(text):
        return call(client, project, f"{card['id']}/answer", answer={"ranks": order, "rewrite_calls": text})

    assert "same as one of the responses" in submit(card["responses"][0]["calls"]).text
    assert "no tool named rain" in submit('{"name": "rain"}').text
    assert "needs the argument city" in submit('{"name": "weather"}').text
    assert submit(card["responses"][0]["calls"].replace("Oslo", "Bergen").replace("Rome", "Bergen")).status_code == 200
    [record] = freeze_records(project)
    ranked = sorted(record.responses, key=lambda response: response.rank)
    assert [(r.tool_calls[0]["function"]["arguments"]["city"], r.reasoning) for r in ranked] == [
        ("Bergen", ""),
        ("Oslo", "Thought 0"),
        ("Rome", "Thought 2"),
    ]
    assert (record.tools, record.meta["id"], len(record.preferred)) == (tools, "q7", 3)
    assert freeze_records(project, kind="instructions")[0].tools == tools


def test_a_project_with_answers_is_archived_and_says_why_it_cannot_be_deleted(users, signed_in):
    project, admin, annotator = make_project(name="Finished one"), signed_in(users.admin), signed_in(users.annotator)
    submit_ranking(project, users.annotator, ORDER)
    url = f"/projects/{project.pk}/settings/"
    assert "cannot be deleted. Archive it" in admin.get(url).text
    admin.post(
        url, {"name": project.name, "overlap": 1, "gold_percent": 0, "lease_minutes": 5, "archived": "on"}, follow=True
    )
    assert project.name not in admin.get("/projects/").text + annotator.get("/annotate/").text
    assert project.name in admin.get("/projects/?archived").text
    assert call(annotator, project, "next").json()["status"] == "archived"
    assert len(freeze_records(project)) == 1
