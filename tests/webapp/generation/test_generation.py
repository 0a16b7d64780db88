import hashlib
import re

import pytest
from django.core.management import CommandError

from evaluation.rubrics.schema import validate_rubric
from inference.passages import get_passages
from tests.support.documents import write_articles
from tests.support.fixtures import JSON
from training.records import Record, Response, is_held_out
from webapp.catalog.actions import register
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.documents.actions import find_collection, start_import
from webapp.documents.options import ImportOptions
from webapp.documents.retrieval import retrieve_passages
from webapp.generation import actions, instructions, pipeline, sources
from webapp.generation.options import GenerateOptions
from webapp.jobs import actions as jobs
from webapp.jobs import leases
from webapp.jobs.run import Run
from webapp.rubrics.actions import save_rubric


def make_words(seed):
    return " ".join(
        re.findall(
            "....",
            re.sub(r"\d", lambda digit: "ghijklmnop"[int(digit[0])], hashlib.md5(repr(seed).encode()).hexdigest()),
        )
    )


def write_reply(body):
    """A teacher whose text depends only on the request and its seed."""
    request = body["messages"][-1]["content"]
    if "different topics" in request:
        return "Here are some topics:\n1. **Billing**\n2. Delivery\n3. billing"
    if topic := re.search("Its topic is: (.*)", request):
        return f'Sure, here it is:\n\n"{topic[1]} {make_words(body["seed"])}"'
    if fact := re.search(r"fact from the document: (.*)", request):
        return f"Question: Is it true that {fact[1].rstrip('.')}?\nAnswer: Yes."
    if "missing from the document" in request:
        return f"Who invented the kettle {make_words(body['seed'])}?"
    if "yes or no" in request:
        return "No."
    return f"About {request.split()[0]}."


@pytest.fixture
def teacher(db, mock_endpoint):
    register("teacher", "endpoint", location=mock_endpoint.url, remote_name="teacher")
    return mock_endpoint.set_script("teacher", text=write_reply)


@pytest.fixture
def generate(teacher, run_jobs):
    def run(name="made", **options):
        actions.start_generation(GenerateOptions(name=name, teacher="teacher", **options))
        return run_jobs()[-1]

    return run


def read_records(name="made"):
    return list(versions.read(versions.find(name)))


def make_example(prompt, answer="An example answer."):
    return Record([{"role": "system", "content": "Be kind."}, {"role": "user", "content": prompt}], [Response(answer)])


def test_records_are_spread_over_topics_filtered_by_the_rubric_and_marked(generate):
    assert generate(count=10, description="Support.").error == ""
    assert [record.meta["topic"].lower() for record in read_records()] == ["billing", "delivery"] * 5
    assert all(re.fullmatch("[A-Za-z ]+", record.prompt) for record in read_records())

    save_rubric("delivery", validate_rubric({"criteria": [{"name": "topic", "contains": "delivery"}]}))
    job = generate(count=6, description="Support.", rubric="delivery")
    assert {record.responses[0].text for record in read_records()} == {"About Delivery."}
    assert (job.result["records"], job.result["labels"]) == (6, "model")
    assert job.result["dropped"][pipeline.FAILED_RUBRIC] >= 5


def test_repeats_of_examples_test_sets_and_each_other_are_dropped(generate, teacher, mock_endpoint):
    examples = [make_example(make_words(number)) for number in range(30)]
    versions.freeze("examples", examples)
    versions.freeze("cases", [make_example("Where is my parcel now?")], test_set=True)
    prompts = iter([examples[0].prompt, "where is my parcel now", "Brand new words.", *["Brand new words!"] * 100])
    teacher.text = lambda body: next(prompts) if "Its topic" in body["messages"][-1]["content"] else write_reply(body)
    job = generate(count=3, examples="examples")
    [record] = read_records()
    assert record.prompt.startswith("Brand new words") and record.context[0]["content"] == "Be kind."
    assert job.result["dropped"][pipeline.TEST_OVERLAP] == 1
    assert job.result["warnings"] == ["Only 1 of 3 records were usable."]
    held_out = [example.prompt for example in examples if is_held_out(example)]
    assert held_out and not any(prompt in str(mock_endpoint.requests) for prompt in held_out)


