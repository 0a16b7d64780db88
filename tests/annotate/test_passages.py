from annotate import actions, sampling
from annotate.content import as_record
from annotate.models import Project
from annotate.views.cards import build_card
from inference.passages import get_passages
from tests.support.documents import write_articles
from tests.support.rubrics import make_prompt, make_question_script
from training.records import compute_split_point
from webapp.catalog import revisions
from webapp.catalog.actions import register
from webapp.catalog.models import Deployment
from webapp.documents.actions import find_collection, start_import
from webapp.documents.options import ImportOptions
from webapp.rubrics.scoring import build_scorer


def test_a_task_keeps_the_passages_for_annotators_training_and_a_judge(db, mock_endpoint, run_jobs, tmp_path):
    start_import(ImportOptions(name="kb"), [write_articles(tmp_path / "help")])
    run_jobs()
    for name, text in ("first", "Use citric acid."), ("second", "Use bleach."):
        mock_endpoint.set_script(name, text=text)
        model = register(name, "endpoint", location=mock_endpoint.url, remote_name=name)
    deployment = Deployment.objects.create(name="support")
    with revisions.lock_deployment(deployment):
        revisions.activate(
            deployment, revisions.add_revision(deployment, model=model, collection=find_collection("kb"))
        )
    prompt = make_prompt("How do I descale it?")
    project = Project.objects.create(name="Help")
    samplers = sampling.plan_samplers(["first", "support"], 2, [1], False)
    actions.add_tasks(project, "Questions", {"prompts": [prompt.prompt]}, samplers=samplers)
    assert [job.error for job in run_jobs()] == [""]

    task = project.tasks.get()
    record = as_record(task.content, [])
    assert [request["messages"] for request in mock_endpoint.requests] == [record.context] * 2
    assert [passage.source for passage in get_passages(record.context)] == ["help/descaling.txt"]
    assert "<summary>Source: help/descaling.txt" in build_card(project, task, [0, 1], None)["context"][0]["html"]
    assert (task.question, compute_split_point(record)) == (prompt.prompt, compute_split_point(prompt))

    mock_endpoint.set_script(
        "first", text=make_question_script(lambda _, texts: texts["Reply"][4:-1] in texts["Message"])
    )
    replies = [{"role": "assistant", "content": text} for text in ("Use citric acid.", "Use bleach.")]
    cases = [(record, replies[0]), (record, replies[1]), (prompt, replies[0])]
    assert [score.passed for score in build_scorer("supported", "first").score(cases)] == [True, False, None]
