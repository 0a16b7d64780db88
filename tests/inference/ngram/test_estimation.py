import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference import ngram
from inference.errors import Refused
from inference.ngram import counting
from inference.ngram import model as model_module
from inference.ngram.arrays import sort_keys
from inference.ngram.options import SMOOTHINGS
from inference.ngram.table import NgramTable
from inference.protocol import Sampling
from inference.sampling import Sampler, make_rng
from tests.support.ngrams import PROSE, as_text, build_reference_model, corpora, generate_zipf_sentences

contexts = st.lists(st.sampled_from("abcdez"), max_size=5)


def test_add_one_unigrams_by_hand():
    vocabulary = ["awesome", "great", "sounds", "that"]
    options = {"order": 1, "smoothing": "add-k", "boundaries": False, "unknown": False}
    model = ngram.train("that sounds great", vocabulary=vocabulary, **options)
    assert [model.probability(word) for word in vocabulary] == pytest.approx([1 / 7, 2 / 7, 2 / 7, 2 / 7])
    result = ngram.evaluate(model, "that awesome")
    assert (result.tokens, result.perplexity) == (2, pytest.approx(7 / math.sqrt(2)))


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@given(corpora, st.integers(1, 5), contexts, st.sampled_from([0.01, 1, 3]))
def test_agrees_with_the_plain_reference(smoothing, sentences, order, context, k):
    model = ngram.train(as_text(sentences), order=order, smoothing=smoothing, k=k, tokenizer="whitespace")
    expected = build_reference_model(sentences, order, smoothing, k)
    for word in [*"abcdez", "</s>"]:
        assert model.probability(word, ["<s>", *context]) == pytest.approx(expected(word, ("<s>", *context)), rel=1e-5)
    sentence = ("<s>", *context, "a", "</s>")
    scored = [math.exp(token.logprob) for token in ngram.explain(model, " ".join(sentence[1:-1]))]
    assert scored == pytest.approx([expected(w, sentence[:i]) for i, w in enumerate(sentence) if i], rel=1e-5)


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@given(corpora, st.integers(1, 5), contexts, st.booleans(), st.booleans(), st.booleans())
def test_every_distribution_sums_to_one(smoothing, sentences, order, context, from_start, boundaries, prune):
    options = {"order": order, "boundaries": boundaries, "unknown": prune, "min_count": 1 + prune}
    model = ngram.train(as_text([*sentences, "aa"]), smoothing=smoothing, tokenizer="whitespace", **options)
    history = model.encode(["<s>"] * from_start + context).tolist()
    assert (10.0 ** model.distribution(history)).sum() == pytest.approx(1, abs=1e-5)


def test_many_blocks_and_batches_give_the_reference_too(monkeypatch):
    monkeypatch.setattr(counting, "BLOCK", 300)
    monkeypatch.setattr(model_module, "SMALL_BATCH", 10)
    monkeypatch.setattr(model_module, "LARGE_BATCH", 100)
    *sentences, unseen = generate_zipf_sentences(1500)
    held_out = [*sentences[:40], unseen[::-1], *generate_zipf_sentences(40, seed=1)]
    model = ngram.train(as_text(sentences), order=4, tokenizer="whitespace")
    padded = [("<s>", *sentence, "</s>") for sentence in sentences]
    distinct = [len({s[i : i + n] for s in padded for i in range(len(s) - n + 1)}) for n in (1, 2, 3, 4)]
    assert model.ngrams == [distinct[0] + 1, *distinct[1:]]
    expected = build_reference_model(sentences, 4, "kneser-ney")
    bits = [-math.log2(expected(w, ("<s>", *s[:i]))) for s in held_out for i, w in enumerate([*s, "</s>"])]
    assert ngram.evaluate(model, as_text(held_out)).entropy == pytest.approx(np.mean(bits), rel=1e-6)


keys = st.builds(lambda high, low: high << 32 | low, st.integers(0, 6), st.sampled_from([0, 1, 5, 2**31, 2**32 - 1]))


@given(st.sets(keys), st.lists(keys))
def test_a_table_finds_keys_across_buckets(stored, queries):
    stored, queries = sorted(stored), sorted(queries)
    table = NgramTable.build(np.array(stored, np.int64), np.zeros(len(stored), np.float32), None)
    expected = [stored.index(key) if key in stored else None for key in queries]
    ranks, actual = table.find(np.array(queries, np.int64))
    assert [rank if here else None for rank, here in zip(ranks, actual, strict=True)] == expected
    assert [table.find_one(key) for key in queries] == expected
    assert table.get_keys().tolist() == stored


