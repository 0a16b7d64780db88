import gzip
import math

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from tests.support.ngrams import PROSE
from tests.support.tiny_encoder import save_tiny_encoder
from webapp.catalog.actions import register
from webapp.catalog.models import LanguageModel
from webapp.jobs.models import Job
from webapp.lab.tools import ENCODER_TOOLS, TOOLS

OPTIONS = {"tokenizer": "words", "order": 3, "k": 1, "min_count": 1}
TRAIN = OPTIONS | {"name": "new", "smoothing": "kneser-ney"}


@pytest.fixture
def ask(engine, users, signed_in, command, corpus):
    command("ngram", "train", "prose", corpus)
    client = signed_in(users.user)
    return lambda slug, model="prose", **fields: client.post(f"/lab/{slug}/", {"model": model, **fields})


def get_initial_values(tool):
    return {name: field.initial or "" for name, field in tool.base_fields.items()}


def upload(content=PROSE, name="my prose.txt"):
    return SimpleUploadedFile(name, content.encode())


def test_next_word_and_the_word_being_typed(ask):
    assert ask("predict", text="The cat is ").context["guesses"][0][0] == "bigger"
    assert [word for word, _ in ask("predict", text="She told her Conf").context["guesses"]] == [
        "confidant",
        "confident",
    ]
    assert "expects no word here that begins with “zz”" in ask("predict", text="zz").text


def test_probability_shows_the_ngram_behind_each_token(ask):
    response = ask("probability", text="The cat ran <b>")
    sentence = response.context["sentence"]
    assert [page_text.token.ngram for page_text in sentence.tokens][:4] == ["<s> The", "<s> The cat", "ran", "<unk>"]
    assert sentence.unknown == ["<", "b", ">"]
    assert math.log2(sentence.probability[0] * 10.0 ** sentence.probability[1]) == pytest.approx(-sentence.bits)


def test_ranking_and_spelling(ask):
    ranked = ask("ranking", candidates="cat The slept.\r\n\r\nThen the cat slept.").context["ranked"]
    assert (ranked[0].text, sum(sentence.share for sentence in ranked)) == ("Then the cat slept.", pytest.approx(1))
    assert (
        "so <del>confidant</del> <ins>confident</ins>? &lt;i&gt;"
        in ask("spelling", text="Why is he so confidant? <i>").text
    )


@pytest.mark.parametrize("slug", ["probability", "ranking", "perplexity"])
def test_an_unsmoothed_model_shows_infinity_and_the_unseen_ngram(ask, command, corpus, slug):
    command("ngram", "train", "mle", corpus, "--smoothing", "mle")
    page = ask(slug, "mle", text="The cat is smaller.", candidates="The cat is smaller.").text
    assert "∞" in page
    assert "“cat is smaller”" in page


def test_every_tool_answers_with_every_kind_of_model(ask, llm, command, corpus, tmp_path):
    command("ngram", "train", "letters", corpus, "--tokenizer", "characters")
    register("bert", "encoder", location=str(save_tiny_encoder(tmp_path / "bert")), published=True)
    for slug, tool in TOOLS.items():
        models = ["bert"] if tool in ENCODER_TOOLS else ["prose", "tiny", "letters"] if tool.kinds else []
        for model in models:
            response = ask(slug, model, **get_initial_values(tool))
            refused = (slug, model) == ("spelling", "letters")
            assert ("notice error" in response.text, response.status_code) == (refused, 200), (slug, response.text)
    assert ask("predict", "tiny", text="It is no").context["guesses"][0][0].lower().startswith("no")
    assert "not a kind of model" in ask("fill", text="[MASK]").text


def test_smoothing_on_a_pasted_corpus(ask):
    response = ask("smoothing", text=PROSE + "The dog slept there.", **OPTIONS)
    assert len(response.context["trials"]) == 12
    assert "<svg" in response.text
    assert "∞" in response.text


