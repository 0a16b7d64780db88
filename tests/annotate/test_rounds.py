"""Improve from a project's page, the next round, and the same loop through the API."""

import pytest

from annotate import actions, rounds, sampling
from annotate.models import Project
from annotate.views import projects
from tests.support.annotation import make_project, make_question, parse_ranks, submit_ranking
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.jobs.models import Job

JSON = "application/json"


@pytest.fixture
def writer(db, mock_endpoint):
    def register(name, **fields):
        mock_endpoint.set_script(name, text=lambda body: f"{name} {body['seed']}")
        return catalog.register(name, "endpoint", location=mock_endpoint.url, remote_name=name, **fields)

    return register


def list_prompts(project):
    return [task.content["context"][-1]["content"] for task in project.tasks.order_by("pk")]


def test_freezing_without_a_form_keeps_to_the_projects_own_dataset(users):
    project = make_project(3, size=2)
    versions.freeze("project", [make_question(0)])
    submit_ranking(project, users.annotator, "alpha > bravo")
    first = actions.freeze_rankings(project)
    assert (str(first), actions.freeze_rankings(project)) == ("project-2@1", first)
    submit_ranking(project, users.annotator, "alpha > bravo")
    assert str(actions.freeze_rankings(project)) == "project-2@2"
    unranked = actions.freeze_unranked_prompts(project)
    assert (unranked.kind, [record.prompt for record in versions.read(unranked)]) == ("prompts", ["Question 3"])
    assert actions.freeze_unranked_prompts(project) == unranked


@pytest.mark.parametrize("at_once", [300, 0])
def test_improve_starts_from_the_dashboard(users, signed_in, tiny_model, monkeypatch, run_jobs, at_once):
    monkeypatch.setattr(projects, "MAX_SYNCHRONOUS_FREEZE", at_once)
    project, admin = make_project(14, size=2), signed_in(users.admin)
    url = f"/projects/{project.pk}/improve/"
    for _ in range(12):
        submit_ranking(project, users.annotator, "alpha > bravo")
    assert admin.post(url).url.endswith(f"?dataset={versions.find('project').pk}")
    catalog.register("tiny", "causal", location=str(tiny_model))
    project.sources.update(samplers=sampling.plan_samplers(["tiny"], 2, [1.0], greedy=False))
    assert "Improve tiny" in admin.get(project.get_absolute_url()).text
    admin.post(url)
    if not at_once:
        monkeypatch.setattr(
            "webapp.jobs.actions.list_ready_jobs", lambda: Job.objects.filter(kind="annotate.improve", status="queued")
        )
        assert [job.status for job in run_jobs()] == ["done"]
    started = Job.objects.exclude(kind="annotate.improve").get()
    assert started.params["versions"] == [versions.find(name).pk for name in ("project", "project-prompts")]


def test_improve_counts_ranked_tasks_and_gets_the_ties_and_the_writers(users, signed_in):
    project, admin = make_project(10, size=2, overlap=2), signed_in(users.admin)
    for team_member in [users.annotator] * 9 + [users.admin] * 9:
        submit_ranking(project, team_member, "alpha = bravo")
    assert "/improve/" not in admin.get(project.get_absolute_url()).text
    submit_ranking(project, users.annotator, "bravo > alpha")
    assert "/improve/" in admin.get(project.get_absolute_url()).text
    *tied, decided = versions.read(actions.freeze_rankings(project))
    assert [[response.rank for response in record.responses] for record in tied] == [[0, 0]] * 9
    assert {response.model: response.rank for response in decided.responses} == {"model-bravo": 0, "model-alpha": 1}


def test_each_round_has_the_earlier_team_and_the_prompts_that_nobody_has_ranked(users, signed_in, writer, run_jobs):
    admin, parent = signed_in(users.admin), None
    project = make_project(3, size=2, guidelines="Be kind.", everyone=False)
    project.members.add(users.annotator)
    expected = [["Question 2", "Question 3"], ["Question 3"], ["Question 3"]]
    for number, unranked in enumerate(expected, 2):
        submit_ranking(project, users.annotator, all_bad=True)
        parent = writer(f"tuned-{number}", parent=parent, versions=[actions.freeze_rankings(project)])
        target = admin.post(f"/projects/next-round/{parent.pk}/").url
        assert admin.post(f"/projects/next-round/{parent.pk}/").url == target
        run_jobs()
        project = Project.objects.get(name=f"Project, round {number}")
        assert (target, list_prompts(project)) == (project.get_absolute_url(), unranked)
        assert (project.guidelines, project.everyone, project.members.get()) == ("Be kind.", False, users.annotator)
        assert {text.split()[0] for text in project.tasks.first().texts} == {parent.name}


def test_a_model_that_learned_from_no_project_starts_with_the_starter_prompts(writer):
    project = rounds.start_next_round(writer("fresh"))
    assert (project.name, len(project.sources.get().job.params["prompts"])) == ("fresh, round 1", 40)


def test_a_project_runs_through_the_api(users, api, writer, run_jobs):
    admin, annotator = api(users.admin), api(users.annotator)
    writer("one")
    settings = {"name": "Scripted", "criteria": ["Tone: 1-3"], "members": [users.annotator.username]}
    assert "no annotator named nobody" in admin.post("/api/projects", settings | {"members": ["nobody"]}, JSON).text
    base = f"/api/projects/{admin.post('/api/projects', settings, JSON).json()['id']}"
    assert (
        admin.post(f"{base}/tasks", {"prompts": ["A?", "B?"], "models": ["one"], "count": 2}, JSON).status_code == 201
    )
    run_jobs()
    first, second = admin.get(f"{base}/tasks?state=open").json()["items"]
    assert admin.put(f"{base}/tasks/{second['id']}/ranking", {"ranks": [1, 0]}, JSON).json()["state"] == "settled"
    reply = annotator.post(f"{base}/assignments")
    [lease] = reply.json()["assignments"]
    assert "models" not in reply.text
    best, worst = (response["text"] for response in first["responses"])
    answer = {"ranks": parse_ranks([response["content"] for response in lease["responses"]], f"{best} > {worst}")}
    assert annotator.put(f"{base}/assignments/{lease['id']}/answer", answer, JSON).json()["assignments"] == []
    assert [row["record"]["preferred"] for row in admin.get(f"{base}/results").json()["items"]] == [[[0, 1]], [[1, 0]]]
    changed = admin.patch(base, {"archived": True}, JSON).json()
    assert (changed["archived"], changed["members"], changed["progress"]["answers"]) == (True, settings["members"], 1)
    admin.post(f"{base}/freeze", {"name": "ranked"}, JSON)
    assert run_jobs()[0].result["pairs"] == 2
    assert admin.delete(base).status_code == 400
