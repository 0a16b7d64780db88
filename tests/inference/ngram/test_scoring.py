"""The fast ways to score a text give what the plain way gives."""

import sys
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference import ngram
from inference.ngram import scoring
from inference.ngram.compiled import compile_lookups
from inference.ngram.lines import encode_lines
from inference.ngram.tokenizing import UNKNOWN, tokenize
from tests.support.ngrams import as_text, corpora, generate_zipf_sentences

SPACES = [chr(point) for point in range(sys.maxunicode + 1) if chr(point).isspace()]
FRAGMENTS = ["a", "é", "行", "€", "\x01", "eightcha", "x" * 250, "<s>", "</s>", "<unk>", "\0", "\n", " ", "\ud800"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(SPACES), max_size=30).map("".join)


@given(texts, texts)
def test_bytes_become_the_ids_that_the_tokenizer_gives(corpus, text):
    model, text = ngram.train("a\n" + corpus, order=1, tokenizer="whitespace"), corpus + text
    tokens = tokenize(text, "whitespace")
    expected = model.encode(tokens.words)[tokens.ids]
    ids, lengths = encode_lines(model.vocabulary.index, text.encode(errors="replace"))
    assert ids.tolist() == expected.tolist()
    assert lengths.tolist() == [len(tokens.words[i].encode()) for i in tokens.ids[expected == UNKNOWN]]


@pytest.mark.parametrize("kernels", ["", "off"])
@pytest.mark.parametrize(("order", "boundaries"), [(1, True), (4, True), (40, False)])
def test_a_long_text_scores_in_blocks_as_it_does_whole(monkeypatch, kernels, order, boundaries):
    sentences = generate_zipf_sentences(700)
    model = ngram.train(as_text(sentences[:600]), order=order, tokenizer="whitespace", boundaries=boundaries)
    text = as_text([*sentences, *generate_zipf_sentences(50, seed=1)] * 3)
    expected = scoring.evaluate_tokens(model, tokenize(text, "whitespace"))
    monkeypatch.setenv("WHETSTONE_KERNELS", kernels)
    for name in "SORTED_BLOCK", "COMPILED_BLOCK", "MIN_THREADED_CHARACTERS", "MIN_COMPILED_CHARACTERS":
        monkeypatch.setattr(scoring, name, 5000)
    for actual in ngram.evaluate(model, text), scoring.evaluate_tokens(model, tokenize(text, "whitespace")):
        assert asdict(actual) == pytest.approx(asdict(expected))


def test_compiled_lookups_equal_sorted_ones_across_buckets():
    random = np.random.default_rng(0)
    words = np.minimum(random.zipf(1.05, 150_000), random.integers(1, 200_000, 150_000))
    model = ngram.train(" ".join(map(str, words)), order=4, tokenizer="whitespace")
    assert len(model.tables[2].buckets) > 3
    ids = np.append(model.encode(map(str, [*words[:20_000], *random.permutation(words)[:20_000], 0])), 2)
    lookups = compile_lookups(model)
    assert len(lookups) == 3
    for actual, expected in zip(model.score_batch(ids, lookups), model.score_batch(ids), strict=True):
        assert np.array_equal(actual, expected)


@given(corpora, corpora)
def test_compiled_lookups_equal_sorted_ones_in_tiny_and_empty_tables(corpus, text):
    model, tokens = ngram.train(as_text(corpus), order=5, tokenizer="whitespace"), tokenize(as_text(text), "whitespace")
    ids = model.encode(tokens.words)[tokens.ids]
    assert np.array_equal(model.score(ids, compile_lookups(model)), model.score(ids))
