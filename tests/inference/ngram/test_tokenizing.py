import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference import ngram
from inference.errors import Refused
from inference.ngram import tokenizing
from inference.ngram.options import TOKENIZERS
from inference.ngram.starter import load_python_docs
from inference.ngram.tokenizing import get_open_sentence, locate_tokens, normalize, tokenize

texts = st.lists(
    st.sampled_from(["a", "B", ".", '"', " ", "\n", "\n\n", "<s>", "<space>", "<unk>", "\u00a0", "\0"])
    | st.text(max_size=3)
).map("".join)


def split_sentences(text, tokenizer="words"):
    return [" ".join(sentence) for sentence in tokenize(text, tokenizer).to_sentences()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It was a\nwrapped line. Next\n\nHeading", ["It was a wrapped line .", "Next", "Heading"]),
        ("Mr. J. Smith paid $1,000.50, e.g. by card.", ["Mr. J. Smith paid $ 1,000.50 , e.g. by card ."]),
        ('"Why?" he asked. "Don’t!" So did I. Fine', ["“ Why ? ” he asked .", "“ Don't ! ”", "So did I .", "Fine"]),
        ("all lower. case (well-known)... here", ["all lower .", "case ( well-known ) ... here"]),
        ("Он ушёл. «Куда?» Никто не знает.", ["Он ушёл .", "« Куда ? »", "Никто не знает ."]),
        ("यह किताब है। वह घर है।", ["यह किताब है ।", "वह घर है ।"]),
        ("هل أنت هنا؟ نعم، أنا هنا.", ["هل أنت هنا ؟", "نعم ، أنا هنا ."]),
        ("cafe\u0301 os.path <s>", ["café os.path < s >"]),
    ],
)
def test_words(text, expected):
    assert split_sentences(text) == expected


def test_whitespace_keeps_case_and_lines_and_a_spelt_boundary_stays_text():
    assert split_sentences("The  cat.\tsat\n \n<s> x </s>", "whitespace") == ["The cat. sat", "<\xa0s> x <\xa0/s>"]
    model = ngram.train("<s> x </s>", tokenizer="whitespace")
    assert ngram.generate(model, temperature=0) == "<s> x </s>"


def test_whitespace_splits_only_at_ascii_spaces_as_kenlm_does():
    text = "10\xa0km 東京\u3000駅 <s> <\xa0s>"
    assert tokenize(text, "whitespace").to_sentences() == [["10\xa0km", "東京\u3000駅", "<\xa0s>", "<\xa0s>"]]
    result = ngram.evaluate(ngram.train(text, tokenizer="whitespace"), "10\xa0km")
    assert (result.tokens, result.oov) == (2, 0)


def test_characters():
    assert split_sentences("a b\n\né😀", "characters") == ["a <space> b", "é 😀"]


@pytest.mark.parametrize(
    "sentence",
    ["“Well,” said Mr. Lee (a friend), “it's 50% off: $3.50!”", "¿Qué pasa, amigo?", "वह घर है।", "Wait—what... now?"],
)
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_generated_text_has_normal_spacing(sentence, tokenizer):
    assert ngram.generate(ngram.train(sentence, order=8, smoothing="mle", tokenizer=tokenizer)) == sentence


@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
@given(texts)
def test_arrow_and_python_cut_alike(tokenizer, text):
    expected = split_sentences(text, tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "MIN_ARROW_BYTES", 0)
        assert split_sentences(text, tokenizer) == expected


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@given(texts)
def test_tokens_cover_all_but_white_space(tokenizer, text):
    text = normalize(text, tokenizer)
    tokens = tokenize(text, tokenizer)
    words = [word for sentence in tokens.to_sentences() for word in sentence]
    covered = "".join(text[start:stop] for start, stop in locate_tokens(text, words, tokenizer))
    assert "".join(covered.split()) == "".join(text.split())
    assert len(set(tokens.words)) == len(tokens.words)


def test_the_unfinished_sentence():
    assert get_open_sentence("It ended. Then Mr. ", "words") == ["Then", "Mr."]
    assert get_open_sentence("It ended.", "words") == get_open_sentence("a b\n", "whitespace") == []
    assert get_open_sentence("one\nt ", "characters") == ["t", "<space>"]
    assert get_open_sentence("  ", "characters") == ["<space>", "<space>"]


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbfone\r\ntw\xc3\xb6\r\n", b"one\rtw\xc3\xb6\r", b"one\ntw\xc3\xb6\n"])
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    assert ngram.read_text(tmp_path / "a.txt") == "one\ntwö\n"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"\x89PNG\0\0", "a.txt is a binary file"),
        (b"ok\ncaf\xe9", r"a.txt .* not UTF-8 \(line 2\)"),
        (b" \n", "a.txt is empty"),
    ],
)
def test_unreadable_files_are_named(tmp_path, saved, message):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(Refused, match=message):
        ngram.read_text(tmp_path / "a.txt")


def test_the_starter_corpus_is_prose():
    text = load_python_docs()
    assert len(text.split()) > 20_000
    assert not any(mark in text for mark in ("::=", ">>>", "****", "====", "|"))
