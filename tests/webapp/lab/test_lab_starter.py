"""The lab's pages with the real starter LLM, whose BOS token opens a chat turn and not a document."""

import math

import pytest
import torch
import transformers

from inference.llm.documents import find_document_start_id, get_lm_eval_start_id
from tests.support import tuning
from tests.support.requirements import require_model
from training.records import Record, Response
from training.run import session
from webapp.catalog.actions import register


@pytest.fixture
def ask(engine, users, signed_in):
    register("starter", "causal", location=str(require_model()), quantize="int8", published=True)
    client = signed_in(users.user)
    return lambda slug, **fields: client.post(f"/lab/{slug}/", {"model": "starter", **fields}).context


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(require_model())


@pytest.mark.parametrize(
    ("right", "wrong"), [("The cat is black.", "Cat the is black."), ("The weather is nice.", "Weather the is nice.")]
)
def test_ranking_prefers_english(ask, right, wrong):
    first, _ = ask("ranking", candidates=f"{wrong}\n{right}")["ranked"]
    assert (first.text, first.share) == (right, pytest.approx(1, abs=0.01))


def test_probability_and_perplexity_equal_transformers_after_the_separator(ask, tokenizer):
    text = "The cat is black."
    ids = torch.tensor([tokenizer.encode("<|endoftext|>" + text)])
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(require_model(), dtype=torch.float32)(
            ids, labels=ids
        ).loss
    entropy, tokens = loss.item() / math.log(2), ids.shape[1] - 1
    assert ask("probability", text=text)["sentence"].bits == pytest.approx(entropy * tokens, rel=0.03)
    result = ask("perplexity", text=text)["result"]
    assert (result.entropy, result.bits_per_byte) == pytest.approx((entropy, entropy * tokens / len(text)), rel=0.03)


@pytest.mark.parametrize(
    ("text", "among"),
    [
        ("Th", {"The", "This"}),
        ("I ", {"am", "have"}),
        ("Thank you very ", {"much"}),
        ("It is a beautif", {"beautiful"}),
    ],
)
def test_next_word_offers_whole_words_with_the_probability_pages_figures(ask, text, among):
    answer = ask("predict", text=text)
    assert among <= dict(answer["guesses"]).keys()
    assert all(word.replace("'", "").replace("’", "").isalpha() for word, _ in answer["guesses"])
    (word, probability), before = answer["guesses"][0], text.removesuffix(answer["prefix"])
    full_result = ask("probability", text=before + word)["sentence"].bits
    context = ask("probability", text=before)["sentence"].bits if before else 0
    assert full_result - context == pytest.approx(-math.log2(probability), abs=0.2)


def test_after_a_mark_a_suggestion_is_a_word_and_brings_its_space(ask):
    for text in "Well,", "That is all. Goodbye.":
        keys = ask("predict", text=text)["keys"]
        assert keys[0].insertion == f" {keys[0].word} "
        assert not any("<" in key.word for key in keys)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "I beleive that we should seperate them becuase it is wierd.",
            ["believe", "separate", "because", "weird"],
        ),
        ("I will recieve it tomorrow.", ["receive"]),
        ("She is taller then her brother.", ["than"]),
        ("Mrs. Okonkwo's lighthouse stood on a windswept promontory.", []),
    ],
)
def test_spelling(ask, text, expected):
    assert [correction.suggestions[0][0] for _, correction in ask("spelling", text=text)["parts"]] == expected


def test_pretraining_starts_a_document_as_scoring_does(tokenizer, tmp_path):
    records = [Record([], [Response("The cat is black.")])]
    method = session.load_method(tuning.make_task("pretrain", tuning.make_spec(require_model()), tmp_path), records)
    [example] = method.encode(records[0])
    assert tokenizer.decode(example.sequences[0].ids).startswith("<|endoftext|>The cat")


def test_which_token_starts_a_document():
    tokenizer = transformers.AutoTokenizer.from_pretrained(require_model())

    def start(find=find_document_start_id):
        return tokenizer.decode([find(tokenizer)])

    assert (start(), start(get_lm_eval_start_id)) == ("<|endoftext|>", "<|im_start|>")
    tokenizer.chat_template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    assert start() == "<|im_start|>"  # a real BOS, as in Llama
    tokenizer.bos_token = None
    assert (start(), start(get_lm_eval_start_id)) == ("<|endoftext|>", "<|im_end|>")  # none, as in Qwen
