from urllib.parse import parse_qs, urlsplit

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.datasets import make_ranking, make_user_turn
from training.records import Record, Response
from webapp.datasets import sharing, versions
from webapp.datasets.models import SharedExchange, Version

PREVIEW = "/datasets/import/preview/"


@pytest.fixture
def admin(signed_in, users):
    return signed_in(users.admin)


def upload(admin, name, content):
    return admin.post("/datasets/import/", {"file": SimpleUploadedFile(name, content)})


def test_a_file_is_previewed_mapped_and_imported(admin, run_jobs):
    link = upload(admin, "Our FAQ.csv", b"frage;antwort\nWer?;<script>x</script>\nWas?;\n").url
    assert "not recognized from its columns: frage, antwort" in admin.get(link).text
    choices = {"upload": parse_qs(urlsplit(link).query)["upload"][0], "name": "faq", "labels": "people"}
    assert admin.post(PREVIEW, choices).status_code == 200
    choices |= {"column_prompt": "frage", "column_response": "antwort"}
    page = admin.get(PREVIEW, choices).text
    assert "gives 1 record, and 1 row is skipped" in page
    assert "<script>x" not in page
    assert run_jobs() == []

    job_page = admin.post(PREVIEW, choices).url
    run_jobs()
    version = versions.find("faq")
    assert list(versions.read(version)) == [make_ranking("Wer?", "<script>x</script>")]
    assert (version.labels, version.sources) == ("people", ["Our FAQ.csv, read as Prompts and completions"])
    assert "1 row was skipped" in admin.get(job_page).text
    assert "<td>3</td><td>response is empty</td>" in admin.get(f"/datasets/{version.pk}/skipped/").text


def test_an_unreadable_upload_is_refused_on_the_form(admin):
    assert "a.json is not valid JSON at line 1" in upload(admin, "a.json", b'[{"prompt": ').text
    assert admin.get(PREVIEW, {"upload": "made-up"}).status_code == 404


def test_pages_take_as_many_queries_for_large_data_as_for_small(admin, users, monkeypatch):
    monkeypatch.setattr(versions, "BLOCK_BYTES", 500)

    def count_queries(size):
        for number in range(size):
            sharing.share(users.user, "arena", f"{size}:{number}", make_ranking("Q", "A", "B"))
            versions.freeze(f"d{number % 5}", [make_ranking(f"Q{number}", "A", "B")])
        version = versions.freeze("d0", [make_ranking(f"Q{number}", "A", "B") for number in range(250 * size)])
        tabs = [
            f"/datasets/{version.pk}/{tab}"
            for tab in ("", "curate/?dedupe=on", "records/", "records/?q=none", "card/", "skipped/")
        ]
        with CaptureQueriesContext(connection) as captured:
            for path in "/datasets/", "/datasets/feedback/", *tabs:
                assert admin.get(path).status_code == 200
        return len([query for query in captured if "datasets_skippedrow" not in query["sql"]])

    assert count_queries(1) == count_queries(8)


def test_search_marks_matches_and_keeps_text_as_text(admin):
    version = versions.freeze(
        "d", [make_ranking("x" * 5000 + " <i>Needle</i>", "A"), make_ranking("Only hay here", "A")]
    )
    page = admin.get(f"/datasets/{version.pk}/records/", {"q": "<i>needle"}).text
    assert "<mark>&lt;i&gt;Needle</mark>&lt;/i&gt;" in page
    assert "Only hay" not in page
    assert "x" * 5000 not in page
    assert "x" * 5000 in admin.get(f"/datasets/{version.pk}/records/", {"at": 0}).text


def test_a_download_reads_blocks_only_as_it_is_sent(admin, monkeypatch, django_assert_num_queries):
    monkeypatch.setattr(versions, "BLOCK_BYTES", 500)
    version = versions.freeze("d", [make_ranking(f"Q{number}", "A") for number in range(100)])
    response = admin.get(f"/datasets/{version.pk}/download/", {"format": "alpaca"})
    assert response["Content-Disposition"] == 'attachment; filename="d-v1-alpaca.jsonl"'
    with django_assert_num_queries(1):
        assert next(iter(response)) == b'{"instruction":"Q0","input":"","output":"A"}\n'
    assert admin.get(f"/datasets/{version.pk}/download/", {"format": "xml"}).status_code == 400


def test_only_approved_feedback_is_frozen(admin, users, run_jobs):
    first, second, third = (
        sharing.share(users.user, "arena", f"vote:{n}", make_ranking(f"Q{n}", "A", "B")) for n in "123"
    )
    liked = sharing.share(users.user, "liked", "chat:1", make_ranking("Liked", "A"))
    freeze = {"name": "votes", "kinds": ["arena", "liked"]}
    assert "has been approved yet" in admin.post("/datasets/feedback/", freeze).text
    admin.post("/datasets/feedback/review/", {"reject": first.pk})
    admin.post("/datasets/feedback/review/", {"approve_until": second.pk})
    admin.post("/datasets/feedback/", freeze)
    run_jobs()
    assert [record.prompt for record in versions.read(versions.find("votes"))] == ["Q2"]
    assert set(SharedExchange.objects.filter(status="pending")) == {third, liked}


def test_a_version_is_deleted_only_by_an_admin(admin, signed_in, users):
    path = f"/datasets/{versions.freeze('d', [make_ranking('Q', 'A')]).pk}/"
    annotator = signed_in(users.annotator)
    assert (annotator.get(path + "download/").status_code, annotator.post(path + "delete/").status_code) == (403, 403)
    admin.post(path + "delete/")
    assert not Version.objects.exists()


def test_thumbs_freeze_into_good_and_bad_examples(admin, users, run_jobs):
    for kind in "liked", "disliked":
        sharing.share(users.user, kind, kind, Record([make_user_turn("Q")], [Response(kind, bad=kind == "disliked")]))
    admin.post("/datasets/feedback/", {"name": "thumbs", "kinds": ["liked", "disliked"], "unreviewed": "on"})
    run_jobs()
    version = versions.find("thumbs")
    assert [list(record.labels()) for record in versions.read(version)] == [[(0, True)], [(0, False)]]
    page = admin.get(version.get_absolute_url()).text
    assert "OpenAI fine-tuning leaves out 1 of 2 records: OpenAI&#x27;s format cannot mark a response as bad" in page
    assert "leave" not in admin.get(f"/datasets/{version.pk}/left-out/", {"rows": "prompts"}).text


def test_the_preview_names_unused_columns_and_asks_for_an_unknown_winner(admin):
    link = upload(admin, "a.csv", b"id,prompt,response_a,response_b,urteil\n7,Q,A,B,b\n").url
    assert "urteil may say which is better" in admin.get(link).text
    assert "--map" not in admin.get(link).text
    page = admin.get(link + "&column_winner=urteil").text
    assert "not trained on: <strong>id</strong>" in page and "Rank 2" in page
    assert "No response is preferred" in admin.get(link + "&unranked=on").text
    link = upload(admin, "b.csv", b"a;b,c\n1;2,3\n").url
    assert "may be separated by" in admin.get(link).text
    assert "gives 1 record" in admin.get(link + "&separator=,&column_prompt=c").text


def test_reasoning_is_folded_and_calls_are_readable_and_found(admin):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "<Oslo>"}}}
    version = versions.freeze(
        "d", [Record([make_user_turn("Q")], [Response("", reasoning="Ponder", tool_calls=[call])])]
    )
    for query in "oslo", "ponder":
        page = admin.get(f"/datasets/{version.pk}/records/", {"q": query}).text
        assert '<details class="reasoning"' in page and "&lt;Oslo&gt;" in page