def test_records_from_a_collection_hold_what_a_deployment_would_retrieve(generate, run_jobs, tmp_path):
    start_import(ImportOptions(name="kb"), [write_articles(tmp_path / "help")])
    run_jobs()
    job = generate(count=5, collection="kb", unanswerable=0.25, no_answer_reply="Not in our documents.")
    assert job.error == ""
    records = read_records()
    for record in records:
        retrieved = retrieve_passages(find_collection("kb").pk, record.context)
        assert (
            [passage.text for passage in get_passages(record.context)] == [passage.text for passage in retrieved] != []
        )
        assert (record.responses[0].text == "Not in our documents.") == record.prompt.startswith("Who invented")
    assert {record.meta["answerable"] for record in records} == {True, False}


def test_a_question_that_the_documents_answer_is_not_taught_as_unanswerable(generate, teacher, run_jobs, tmp_path):
    start_import(ImportOptions(name="kb"), [write_articles(tmp_path / "help")])
    run_jobs()
    teacher.text = lambda body: write_reply(body).replace("No.", "Yes.")
    job = generate(count=2, collection="kb", unanswerable=0.5)
    assert all(record.meta["answerable"] for record in read_records()) and job.result["dropped"][sources.ANSWERABLE]


def test_a_resumed_job_equals_an_unbroken_one(generate, teacher, run_jobs, mock_endpoint, monkeypatch):
    generate("unbroken", count=20, description="Support.")
    request_count = len(mock_endpoint.requests)
    run_batch = pipeline.GenerationPipeline._run_batch
    with monkeypatch.context() as patch:
        patch.setattr(
            pipeline.GenerationPipeline,
            "_run_batch",
            lambda self, size: 1 / 0 if self.records else run_batch(self, size),
        )
        job = generate(count=20, description="Support.")
    assert job.status == "failed"
    jobs.resume(job)
    run_jobs()
    assert read_records() == read_records("unbroken")
    assert len(mock_endpoint.requests) == 2 * request_count


def test_the_page_previews_five_records_and_then_generates(teacher, users, signed_in, run_jobs):
    admin = signed_in(users.admin)
    fields = {"name": "made", "teacher": "teacher", "count": 50}
    assert "something to start from" in admin.post("/datasets/generate/", fields).text
    job_url = admin.post("/datasets/generate/", fields | {"description": "Support."}).url
    [preview] = run_jobs()
    page = admin.get(job_url).text
    assert page.count('aria-label="Record ') == 5 and not Version.objects.exists()
    assert "Support.</textarea>" in admin.get("/datasets/generate/", {"job": preview.pk}).text
    admin.post(f"/datasets/generate/{preview.pk}/confirm/")
    [job] = run_jobs()
    assert job.result["records"] == 50
    estimated, actual = (sum(counts.values()) for counts in (preview.result["estimated_tokens"], job.result["tokens"]))
    assert estimated == pytest.approx(actual, rel=0.3)


def test_the_command_and_the_api_refuse_what_cannot_work(teacher, command, users, api, monkeypatch):
    monkeypatch.setattr(jobs, "require_worker", lambda: None)
    versions.freeze("cases", [make_example("A case")], test_set=True)
    arguments = "dataset", "generate", "made", "--teacher", "teacher", "--count", 3
    with pytest.raises(CommandError, match="is a test set"):
        command(*arguments, "--from", "cases")
    assert command(*arguments, "--description", "Support.", "--prompts-only")["job"]
    body = {"name": "made", "teacher": "teacher", "count": 3, "collection": "missing"}
    assert api(users.admin).post("/api/generation", body, content_type=JSON).status_code == 404


def test_another_job_can_ask_for_prompts(teacher):
    job = actions.start_generation(GenerateOptions(name="host", teacher="teacher", count=1, description="Any."))
    leases.claim(job, "test")
    job.refresh_from_db()
    model = actions.routing.resolve("teacher").model
    records = actions.generate_prompts(Run(job), teacher=model, count=4, examples=[make_example("Hello")])
    assert [len(record.responses) for record in records] == [0] * 4


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('1. "Who pays?"', "Who pays?"),
        ("Here is a question:\n**Question:** Who pays? The buyer.", "Who pays?"),
        ("The buyer pays.", ""),
    ],
)
def test_a_question_is_taken_out_of_the_teachers_reply(reply, expected):
    assert instructions.parse_question(reply) == expected
