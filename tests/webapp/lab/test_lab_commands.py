import math

import pytest
from django.core.management import CommandError

from inference import ngram
from tests.support.ngrams import PROSE
from training.records import Record, Response, is_held_out
from webapp.catalog.actions import register
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.lab import actions
from webapp.storage import files


def test_train_then_perplexity_with_no_server(command, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfthat sounds\r\n\r\n")
    (tmp_path / "b.txt").write_text("great")
    options = "--order", 1, "--smoothing", "add-k", "--k", 2, "--tokenizer", "whitespace"
    assert command("ngram", "train", "m", tmp_path / "a.txt", tmp_path / "b.txt", *options)["ngrams"] == [6]
    (tmp_path / "test.txt").write_text("that rocks\n")
    result = command("perplexity", "m", tmp_path / "test.txt")
    bits = -math.log2(3 / 15 * 2 / 15 * 4 / 15)
    assert (result["tokens"], result["oov"]) == (3, 1)
    assert (result["entropy"], result["perplexity"]) == pytest.approx((bits / 3, 2 ** (bits / 3)))
    assert result["bits_per_byte"] == pytest.approx((bits + 48) / 11)


def test_an_unsmoothed_model_names_what_it_never_saw(command, corpus, tmp_path):
    command("ngram", "train", "m", corpus, "--smoothing", "mle")
    (tmp_path / "test.txt").write_text("The cat is smaller.")
    result = command("perplexity", "m", tmp_path / "test.txt")
    assert (float(result["perplexity"]), result["unseen"]) == (math.inf, "cat is smaller")


def test_export_and_study(command, corpus, tmp_path):
    counts = command("ngram", "train", "m", corpus)["ngrams"]
    command("ngram", "export", "m", tmp_path / "m.arpa.gz")
    assert ngram.load(tmp_path / "m.arpa.gz").ngrams == counts
    assert [(t["smoothing"], t["order"]) for t in command("ngram", "study", corpus, "--order", 2)][-1] == ("mle", 2)


def test_a_dataset_gives_only_the_best_answers_of_its_training_split(command, db):
    responses = [Response("good"), Response("worse", rank=1), Response("unfit", bad=True)]
    records = [Record([{"role": "user", "content": f"q{i}"}], responses) for i in range(40)]
    version = versions.freeze("talk", records)
    command("ngram", "train", "m", "--dataset", "talk")
    model = LanguageModel.objects.get()
    trained = {record.prompt for record in records if not is_held_out(record)}
    assert len(trained) < 40
    assert set(actions.open_ngram(model).words[3:]) == {"good", *trained}
    assert (list(model.versions.all()), model.published) == ([version], False)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "bad.txt is empty"),
        (b"PK\3\4\0\0", [], "bad.txt is a binary file"),
        (None, [], "no file at .*bad.txt"),
        (b"text", ["--order", "0"], "Invalid --order .* greater than or equal to 1"),
        (b"text", ["--min-count", "9"], "minimum count of 9"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(command, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    before = set(files.walk("models"))
    with pytest.raises(CommandError, match=message):
        command("ngram", "train", "m", tmp_path / "bad.txt", *options)
    assert (LanguageModel.objects.count(), set(files.walk("models"))) == (0, before)


def test_a_taken_name_keeps_its_model(command, corpus):
    command("ngram", "train", "m", corpus)
    with pytest.raises(CommandError, match="already a model called m"):
        command("ngram", "train", "m", corpus, "--order", 1)
    assert actions.open_ngram(LanguageModel.objects.get()).order == 3


def test_an_llm_is_measured_through_the_engine_in_pieces_as_in_one(command, llm, tmp_path, monkeypatch):
    (tmp_path / "test.txt").write_text(PROSE)
    full_result = command("perplexity", "tiny", tmp_path / "test.txt")
    assert full_result["tokens"] == len(PROSE)  # its tokens are bytes
    assert full_result["bits_per_byte"] == pytest.approx(full_result["entropy"]) == pytest.approx(8, abs=0.2)
    monkeypatch.setattr(actions, "CHUNK_CHARACTERS", 100)
    chunks = command("perplexity", "tiny", tmp_path / "test.txt")
    assert chunks["tokens"] == full_result["tokens"]
    assert chunks["entropy"] == pytest.approx(
        full_result["entropy"], rel=2e-3
    )  # Later pieces do not see the start token.
    assert llm.measurements.count() == 1


def test_a_model_that_gives_no_probabilities_says_so(command, corpus):
    register("bert", "encoder", location="/nowhere")
    with pytest.raises(CommandError, match="no perplexity"):
        command("perplexity", "bert", corpus)
