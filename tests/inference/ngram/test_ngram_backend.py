import math
from collections import Counter

import pytest

from inference import ngram
from inference.errors import Unsupported
from inference.ngram.backend import NgramBackend, load
from inference.ngram.queries import Complete
from inference.protocol import Continuation, Describe, Generate, ModelSource, ModelSpec, Sampling, Score
from inference.streams import collect
from tests.support.ngrams import PROSE

SPEC = ModelSpec(name="m", kind="ngram", source=ModelSource(location="/m"))


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    ngram.save(ngram.train(PROSE), directory)
    return load(SPEC.model_copy(update={"source": ModelSource(location=str(directory))}))


def make_user_prompt(text):
    return [{"role": "user", "content": text}]


async def complete(backend, prompt, n=1, logprobs=None, **sampling):
    request = Generate(model=SPEC, prompt=prompt, n=n, logprobs=logprobs, sampling=Sampling(**sampling))
    return await collect(backend.generate(request))


async def test_a_text_is_continued_to_the_end_of_its_sentence(backend):
    [done] = await complete(backend, "She told", temperature=0)
    assert (done.text, done.finish.reason) == (" her confidant a secret.", "stop")
    assert (done.finish.prompt_tokens, done.finish.completion_tokens) == (2, 5)
    assert (await complete(backend, "She told ", temperature=0))[0].text == "her confidant a secret."


@pytest.mark.parametrize("message", ["", "Hello", "The dog", "a secret", "Why is he so confident?", "\0<s>😀"])
async def test_a_reply_is_never_empty_and_never_opens_with_a_mark(backend, message):
    for done in await complete(backend, make_user_prompt(message), n=6, seed=1, temperature=1):
        assert done.text[0] not in " ,.?”"
        assert done.finish.completion_tokens >= 30
        assert "<" not in done.text


async def test_a_sample_depends_on_the_seed_and_its_index_alone(backend):
    three, item = (
        await complete(backend, make_user_prompt("Hi"), n=3, seed=-4),
        await complete(backend, make_user_prompt("Hi"), seed=-4),
    )
    assert three[0].text == item[0].text
    assert len({done.text for done in three}) == 3


async def test_limits_and_stop_strings(backend):
    [done] = await complete(backend, "She told", temperature=0, max_tokens=2)
    assert (done.text, done.finish.reason) == (" her confidant", "length")
    [done] = await complete(backend, "She told", logprobs=0, temperature=0, stop=("ant a s", ". No"))
    assert (done.text, done.finish.reason) == (" her confid", "stop")
    assert [token.text for token in done.tokens] == [" her", " confid"]
    assert (await complete(backend, "She told", temperature=0, stop=(". No",)))[0].text == " her confidant a secret."


async def test_writing_scoring_and_predicting_agree(backend):
    [done] = await complete(backend, "She told", logprobs=2, temperature=0)
    [scored] = backend.score(Score(model=SPEC, items=[Continuation(context="She told", text=done.text)], logprobs=2))
    assert scored.tokens == done.tokens
    assert scored.greedy
    assert scored.logprob == pytest.approx(sum(token.logprob for token in done.tokens))
    [guess] = backend.complete(Complete(model=SPEC, text="She told ", prefix="", count=1)).guesses
    assert (" " + guess.word, math.log(guess.probability)) == pytest.approx(done.tokens[0].top[0], abs=1e-6)


def test_a_whole_text_scores_as_its_bits_per_byte(backend):
    text = "The  dog met a zebra.\nThen it slept \n"
    [scored] = backend.score(Score(model=SPEC, items=[Continuation(text=text)], logprobs=0))
    expected = ngram.evaluate(backend.model, text)
    assert "".join(token.text for token in scored.tokens) == text
    assert (scored.length, scored.unknown, scored.greedy) == (expected.tokens, 2, False)
    assert -scored.logprob / math.log(2) / len(text) == pytest.approx(expected.bits_per_byte)


async def test_describing_and_counting(backend):
    assert backend.describe(Describe(model=SPEC)).parameters == sum(backend.model.ngrams)
    assert (await complete(backend, make_user_prompt("Hello, you. Bye")))[0].finish.prompt_tokens == 5


async def test_written_sentences_follow_the_corpus():
    backend = NgramBackend(ngram.train("a x\n" * 3 + "b x", smoothing="mle", tokenizer="whitespace"))
    written = Counter(
        [done.text for seed in range(5) for done in await complete(backend, "", 64, temperature=1, seed=seed)]
    )
    assert written.keys() == {"a x", "b x"}
    assert written["a x"] / 320 == pytest.approx(0.75, abs=0.08)


async def test_a_model_with_no_way_on_still_answers():
    backend = NgramBackend(ngram.train("x a\ny a\nz a", smoothing="mle", min_count=2, tokenizer="whitespace"))
    assert (await complete(backend, make_user_prompt("?"), temperature=0))[0].text == "a"


async def test_a_format_that_it_cannot_keep_is_refused(backend):
    with pytest.raises(Unsupported, match="cannot write JSON"):
        await collect(backend.generate(Generate(model=SPEC, prompt="", response_format={"type": "json_object"})))


@pytest.mark.parametrize(
    ("text", "prefix", "insertion"),
    [
        ("Well,", "", " I "),
        ("Well, ", "", "I "),
        ("Well,", "i", "I "),
        ("Well, I see.", "", " Well "),
        ("", "", "Well "),
    ],
)
def test_a_suggestion_brings_the_spaces_that_it_needs(text, prefix, insertion):
    backend = NgramBackend(ngram.train("Well, I see. " * 3))
    assert backend.complete(Complete(model=SPEC, text=text, prefix=prefix)).guesses[0].insertion == insertion
