import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference import ngram
from inference.errors import Refused, Unsupported
from inference.ngram.lexicon import Lexicon, compute_typo_cost
from inference.ngram.options import Options
from inference.ngram.spelling import SpellingCorrector
from inference.ngram.study import run_trials
from tests.support.ngrams import PROSE


@pytest.fixture(scope="module")
def speller():
    return SpellingCorrector(ngram.train(PROSE * 8))


def list_corrections(speller, text):
    results = speller.correct(text)
    assert all(text[c.start : c.stop] == c.typed for c in results)
    return {c.typed: c.suggestions[0][0] for c in results}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Why is he so confidant?", {"confidant": "confident"}),
        ("She told her confident a secret.", {"confident": "confidant"}),
        ("They took there dog to the park.", {"there": "their"}),
        ("😀 Teh cat is bigger then the dog.", {"Teh": "The", "then": "than"}),
        ("The waether was warm, and they went over there.", {"waether": "weather"}),
        ("Mr. Brown opened teh.txt at https://x.example/teh", {}),
        (PROSE, {}),
    ],
)
def test_corrections_depend_on_context(speller, text, expected):
    assert list_corrections(speller, text) == expected


@given(st.text(st.sampled_from("teh cat.'\n\ue000\u0301İß<s>\0") | st.characters(), max_size=40))
def test_any_text_gets_ordered_corrections(speller, text):
    results = speller.correct(text)
    assert [c.start for c in results] == sorted(c.start for c in results)
    assert all(0 < p <= 1 for c in results for _, p in c.suggestions)


@given(st.text("abcé", min_size=2, max_size=8), st.data())
def test_every_single_slip_is_found(word, data):
    i, letter = data.draw(st.integers(0, len(word) - 2)), data.draw(st.sampled_from("abx"))
    head, (first, second), tail = word[:i], word[i : i + 2], word[i + 2 :]
    slips = {head + middle + tail for middle in (second, second + first, letter + second, first + letter + second)}
    lexicon = Lexicon([word])
    assert all(word in dict(lexicon.find_candidates(slip)) for slip in slips - {word})


def test_likely_slips_cost_less():
    assert (
        compute_typo_cost("seperate", "separate")
        < compute_typo_cost("batt", "bat")
        < compute_typo_cost("bar", "bat")
        < compute_typo_cost("bam", "bat")
    )


@pytest.mark.parametrize("options", [{"tokenizer": "characters"}, {"smoothing": "mle"}])
def test_models_that_cannot_correct_say_so(options):
    with pytest.raises(Unsupported):
        SpellingCorrector(ngram.train(PROSE, **options))


def test_a_study_equals_training_and_testing_each_model():
    lines = ["a b c", "a b d", "b c a"] * 3
    trials = list(run_trials("\n".join([*lines, "a b a z"]), Options(order=3, tokenizer="whitespace")))
    assert len(trials) == 12
    for trial in trials:
        model = ngram.train("\n".join(lines), order=trial.order, smoothing=trial.smoothing, tokenizer="whitespace")
        assert trial.entropy == ngram.evaluate(model, "a b a z").entropy
    bigram = next(trial for trial in trials if (trial.smoothing, trial.order) == ("witten-bell", 2))
    assert (bigram.top1, bigram.top3, bigram.guesses, bigram.oov_rate) == (0.5, 0.75, 4, 0.2)
    with pytest.raises(Refused, match="two sentences"):
        list(run_trials("Only one.", Options()))
