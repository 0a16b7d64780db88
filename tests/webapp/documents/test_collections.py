import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError

from inference.errors import Busy
from tests.support.documents import make_docx, make_pdf, make_zip, write_articles
from webapp.documents import actions, fulltext, limits, writing
from webapp.documents.conversion.converter import Converter
from webapp.documents.models import Collection, Document, Passage
from webapp.documents.options import ImportOptions
from webapp.jobs import actions as jobs


@pytest.fixture
def search(command):
    return lambda query: [result["source"] for result in command("collection", "search", "kb", query)]


def count_changes(job):
    return [job.result[change] for change in ("version", "added", "changed", "removed", "unchanged")]


def test_unreadable_files_are_listed_and_the_rest_is_imported(articles, import_paths, command):
    files = {"manual.pdf": make_pdf("The fuse is rated 13 amps."), "fees.docx": make_docx(("Normal", "No fees."))}
    write_articles(articles, files | {"scan.pdf": make_pdf(""), "logo.png": b"x", ".git/notes.md": "Hidden"})
    job = import_paths(articles)
    assert count_changes(job) == [1, 5, 0, 0, 0]
    assert [entry["path"] for entry in job.result["skipped"]] == ["help/logo.png", "help/scan.pdf"]
    [result] = command("collection", "search", "kb", "How many amps?")
    assert result == {
        "text": "The fuse is rated 13 amps.",
        "source": "help/manual.pdf",
        "heading": "Page 1",
        "score": 1,
    }


def test_importing_again_converts_only_what_changed(articles, import_paths, search, monkeypatch):
    import_paths(articles)
    assert count_changes(import_paths(articles)) == [1, 0, 0, 0, 3]
    converted = []
    convert = Converter.convert
    monkeypatch.setattr(Converter, "convert", lambda *call: converted.append(call[1]) or convert(*call))
    (articles / "descaling.txt").unlink()
    write_articles(
        articles, {"refunds.md": "We refund toasters.", "new.md": "A new colour.", "account/password.md": b"\0"}
    )
    assert count_changes(import_paths(articles)) == [2, 1, 1, 1, 1]
    assert sorted(converted) == ["help/account/password.md", "help/new.md", "help/refunds.md"]
    assert (search("vinegar kettle"), search("toaster")) == ([], ["help/refunds.md"])
    assert search("password") == ["help/account/password.md"]  # Its new file is unreadable, so the old text stays.
    assert Passage.objects.count() == Collection.objects.get().passage_count == 3


def test_other_imports_remove_nothing_unless_told_to(articles, import_paths, search, tmp_path):
    import_paths(articles)
    loose = write_articles(tmp_path / "loose", {"refunds.md": "We refund toasters.", "other.md": "Other text."})
    assert count_changes(import_paths(loose / "refunds.md", loose / "other.md")) == [2, 1, 1, 0, 2]
    assert count_changes(import_paths(remove=["other.md"])) == [3, 0, 0, 1, 3]
    assert count_changes(import_paths(loose, replace=True)) == [4, 2, 0, 3, 0]
    (tmp_path / "broken.zip").write_bytes(b"PK")
    assert "Nothing was replaced" in import_paths(tmp_path / "broken.zip", loose / "other.md", replace=True).error
    assert search("toasters") == ["loose/refunds.md"]


def test_a_failed_import_is_invisible_and_resumes(articles, import_paths, search, run_jobs, monkeypatch):
    import_paths(articles)
    write_articles(articles, {"refunds.md": "We refund toasters."})
    with monkeypatch.context() as patch:
        patch.setattr(writing.VersionWriter, "publish", lambda writer: 1 / 0)
        job = import_paths(articles)
    assert (job.status, search("toasters"), search("Norway")) == ("failed", [], ["help/refunds.md"])
    monkeypatch.setattr(Converter, "convert", None)
    jobs.resume(job)
    with pytest.raises(Busy, match="still importing"):
        actions.start_import(ImportOptions(name="kb"), [articles])
    run_jobs()
    assert (search("toasters"), search("Norway"), Document.objects.count()) == (["help/refunds.md"], [], 3)


