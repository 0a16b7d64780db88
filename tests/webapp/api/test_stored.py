"""Completions asked for with `store=true`, through the official client, and what admins make of them."""

import io
import zipfile

import openai
import pytest
from django.utils import timezone

from inference.passages import Passage, format_passages
from tests.support.tuning import make_prompt
from webapp.accounts import personal
from webapp.api import stored_lists
from webapp.api.models import StoredCompletion, Tag
from webapp.catalog.actions import register
from webapp.datasets import versions


@pytest.fixture
def chat(sdk, echo_engine):
    register("parrot", "causal", location="parrot:1", published=True)
    return lambda text, who=sdk.user, **more: who.chat.completions.create(
        model="parrot", messages=make_prompt(text), **more
    )


def send_feedback(client, completion, **body):
    return client.post(f"/chat/completions/{completion.id}/feedback", body=body, cast_to=object)["feedback"]


def test_retrieved_passages_are_not_listed_or_searched_as_the_users_message(chat):
    chat(format_passages([Passage("Returns take a week.", "help.md")], "How long?"), store=True)
    assert list(StoredCompletion.objects.values_list("prompt", "search_text")) == [("How long?", "how long?")]


def test_only_what_is_asked_for_is_kept_and_only_its_owner_reaches_it(sdk, chat):
    chat("not kept")
    unstreamed = chat("kept \0 whole", store=True, metadata={"app": "a", "0": "true"})
    chunks = list(chat("kept streamed", store=True, stream=True, metadata={"app": "b"}))
    completions = sdk.user.chat.completions
    assert [item.id for item in completions.list(limit=1)] == [unstreamed.id, chunks[0].id]
    assert [item.id for item in completions.list(metadata={"app": "a", "0": "true"})] == [unstreamed.id]
    assert completions.retrieve(unstreamed.id).choices == unstreamed.choices
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert completions.retrieve(chunks[0].id).choices[0].message.content == streamed
    assert [message.content for message in completions.messages.list(unstreamed.id)] == ["kept \0 whole"]
    assert completions.update(unstreamed.id, metadata={"app": "c"}).metadata == {"app": "c"}
    for stranger in sdk.other, sdk.admin:
        assert not stranger.chat.completions.list().data
        for attempt in stranger.chat.completions.retrieve, stranger.chat.completions.delete:
            with pytest.raises(openai.NotFoundError):
                attempt(unstreamed.id)
    assert [completions.delete(item.id).deleted for item in completions.list(limit=1)] == [True, True]
    assert not StoredCompletion.objects.exists()


def test_feedback_becomes_rankings_in_a_dataset(sdk, chat, users, signed_in, run_jobs):
    liked, disliked, corrected, _ = (chat(text, store=True, metadata={"app": "a"}) for text in ("w", "x", "y", "z"))
    send_feedback(sdk.other, chat("elsewhere", sdk.other, store=True, metadata={"app": "b"}), rating="up")
    assert send_feedback(sdk.user, liked, rating="up") == {"index": 0, "rating": "up", "correction": None}
    send_feedback(sdk.user, disliked, rating="down")
    send_feedback(sdk.user, corrected, correction="better")
    for wrong in {"index": 1, "rating": "up"}, {"correction": liked.choices[0].message.content}, {"rating": "meh"}:
        with pytest.raises(openai.BadRequestError):
            send_feedback(sdk.user, liked, **wrong)

    admin, page = signed_in(users.admin), "/datasets/completions/?feedback=any&metadata=app%3Da"
    assert "these 3 completions" in admin.get(page).text
    job = admin.post(page, {"name": "traffic"})["Location"]
    run_jobs()
    version = versions.find("traffic")
    assert f"?dataset={version.pk}" in admin.get(job).text
    records = list(versions.read(version))
    assert [(record.prompt, list(record.labels())) for record in records] == [
        ("w", [(0, True)]),
        ("x", [(0, False)]),
        ("y", [(0, True), (1, False)]),
    ]
    assert (version.labels, records[2].responses[0].text, records[2].meta["metadata.app"]) == ("people", "better", "a")


