"""Projects and annotators for tests.

`make_project` and `list_stored_answers` also run inside a site, through `evaluate_on_site`.
"""

import json

from annotate import criteria, intake, ledger, tally, work
from annotate.models import Assignment, Project, Source
from training.records import Record, Response
from webapp.accounts.models import User

WORDS = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel", "india"]


def make_question(number, size=4):
    responses = [Response(word, model=f"model-{word}") for word in WORDS[:size]]
    return Record([{"role": "user", "content": f"Question {number}"}], responses)


def add_records(project, records, responses=intake.KEEP):
    return intake.add_rows(Source.objects.create(project=project, label="a test"), enumerate(records, 1), responses)


def make_project(tasks=3, size=4, name="Project", **settings):
    project = Project.objects.create(name=name, **settings)
    add_records(project, [make_question(number, size) for number in range(1, tasks + 1)])
    project.refresh_from_db()
    return project


def make_tool_project(name):
    """One task whose responses reason and then call a tool, with two criteria."""
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": c}}} for c in ("Oslo", "Rome")]
    responses = [Response("", reasoning="I should look it up.", tool_calls=[call]) for call in calls]
    project = Project.objects.create(name=name, criteria=criteria.parse_criteria(["Correct: yes, no", "Tone: 1-5"]))
    add_records(project, [Record([{"role": "user", "content": "Is it raining in Bergen?"}], responses, tools=tools)])
    return project


def create_annotators(count):
    return [User.objects.create(username=f"annotator-{number}", role="annotator") for number in range(1, count + 1)]


def get_displayed_texts(lease):
    return [lease.task.texts[index] for index in lease.order]


def parse_ranks(texts, order):
    """The ranks of `texts` in an order such as "bravo > alpha = charlie"."""
    rank_by_text = {word.strip(): rank for rank, tier in enumerate(order.split(">")) for word in tier.split("=")}
    return [rank_by_text[text] for text in texts]


def submit_ranking(project, annotator, order=None, lease=None, **more):
    """Answer the person's current task, and return its assignment."""
    lease = lease or work.lease_tasks(project.pk, annotator).leases[0]
    work.submit_answer(
        project.pk,
        annotator,
        lease.pk,
        {"ranks": parse_ranks(get_displayed_texts(lease), order) if order else [], **more},
        10,
    )
    return Assignment.objects.get(pk=lease.pk)


def assert_totals_match_the_rows(project):
    recount = Project()
    for task in project.tasks.all():
        ledger.add_totals(recount, tally.of_task(task, list(task.assignments.all())))
    project.refresh_from_db()
    assert project.tally == recount.tally


def list_stored_answers(project):
    """Each answer in the order given, with its ranks by text."""
    assert_totals_match_the_rows(Project.objects.get(pk=project))
    return [
        a.answer
        | {"by": a.annotator.username, "status": a.status, "prompt": a.task.content["context"][-1]["content"]}
        | {"ranks": dict(zip(a.task.texts, a.answer["ranks"], strict=False))}
        | {"flagged": [a.task.texts[index] for index in a.answer["flagged"]]}
        for a in Assignment.objects.filter(project=project, answer__isnull=False).order_by("finished")
    ]


def evaluate_on_site(site, expression):
    """The JSON value of an expression over this module's names, worked out on a real site's database."""
    return json.loads(site.run_python(f"from tests.support.annotation import *; print(json.dumps({expression}))"))
