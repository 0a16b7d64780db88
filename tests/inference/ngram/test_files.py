"""Stored models and ARPA files."""

import gzip
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference import ngram
from inference.errors import Refused
from inference.ngram import arpa
from inference.ngram.options import SMOOTHINGS
from inference.ngram.vocabulary import WordIndex
from inference.textfiles import check_text, decode_text
from tests.support.ngrams import PROSE, as_text, generate_zipf_sentences
from tests.support.requirements import require_module

SENTENCES = generate_zipf_sentences(660)
TEXT, HELD_OUT = as_text(SENTENCES[:600]), as_text([*SENTENCES[600:], *generate_zipf_sentences(20, seed=1)])
ARPA = """Written by some toolkit

\\data\\
ngram 1=5
ngram 2=2
ngram 3=2

\\1-grams:
-99\t<s>\t-0.5
-0.6\t</s>
-0.5\ta\t-0.25
-0.7 b -0.125
-0.9\tc

\\2-grams:
-0.2\ta b\t-0.0625
-0.1\t<s> a

\\3-grams:
-0.05\t<s> a b
-0.03\tb a c

\\end\\
"""


def compute_log10_probabilities(model, text):
    return [token.logprob / math.log(10) for token in ngram.explain(model, text)]


def read(tmp_path, content):
    (tmp_path / "m.arpa").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ngram.read_arpa(tmp_path / "m.arpa")


def test_a_saved_model_is_mapped_and_scores_the_same(tmp_path):
    model = ngram.train(TEXT, order=4, tokenizer="whitespace")
    ngram.save(model, tmp_path)
    loaded = ngram.load(tmp_path)
    assert isinstance(loaded.tables[2].logprobs.base, np.memmap)
    ngram.save(ngram.train("another model"), tmp_path)
    assert (loaded.options, ngram.evaluate(loaded, HELD_OUT)) == (model.options, ngram.evaluate(model, HELD_OUT))


def test_a_model_in_the_first_format_opens(tmp_path):
    model = ngram.train(TEXT, tokenizer="whitespace")
    ngram.save(model, tmp_path)
    for file in tmp_path.glob("words.*.npy"):
        file.unlink()
    (tmp_path / "ngram.json").write_text((tmp_path / "ngram.json").read_text().replace('"format": 2', '"format": 1'))
    loaded = ngram.load(tmp_path)
    assert (loaded.words, ngram.evaluate(loaded, HELD_OUT)) == (model.words, ngram.evaluate(model, HELD_OUT))


@pytest.mark.parametrize("tokenizer", ["words", "whitespace", "characters"])
def test_scoring_does_not_read_the_vocabulary(tmp_path, tokenizer):
    model = ngram.train(PROSE, tokenizer=tokenizer)
    ngram.save(model, tmp_path)
    (tmp_path / "words.txt").write_text("spoilt")
    loaded, text = ngram.load(tmp_path), "The cat met a zebra."
    assert ngram.evaluate(loaded, text) == ngram.evaluate(model, text)
    with pytest.raises(Refused, match="damaged"):
        loaded.predict("The")


def test_the_hashes_in_stored_indexes_never_change():
    assert WordIndex.build(b"a\n" + b"ab" * 6 + b"\n" + b"abc" * 100).hashes.tolist() == [
        9268983500928224364,
        17354102187680918184,
        7672558063908342659,
    ]