def test_unjudged_completions_are_model_labelled(sdk, chat, users, api, run_jobs):
    chat("one", store=True)
    admin = api(users.admin)
    assert admin.get("/api/completions?feedback=none&text=ONE").json()["count"] == 1
    assert admin.post("/api/completions/freeze", {"name": "t", "text": "two"}, "application/json").status_code == 400
    admin.post("/api/completions/freeze", {"name": "t", "since": "2020-01-01"}, "application/json")
    run_jobs()
    assert versions.find("t").labels == "model"
    send_feedback(sdk.user, chat("two", store=True), rating="up")
    admin.post("/api/completions/freeze", {"name": "both"}, "application/json")
    run_jobs()
    version = versions.find("both")
    assert (version.labels, [record.labelled_by for record in versions.read(version)]) == ("mixed", ["model", "people"])


def test_they_are_exported_and_erased_with_the_account(sdk, chat, users):
    chat("my secret", store=True, metadata={"app": "a"})
    personal.export(users.user, archive := io.BytesIO())
    assert b"my secret" in zipfile.ZipFile(archive).read("stored-completions.jsonl")
    personal.erase(users.user)
    assert not StoredCompletion.objects.exists() and not Tag.objects.exists()


@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_with_an_idempotency_key_gets_the_stored_completion(sdk, chat, stream):
    def send():
        reply = chat("hello", store=True, stream=stream, extra_headers={"Idempotency-Key": "a"})
        if not stream:
            return reply.id, reply.choices[0].message.content
        chunks = list(reply)
        return chunks[0].id, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    assert (
        send() == send() == (StoredCompletion.objects.get().public_id, StoredCompletion.objects.get().answer["content"])
    )
    with pytest.raises(openai.ConflictError):
        chat("other", sdk.user.with_options(max_retries=0), store=True, extra_headers={"Idempotency-Key": "a"})


def test_a_cursor_misses_no_completion_that_ended_late_and_repeats_none(sdk, chat, users, api):
    early, late = chat("early", store=True).id, chat("late", store=True).id
    StoredCompletion.objects.filter(public_id=late).update(public_id="chatcmpl-0")  # as if it had started first
    assert len(sdk.user.chat.completions.list(after=early).data) == 1
    admin = api(users.admin)
    first_page = admin.get("/api/completions?limit=1").json()
    chat("newer", store=True)
    second_page = admin.get(f"/api/completions?limit=1&after={first_page['last_id']}").json()
    assert (first_page["has_more"], second_page["has_more"], second_page["items"][0]["id"]) == (True, False, early)


def test_a_large_page_is_streamed_in_batches(sdk, chat, monkeypatch):
    expected = [chat(text, store=True).id for text in "abc"]
    monkeypatch.setattr(stored_lists, "MAX_BATCH_BYTES", 1)
    response = sdk.user.chat.completions.with_raw_response.list(order="desc")
    assert "content-length" not in response.headers
    assert [item.id for item in response.parse().data] == expected[::-1]


def test_the_quota_refuses_before_generating_and_deleting_frees_it(sdk, chat, settings):
    first = chat("x" * 1000, store=True)
    settings.MAX_STORED_BYTES = StoredCompletion.objects.get().size + 1000
    with pytest.raises(openai.PermissionDeniedError, match="MAX_STORED_MB"):
        chat("y" * 1000, store=True)
    assert chat("y" * 1000).id and chat("y" * 1000, sdk.other, store=True).id
    sdk.user.chat.completions.delete(first.id)
    assert chat("y" * 1000, store=True).id


def test_search_ignores_case_and_accents_and_dates_are_inclusive(chat, users, api):
    chat("Die Überweisung", store=True)
    today = timezone.localdate()
    queries = {"text=überweisung": 1, "text=UBERWEISUNG": 1, f"since={today}&until={today}": 1, "until=2020-01-01": 0}
    queries["since=0001-01-01&until=9999-12-31"] = 1
    admin = api(users.admin)
    assert {query: admin.get(f"/api/completions?{query}").json()["count"] for query in queries} == queries