def test_an_archive_past_the_unpacked_limit_is_refused(import_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMPORT_BYTES", 2**20)
    (tmp_path / "big.zip").write_bytes(make_zip({"a.txt": "a" * 2**21}))
    assert "limit of 1 MB" in import_paths(tmp_path / "big.zip").error


def test_search_ignores_case_accents_endings_and_operators(import_paths, search, tmp_path):
    texts = {
        "de.md": "Die Straße in Łódź",
        "ko.md": "서울에서 만나요",
        "zh.md": "我们在三十天内退款",
        "en.md": "Shipped boxes",
    }
    import_paths(*write_articles(tmp_path / "texts", texts).iterdir())
    queries = {"STRASSE": "de.md", "lodz": "de.md", "서울": "ko.md", "怎么退款": "zh.md", '"box" NOT (ship*': "en.md"}
    assert {query: search(query) for query in queries} == {query: [path] for query, path in queries.items()}
    assert search("the ' & !") == []


def test_a_large_collection_scores_only_passages_with_a_rare_term(import_paths, search, tmp_path, monkeypatch):
    texts = {"a.md": "fuse cord", "b.md": "fuse kettle"} | {f"{number}.md": "kettle lid" for number in range(3)}
    import_paths(
        *write_articles(tmp_path / "texts", texts | {f"x{number}.md": "other" for number in range(9)}).iterdir()
    )
    assert len(search("zebra kettle fuse")) == 3
    monkeypatch.setattr(fulltext, "MAX_SCORED_PASSAGES", 3)
    assert search("zebra kettle fuse") == ["b.md", "a.md"]


def test_collections_do_not_see_each_other(articles, import_paths, search, run_jobs, tmp_path):
    import_paths(articles)
    actions.start_import(ImportOptions(name="secret"), [write_articles(tmp_path / "x", {"a.md": "Vinegar salaries"})])
    run_jobs()
    assert search("vinegar salaries") == ["help/descaling.txt"]


def test_bad_arguments_are_refused_before_a_job_is_queued(command, articles, monkeypatch):
    monkeypatch.setattr(jobs, "require_worker", lambda: None)
    refusals = {
        ("import", "a/b", articles): "name has up to",
        ("import", "kb", articles / "missing"): "no file or directory",
        ("import", "kb"): "at least one file",
        ("import", "kb", articles, "--encoder", "nothing"): "no model called",
        ("search", "kb", "query"): "no collection named",
    }
    for arguments, reason in refusals.items():
        with pytest.raises(CommandError, match=reason):
            command("collection", *arguments)
    assert not Collection.objects.exists()


def test_the_pages_import_search_and_open_a_passage(users, signed_in, run_jobs):
    admin = signed_in(users.admin)
    archive = make_zip(
        {"docs/a b.md": "# <b>Fees</b>\nNone at all.", "../up.md": "Up", "__MACOSX/._a.md": "x", "a.gif": "x"}
    )
    job_url = admin.post("/collections/import/", {"name": "kb", "files": [SimpleUploadedFile("a.zip", archive)]}).url
    run_jobs()
    assert "1 file was skipped" in admin.get(job_url).text
    assert sorted(map(str, Document.objects.all())) == ["docs/a b.md", "up.md"]
    collection = Collection.objects.get()
    [(_, url)] = admin.get(collection.get_absolute_url(), {"q": "fees"}).context["results"]
    page = admin.get(url).text
    assert f'id="{url.partition("#")[2]}"' in page and "&lt;b&gt;Fees" in page
    assert signed_in(users.user).get(url).status_code == 404
    assert "has been edited" in admin.get(url.replace("passage=", "passage=old")).text
    admin.post(f"{collection.get_absolute_url()}delete/")
    assert not Passage.objects.exists()


def test_the_api_imports_and_searches(users, api, run_jobs):
    client = api(users.admin)
    response = client.post("/api/collections", {"name": "kb", "files": [SimpleUploadedFile("a.md", b"No fees.")]})
    assert response.status_code == 201, response.text
    run_jobs()
    assert client.get("/api/collections/kb").json() == Collection.objects.get().summarize()
    assert client.get("/api/collections/kb/search", {"query": "fee"}).json()["results"][0]["source"] == "a.md"
    assert client.delete("/api/collections/kb").status_code == 204