def test_a_newer_or_damaged_model_is_refused(tmp_path):
    with pytest.raises(Refused, match="not an n-gram model"):
        ngram.load(tmp_path)
    ngram.save(ngram.train(PROSE), tmp_path)
    (tmp_path / "2.logprobs.npy").write_bytes((tmp_path / "2.logprobs.npy").read_bytes()[:-9])
    with pytest.raises(Refused, match="damaged"):
        ngram.load(tmp_path)
    (tmp_path / "ngram.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(Refused, match="format 3"):
        ngram.load(tmp_path)


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize(
    ("tokenizer", "order"), [("words", 3), ("characters", 4), ("whitespace", 1), ("whitespace", 30)]
)
def test_export_and_import_lose_nothing(tmp_path, monkeypatch, smoothing, tokenizer, order):
    monkeypatch.setattr(arpa, "_BATCH", 100)
    model = ngram.train(PROSE + "\\end\\ a\u00a0b\tc <s>", order=order, smoothing=smoothing, tokenizer=tokenizer)
    ngram.write_arpa(model, tmp_path / "m.arpa.gz")
    assert b"\\data\\" in gzip.decompress((tmp_path / "m.arpa.gz").read_bytes())
    back = ngram.load(tmp_path / "m.arpa.gz")
    assert (back.options, back.ngrams, back.words) == (model.options, model.ngrams, model.words)
    assert compute_log10_probabilities(back, "The dog is so warm, Mr. Zed.") == compute_log10_probabilities(
        model, "The dog is so warm, Mr. Zed."
    )


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize("order", [2, 5])
def test_kenlm_loads_our_export_and_gives_the_same_scores(tmp_path, smoothing, order):
    kenlm = require_module("kenlm")
    model = ngram.train(TEXT, order=order, smoothing=smoothing, tokenizer="whitespace")
    ngram.write_arpa(model, tmp_path / "m.arpa")
    peer = kenlm.Model(str(tmp_path / "m.arpa"))
    kenlm_model = [score for line in HELD_OUT.split("\n") for score in peer.full_scores(line)]
    expected = [logprob if logprob > -99 else -math.inf for logprob, _, _ in kenlm_model]
    assert compute_log10_probabilities(model, HELD_OUT) == pytest.approx(expected, abs=1e-5)
    if smoothing != "add-k":
        assert [token.order for token in ngram.explain(model, HELD_OUT)] == [length for _, length, _ in kenlm_model]


@pytest.mark.parametrize("saved", [ARPA, "\ufeff" + ARPA.replace("\n", " \r\n"), gzip.compress(ARPA.strip().encode())])
def test_backing_off_by_hand(tmp_path, saved):
    model = read(tmp_path, saved)
    assert compute_log10_probabilities(model, "a b c") == pytest.approx([-0.1, -0.05, -0.0625 - 0.125 - 0.9, -0.6])
    # The file lacks "b a", the context of "b a c", as pruned files do.
    assert compute_log10_probabilities(model, "b a c") == pytest.approx([-0.5 - 0.7, -0.125 - 0.5, -0.03, -0.6])
    assert compute_log10_probabilities(model, "zebra")[0] == pytest.approx(-100.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.2\ta b", "x.2\ta b", "line 16: the log-probability is not a number"),
        ("-0.2\ta b", "nan\ta b", "line 16: the log-probability is not a number"),
        ("-0.2\ta b", "0.2\ta b", "line 16: the log-probability is above 0"),
        ("-0.0625", "oops", "line 16: the back-off weight is not a number"),
        ("\tb a c", "\tb a", "line 21: expected a log-probability and a 3-gram"),
        ("\tb a c", "\tb a d", "line 21: a word is not among the 1-grams"),
        ("\tb a c", "\t<s> a b", "line 21: this n-gram is listed twice"),
        ("\tc\n", "\ta\n", "line 21: a word is not among"),
        ("ngram 2=2", "ngram 2=3", "line 15: the header declares 3 but 2 follow"),
        ("ngram 2=2", "ngram two", "line 5: expected “ngram 2=COUNT”"),
        ("\\2-grams:", "\\3-grams:", r"line 15: expected \\2-grams:"),
        ("ngram 3=2\n", "", r"line 18: expected \\end\\"),
        ("\\end\\", "", "m.arpa is cut short"),
        ("\\data\\", "", "m.arpa is not an ARPA file"),
        ("toolkit", "\0", "m.arpa is a binary file"),
    ],
)
def test_a_broken_arpa_file_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(Refused, match=message):
        read(tmp_path, ARPA.replace(old, new))


def test_only_spaces_and_tabs_separate_the_fields_of_an_arpa_file(tmp_path):
    word = "\vx\u3000y\u00a0z\v\f\u2028"
    model = read(tmp_path, ARPA.replace("\tc\n", f"\t{word}\n").replace("b a c", f"b a {word}"))
    ngram.write_arpa(model, tmp_path / "again.arpa")
    for item in model, ngram.load(tmp_path / "again.arpa"):
        assert item.probability(word, ["b", "a"]) == pytest.approx(10**-0.03)


@pytest.mark.parametrize("entry", ["-inf\tword", "-1\t</s>"])
def test_an_arpa_file_with_no_possible_word_is_refused(tmp_path, entry):
    with pytest.raises(Refused, match="gives no word a probability"):
        read(tmp_path, f"\\data\\\nngram 1=1\n\n\\1-grams:\n{entry}\n\n\\end\\\n")


@given(st.lists(st.sampled_from([b"\xef\xbb\xbf", b"\n", b" ", b"a", b"\xc3", b"\xa9"]), max_size=8))
def test_a_text_is_judged_alike_whole_and_in_chunks(chunks):
    def run_check(check, data):
        try:
            check(data, "f")
        except Refused as error:
            return str(error)

    assert run_check(check_text, chunks) == run_check(decode_text, b"".join(chunks))


def test_a_cut_gzip_file_is_named(tmp_path):
    with pytest.raises(Refused, match=r"m\.arpa is a damaged or incomplete gzip"):
        read(tmp_path, gzip.compress(ARPA.encode())[:-20])


def test_the_library_loads_nothing_heavy(tmp_path):
    code = f"""
import sys
from inference import ngram
import inference.ngram.options
assert "numpy" not in sys.modules
ngram.write_arpa(ngram.train("a b c " * 300_000), {str(tmp_path / "m.arpa")!r})
assert ngram.load({str(tmp_path / "m.arpa")!r}).predict("a")[0][0] == "b"
assert not {{"django", "torch", "pandas"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
