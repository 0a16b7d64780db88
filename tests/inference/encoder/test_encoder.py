import json

import pytest
import torch
import transformers

from inference.encoder.backend import load
from inference.encoder.queries import Embed, FillMask, Follows, Senses, Similarity
from inference.errors import ContextFull, Refused, Unsupported
from inference.protocol import Describe, ModelSource, ModelSpec
from tests.support.tiny_encoder import save_tiny_encoder


def make_spec(directory):
    return ModelSpec(name="bert", kind="encoder", source=ModelSource(location=str(directory)))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def run_query(model_directory):
    backend = load(make_spec(model_directory))
    return lambda query, **fields: getattr(backend, query.name)(query(model=make_spec(model_directory), **fields))


def run_transformers(directory, head, *texts, **options):
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(*texts, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, head).from_pretrained(directory)(**inputs, **options)


def test_masks_are_filled_as_transformers_fills_them(run_query, model_directory):
    expected = (
        run_transformers(model_directory, "BertForMaskedLM", "the [MASK] sat on a [MASK].")
        .logits[0, [2, 6]]
        .softmax(-1)
        .topk(3)
    )
    gaps = run_query(FillMask, text="The [MASK] sat on a [mask].", count=3)
    assert [p for gap in gaps for _, p in gap] == pytest.approx(expected.values.flatten().tolist(), abs=1e-5)
    assert gaps[1][0][0] == transformers.AutoTokenizer.from_pretrained(model_directory).decode(expected.indices[1, :1])


def test_next_sentence(run_query, model_directory):
    expected = run_transformers(
        model_directory, "BertForNextSentencePrediction", "the cat sat", "a dog"
    ).logits.softmax(-1)[0, 0]
    assert run_query(Follows, first="the cat sat", second="a dog") == pytest.approx(float(expected), abs=1e-5)


def test_a_spelt_control_token_stays_text(run_query):
    assert run_query(Follows, first="cat [SEP]", second="dog") == run_query(Follows, first="cat [ sep ]", second="dog")
    assert run_query(FillMask, text="[SEP] [MASK]") == run_query(FillMask, text="[ sep ] [MASK]")


def test_sentences_and_words_by_their_embeddings(run_query, model_directory):
    texts = ["the riverside bank", "a dog sat on the Riverside"]
    first, second = (run_transformers(model_directory, "BertModel", text, output_hidden_states=True) for text in texts)
    cosine = torch.cosine_similarity(first.last_hidden_state.mean(1), second.last_hidden_state.mean(1))
    assert run_query(Similarity, texts=texts)[0] == pytest.approx([1, float(cosine)], abs=1e-5)
    spans = (first, slice(2, 5)), (second, slice(6, 9))
    words = [sum(output.hidden_states[1:])[:, span].mean(1) for output, span in spans]
    assert run_query(Senses, texts=texts, word="riverside").cosines[1][0] == pytest.approx(
        float(torch.cosine_similarity(*words)), abs=1e-5
    )


def test_senses_are_one_point_at_the_input_and_keep_their_distances_later(run_query, model_directory):
    texts = ["the bank", "a dog sat on the Bank", "river bank cats"]
    first, *later = run_query(Senses, texts=texts, word="bank").layers
    assert torch.tensor(first).abs().max() < 1e-6
    outputs = [
        run_transformers(model_directory, "BertModel", text, output_hidden_states=True).hidden_states for text in texts
    ]
    for depth, points in enumerate(later, 1):  # Three points always lie in a plane.
        unit = torch.nn.functional.normalize(
            torch.stack([o[depth][0, i] for o, i in zip(outputs, (2, 6, 2), strict=True)])
        )
        assert torch.pdist(torch.tensor(points)).tolist() == pytest.approx(torch.pdist(unit).tolist(), abs=1e-4)
    assert run_query(Senses, texts=texts[:1], word="bank").layers == [[(0, 0)]] * 3


@pytest.mark.parametrize(("word", "text"), [("行", "我去银行。"), ("bank", "去bank了"), (".", "a cat.")])
def test_a_word_needs_no_spaces_around_it_where_the_script_has_none(run_query, word, text):
    assert run_query(Senses, texts=[text], word=word).cosines == [[pytest.approx(1)]]


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_embeddings_of_a_batch_are_those_of_each_text_as_its_checkpoint_pools_them(tmp_path, monkeypatch, pooling):
    monkeypatch.setattr("inference.encoder.backend.EMBED_CHUNK_CHARACTERS", 1000)
    spec, texts = make_spec(save_tiny_encoder(tmp_path)), ["cat", "a dog sat on the mat", "", "the river"] * 40
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": pooling == "cls"}))
    embeddings = load(spec).embed(Embed(model=spec, texts=texts))
    unbatched = [run_transformers(tmp_path, "BertModel", text).last_hidden_state[0] for text in texts[:4]]
    expected = torch.stack([hidden[0] if pooling == "cls" else hidden.mean(0) for hidden in unbatched] * 40)
    assert torch.allclose(torch.tensor(embeddings.vectors), torch.nn.functional.normalize(expected), atol=1e-5)
    assert embeddings.tokens == 40 * sum(map(len, unbatched))


def test_bad_questions_are_named(run_query):
    assert run_query(Describe).context_length == 40
    with pytest.raises(Refused, match=r"Write \[MASK\]"):
        run_query(FillMask, text="no gap")
    with pytest.raises(Refused, match="“river” does not occur in “riverside”"):
        run_query(Senses, texts=["riverside"], word="river")
    with pytest.raises(ContextFull, match="52 tokens"):
        run_query(Similarity, texts=["cat " * 50])
    with pytest.raises(ContextFull, match="8,000,000 characters"):
        run_query(Embed, texts=["a", "cat " * 2_000_000])


@pytest.mark.parametrize(("head", "fills"), [("BertModel", False), ("BertForMaskedLM", True)])
def test_a_head_that_the_checkpoint_lacks_never_answers(tmp_path, head, fills):
    spec = make_spec(save_tiny_encoder(tmp_path, head))
    backend = load(spec)
    assert backend.similarity(Similarity(model=spec, texts=["cat"])) == [[pytest.approx(1)]]
    with pytest.raises(Unsupported, match="no next-sentence head"):
        backend.follows(Follows(model=spec, first="a", second="a"))
    if fills:
        assert len(backend.fill_mask(FillMask(model=spec, text="[MASK]"))[0]) == 5
    else:
        with pytest.raises(Unsupported, match="no head for masked words"):
            backend.fill_mask(FillMask(model=spec, text="[MASK]"))