def test_limits_and_empty_fields(ask, llm):
    assert "at most 2000 characters" in ask("probability", text="a" * 2001).text
    assert "13 lines, and the limit is 12" in ask("ranking", candidates="a\n" * 13).text
    assert "up to 5,000 characters" in ask("perplexity", "tiny", text="a" * 5001).text
    assert "Fill in “Text”" in ask("probability", text=" ").text


def test_a_dead_engine_is_named(ask, settings):
    settings.ENGINE_URLS = []
    assert "No engine" in ask("predict", text="a").text


def test_an_unpublished_model_is_for_admins_only(ask, command, corpus, users, signed_in):
    command("ngram", "train", "secret", corpus, "--unpublished")
    assert "There is no model called" in ask("predict", "secret", text="").text
    assert "secret" not in signed_in(users.user).get("/lab/predict/").text
    assert "<option selected>secret" in signed_in(users.admin).get("/lab/?model=secret", follow=True).text
    for path in "train", "study", "measure", f"models/{LanguageModel.objects.get(name='prose').pk}/arpa":
        assert signed_in(users.annotator).get(f"/lab/{path}/").status_code == 403


def test_training_from_the_browser_then_exporting(users, signed_in, run_jobs):
    admin = signed_in(users.admin)
    started = admin.post("/lab/train/", TRAIN | {"uploads": [upload(), upload("Zebra.", "b.txt")]})
    [job] = run_jobs()
    model = job.made.get()
    assert (job.status, model.published, job.result["ngrams"]) == ("done", False, model.info["ngrams"])
    assert "3-grams" in admin.get(started.url).text
    exported = gzip.decompress(b"".join(admin.get(f"/lab/models/{model.pk}/arpa/").streaming_content))
    assert b"\t<s> Zebra .\n" in exported

    Job.objects.update(status="queued")  # as if the worker had died just before the end
    [again] = run_jobs()
    assert (again.result, LanguageModel.objects.count()) == (job.result, 1)


def test_bad_training_input_is_named(users, signed_in):
    admin = signed_in(users.admin)
    assert "Choose a text file or a dataset" in admin.post("/lab/train/", TRAIN).text
    assert "my prose.txt is empty" in admin.post("/lab/train/", TRAIN | {"uploads": upload("")}).text
    assert "cannot be a model" in admin.post("/lab/train/", TRAIN | {"name": "a b", "uploads": upload()}).text
    assert "cannot be a model" in admin.get("/lab/train/name/?name=a b").json()["problem"]
    assert admin.get("/lab/train/name/?name=ab").json() == {"problem": ""}
    for page, fields in ("train", TRAIN), ("study", OPTIONS):
        photo, latin = upload("\0", "my photo.png"), SimpleUploadedFile("old.txt", b"one\ncaf\xe9 two")
        assert "my photo.png is a binary file" in admin.post(f"/lab/{page}/", fields | {"uploads": photo}).text
        assert "not UTF-8 (line 2)" in admin.post(f"/lab/{page}/", fields | {"uploads": latin}).text
    assert not Job.objects.exists()


def test_measuring_compares_models_on_the_same_text(ask, llm, users, signed_in, run_jobs):
    admin = signed_in(users.admin)
    started = admin.post("/lab/measure/", {"models": ["tiny", "prose"], "uploads": upload("The cat slept.")})
    assert run_jobs()[0].status == "done"
    for url in started.url, llm.get_absolute_url():
        panel = admin.get(url).text.partition("On my prose.txt")[2]
        assert 0 < panel.index(">prose<") < panel.index(">tiny<")


def test_a_study_is_drawn_on_its_job_page(users, signed_in, run_jobs):
    admin = signed_in(users.admin)
    started = admin.post("/lab/study/", OPTIONS | {"uploads": upload()})
    assert run_jobs()[0].status == "done"
    assert "Entropy against order" in admin.get(started.url).text
