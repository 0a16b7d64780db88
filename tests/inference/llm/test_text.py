import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from inference.llm.detokenizer import Detokenizer
from inference.protocol import Token
from inference.stops import StopFilter
from tests.support.tiny import make_tiny_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return make_tiny_tokenizer()


@given(st.text(), st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_characters_split_across_tokens_arrive_whole(tokenizer, before, text):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(before + "."))
    assert [chunk for chunk in map(detokenizer.add, tokenizer.encode(text)) if chunk] == list(text)


def test_text_goes_on_after_a_long_run_of_bytes_that_are_no_character(tokenizer):
    detokenizer, stray = Detokenizer(tokenizer, []), tokenizer.encode("é")[1]
    for length in range(60, 70):
        assert "".join(map(detokenizer.add, [stray] * length + tokenizer.encode("€a"))).lstrip("\ufffd") == "€a"


def test_sentencepiece_keeps_its_spaces_and_bytes():
    chunks = ["▁Hello", "▁world", "<0xE2>", "<0x82>", "<0xAC>", "!"]
    core = Tokenizer(models.BPE({chunk: i for i, chunk in enumerate(chunks)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer, ids = PreTrainedTokenizerFast(tokenizer_object=core), [0, 1, 2, 3, 4, 2, 3, 4, 5, 1]
    assert "".join(map(Detokenizer(tokenizer, []).add, ids)) == "Hello world€€! world"
    assert "".join(map(Detokenizer(tokenizer, [5]).add, ids)) == " Hello world€€! world"
    assert "".join(map(Detokenizer(tokenizer, [2, 3, 4, 2, 3, 4]).add, ids[2:])) == "€€! world"


@settings(max_examples=300)
@given(st.lists(st.text("abc", max_size=3), max_size=10), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_shown_and_nothing_else_is_lost(chunks, stops):
    stop_filter, emitted, text = StopFilter(tuple(stops)), [], ""
    for chunk in chunks:
        text += chunk
        emitted += stop_filter.add(Token(chunk, 0.0))
        if stop_filter.stopped:
            break
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    assert "".join(token.text for token in emitted + stop_filter.flush()) == text[:end]