@given(st.lists(st.integers(0, 9) | st.integers(2**62, 2**63 - 1)))
def test_sorting_is_stable_whether_or_not_the_index_fits(values):
    ordered, order = sort_keys(np.array(values, np.int64))
    assert (ordered.tolist(), order.tolist()) == (sorted(values), sorted(range(len(values)), key=values.__getitem__))


def test_rare_words_become_the_unknown_word():
    model = ngram.train("a a a b b c d", order=1, smoothing="mle", min_count=2)
    assert model.words[3:] == ["a", "b"]
    assert model.probability("never-seen") == pytest.approx(2 / 8)


def test_an_unsmoothed_model_reports_infinity_and_names_the_ngram():
    model = ngram.train("the cat sat. the dog ran.", smoothing="mle")
    assert ngram.evaluate(model, "the cat sat.").perplexity == pytest.approx(2 ** (1 / 5))
    result = ngram.evaluate(model, "the dog ran. the cat ran.")
    assert (result.perplexity, result.bits_per_byte, result.unseen) == (math.inf, math.inf, "the cat ran")
    assert ngram.evaluate(model, "the dog ran. cat").unseen == "<s> cat"


def test_a_small_vocabulary_wins_on_perplexity_but_not_on_bits_per_byte():
    sentences = generate_zipf_sentences(1200)
    text, held_out = as_text(sentences[:1000]), as_text(sentences[1000:])
    models = (ngram.train(text, min_count=count, order=1, tokenizer="whitespace") for count in (1, 200))
    full, small = (ngram.evaluate(model, held_out) for model in models)
    assert small.perplexity < full.perplexity / 10
    assert small.bits_per_byte > full.bits_per_byte * 1.5


def test_bits_per_byte_by_hand():
    model = ngram.train("a b", order=1, smoothing="add-k", tokenizer="whitespace")  # a, b, </s>: 2/7; <unk>: 1/7
    result = ngram.evaluate(model, "a é")
    assert (result.tokens, result.oov, result.bytes) == (3, 1, 4)
    assert result.bits_per_byte == pytest.approx((math.log2(7**3 / 4) + 8 * 3) / 4)
    assert result.perplexity_without_oov == pytest.approx(7 / 2)


def test_prediction_is_the_top_of_the_distribution():
    sentences = generate_zipf_sentences(800)
    model = ngram.train(as_text(sentences), tokenizer="whitespace")
    for sentence in sentences[:20]:
        everything = 10.0 ** model.distribution(model.encode(["<s>", *sentence[:2]]).tolist())[3:]
        predicted = [p for _, p in model.predict(" ".join(sentence[:2]), 7)]
        assert predicted == pytest.approx(sorted(everything, reverse=True)[:7], rel=1e-5)
    assert [word for word, _ in ngram.train(PROSE).predict("He is so", prefix="CONF")] == ["confident", "confidant"]


def test_the_order_that_supplied_each_token():
    model = ngram.train("a b c\nd b e", tokenizer="whitespace")
    assert [token.order for token in ngram.explain(model, "a b e c")] == [2, 3, 2, 1, 2]
    model = ngram.train("a b c\nd b e", tokenizer="whitespace", smoothing="add-k")
    assert [token.order for token in ngram.explain(model, "a b e")] == [2, 3, 0, 3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" \n\u00a0\n", {}, "corpus is empty"),
        ("", {"tokenizer": "characters"}, "corpus is empty"),
        ("a b", {"min_count": 2}, "minimum count of 2"),
        ("a b", {"order": 0}, "order must be"),
        ("a b", {"k": math.nan}, "k must be"),
        ("a b", {"smoothing": "katz"}, "no smoothing called katz"),
        ("a b", {"vocabulary": ["a"], "unknown": False}, "“b” is not in the vocabulary"),
    ],
)
def test_bad_input_is_named(text, options, message):
    with pytest.raises(Refused, match=message):
        ngram.train(text, **options)


@given(corpora, st.sampled_from(list(SMOOTHINGS)), st.sampled_from([0.5, 1]), st.integers(0, 2**32))
def test_sampling_follows_the_distribution(sentences, smoothing, temperature, seed):
    model = ngram.train(as_text(sentences), smoothing=smoothing, tokenizer="whitespace")
    logprobs, draws = model.distribution(model.history("a")), 600
    sampler = Sampler(Sampling(temperature=temperature), make_rng(seed))
    expected = 10.0 ** (logprobs / temperature)
    expected /= expected.sum()
    drawn = Counter(sampler.choose(logprobs * math.log(10)) for _ in range(draws))
    for word, p in enumerate(expected):
        assert abs(drawn[word] - draws * p) <= 5 * math.sqrt(draws * p * (1 - p)) + 2 * (p > 0)
