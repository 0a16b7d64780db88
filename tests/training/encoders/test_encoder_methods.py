import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from inference.encoder import backend
from inference.encoder.elmo import BiLm
from inference.encoder.queries import Embed, FillMask, Follows, Senses
from inference.errors import Refused, Unsupported
from tests.support import tuning
from tests.support.tiny_encoder import save_tiny_encoder
from training.config.estimate import MemoryPlan
from training.config.task import Checkpoint
from training.model.bert import train_wordpiece_tokenizer
from training.records import Record, Response
from training.run import session
from training.run.loop import TrainingLoop

SOUNDS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "bee": "hums"}
LARGE_BATCH_PLAN = MemoryPlan(micro_tokens=4096)


def make_stories(count=120):
    """An animal gives away its sound, and the sound its animal."""
    draw = random.Random(0)

    def make_sentence():
        animal = draw.choice(list(SOUNDS))
        return f"{draw.choice(['the', 'a', 'my'])} {animal} {SOUNDS[animal]} {draw.choice(['today', 'again'])}."

    return [Record([], [Response(" ".join(make_sentence() for _ in range(draw.randint(1, 3))))]) for _ in range(count)]


def run_query(finished, query, **fields):
    spec = tuning.make_spec(finished.directory, kind="encoder")
    return getattr(backend.load(spec), query.name)(query(model=spec, **fields))


def save_encoder(tmp_path, family):
    directory = save_tiny_encoder(tmp_path / "start")
    if family != "bert":
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(family, vocab_size=21, pad_token_id=0, **shape)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    return tuning.make_spec(directory, kind="encoder")


def make_encoder_loop(method, spec, records, directory, **options):
    loaded = session.load_method(tuning.make_task(method, spec, directory, **options), records)
    examples = [example for record in records for example in loaded.encode(record)]
    for number, example in enumerate(examples):
        example.number = number
    return TrainingLoop(loaded), examples


TEXTS = ["the cat sat. a dog sat on the mat", "river bank", "a dog. the cats sat on a mat", "the mat", "bank"]
RECORDS = [Record([], [Response(text)]) for text in TEXTS]


@pytest.mark.parametrize(
    ("family", "next_sentence"), [("bert", False), ("bert", True), ("roberta", False), ("distilbert", False)]
)
def test_the_loss_and_its_gradient_equal_transformers_on_the_same_masks(tmp_path, family, next_sentence):
    spec, records = save_encoder(tmp_path, family), RECORDS[::2][:2] * 2 if next_sentence else RECORDS
    options = {"next_sentence": next_sentence, "held_out": 0, "plan": MemoryPlan(micro_tokens=30)}
    loop, examples = make_encoder_loop("mlm", spec, records, tmp_path, **options)
    measures, gradient = tuning.compute_gradient(loop, examples)

    masked = loop.method.prepare(examples, 0)
    ids, attended, segments = torch.zeros(3, len(masked), max(e.size for e in masked), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, example in enumerate(masked):
        [sequence] = example.sequences
        ids[row, : example.size], attended[row, : example.size] = torch.tensor(sequence.ids), 1
        labels[row, sequence.reads] = torch.tensor(sequence.labels).long()
        segments[row, : example.size] = torch.tensor(example.extra["segments"])
    auto_class = transformers.AutoModelForPreTraining if next_sentence else transformers.AutoModelForMaskedLM
    reference = auto_class.from_pretrained(spec.source.location)
    pairs = {"token_type_ids": segments, "next_sentence_label": torch.tensor([e.extra["label"] for e in masked])}
    loss = reference(ids, attention_mask=attended, labels=labels, **pairs if next_sentence else {}).loss
    loss.backward()
    assert measures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = torch.cat([parameter.grad.flatten() for parameter in reference.parameters()])
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


def test_masks_and_pairs_have_berts_proportions(tmp_path):
    records = [Record([], [Response(f"{word} " * 19 + ". " + f"{word} " * 20)]) for word in ("cat", "dog")]
    loop, examples = make_encoder_loop(
        "mlm", None, records, tmp_path, from_scratch="tiny", next_sentence=True, held_out=0
    )
    tokenizer = loop.method.student.tokenizer
    masked = [example for step in range(400) for example in loop.method.prepare(examples, step)]
    input_ids = np.concatenate([e.sequences[0].ids[e.sequences[0].reads] for e in masked])
    hidden = np.concatenate([e.sequences[0].labels for e in masked])
    assert len(hidden) == 0.15 * 40 * len(masked)
    assert not set(hidden) & set(tokenizer.all_special_ids)
    assert ((input_ids == tokenizer.mask_token_id).mean(), (input_ids == hidden).mean()) == pytest.approx(
        (0.8, 0.1), abs=0.03
    )
    assert np.mean([e.extra["label"] for e in masked]) == pytest.approx(0.5, abs=0.06)
    for example in masked[:40]:
        ids = example.sequences[0].ids.copy()
        ids[example.sequences[0].reads] = example.sequences[0].labels
        assert (ids[1] != ids[-2]) == example.extra["label"]


@pytest.mark.parametrize("method", ["mlm", "elmo"])
@pytest.mark.parametrize("plan", [MemoryPlan("bfloat16", 4096), MemoryPlan(micro_tokens=20, checkpointing=True)])
def test_precision_micro_batches_and_checkpointing_do_not_change_the_gradient(tmp_path, method, plan):
    (first, exact), (second, actual) = (
        tuning.compute_gradient(
            *make_encoder_loop(method, None, make_stories(30), tmp_path, from_scratch="tiny", plan=candidate)
        )
        for candidate in (LARGE_BATCH_PLAN, plan)
    )
    tolerance = 0.05 if plan.precision == "bfloat16" else 1e-4
    assert second["loss"] == pytest.approx(first["loss"], rel=tolerance / 5)
    assert (actual - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize(("method", "options"), [("mlm", {"next_sentence": True}), ("elmo", {})])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, method, options):
    options |= {"from_scratch": "tiny", "epochs": 1, "batch_size": 8, "checkpoint_seconds": 0}
    task = tuning.make_task(method, None, tmp_path, **options)
    events = list(session.train(task, make_stories(30)))
    second = next(event.path for event in events if isinstance(event, Checkpoint) and event.step == 2)
    resumed = tuning.run_to_completion(
        session.train(replace(task, directory=tmp_path, resume=second), make_stories(30))
    )
    tuning.assert_same(events[-1], resumed)


def test_the_same_texts_give_the_same_vocabulary():
    texts = ["abc abd bcd bce cde cdf 银行 naïve"] * 2
    first, *others = (train_wordpiece_tokenizer(texts, 60) for _ in range(4))
    assert all(other.get_vocab() == first.get_vocab() for other in others)
    assert first.decode(first.encode("NAÏVE 银行")) == "[CLS] naïve 银 行 [SEP]"


def test_a_new_bert_learns_then_serves_loads_in_transformers_and_backs_a_reward_model(tmp_path):
    options = {"from_scratch": "tiny", "epochs": 12, "batch_size": 16, "next_sentence": True, "held_out": 0.2}
    finished = tuning.train("mlm", None, make_stories(), tmp_path, plan=LARGE_BATCH_PLAN, **options)
    assert finished.result["verdict"] == "better"
    assert "[MASK]" in finished.result["samples"][0]["prompt"]
    [[(word, probability), *_]] = run_query(finished, FillMask, text="the owl [MASK] today.")
    [expected] = transformers.pipeline("fill-mask", str(finished.directory))("the owl [MASK] today.", top_k=1)
    assert (word, probability) == (expected["token_str"], pytest.approx(expected["score"], abs=1e-4))
    assert word == "hoots"
    assert 0 < run_query(finished, Follows, first="a cat purrs.", second="a dog barks.") < 1
    spec = tuning.make_spec(finished.directory, kind="encoder")
    assert tuning.train("reward", spec, tuning.make_preferences(8), tmp_path, epochs=1).result["losses"]


def test_adapting_never_leaves_a_head_that_was_not_trained(tmp_path):
    spec = tuning.make_spec(save_tiny_encoder(tmp_path / "start", "BertModel"), kind="encoder")
    events = list(session.train(tuning.make_task("mlm", spec, tmp_path, held_out=0), RECORDS))
    assert any("no head for masked words" in getattr(event, "text", "") for event in events)
    assert run_query(events[-1], FillMask, text="[MASK]")
    with pytest.raises(Unsupported, match="no next-sentence head"):
        run_query(events[-1], Follows, first="a", second="a")


def test_what_cannot_be_trained_is_named(tmp_path):
    with pytest.raises(Refused, match="Only BERT has a next-sentence head"):
        tuning.train("mlm", save_encoder(tmp_path, "roberta"), RECORDS, tmp_path, next_sentence=True)
    with pytest.raises(Refused, match="at least two sentences"):
        tuning.train("mlm", None, RECORDS[3:], tmp_path, from_scratch="tiny", next_sentence=True, held_out=0)
    with pytest.raises(Refused, match="too little text"):
        tuning.train("elmo", None, RECORDS[3:], tmp_path)


def test_neither_direction_of_an_elmo_sees_the_word_that_it_predicts_or_another_text():
    model = BiLm(["<unk>", "<s>", "</s>", "a"], 16)
    left, right = model.compute_predictor_states([["a", "b", "c"]])
    other_left, other_right = (
        states[5:] for states in model.compute_predictor_states([["x"] * 5, ["a", "changed", "c"]])
    )
    assert torch.isclose(left, other_left, atol=1e-5).all(1).tolist() == [True, True, False]
    assert torch.isclose(right, other_right, atol=1e-5).all(1).tolist() == [False, True, True]


def test_a_new_elmo_learns_then_serves(tmp_path):
    options = {"from_scratch": "tiny", "epochs": 6, "batch_size": 16, "held_out": 0.2}
    finished = tuning.train("elmo", None, make_stories(), tmp_path, plan=LARGE_BATCH_PLAN, **options)
    assert finished.result["verdict"] == "better"
    gaps = run_query(finished, FillMask, text="The owl [MASK] today. My [MASK] barks again.")
    assert [guesses[0][0] for guesses in gaps] == ["hoots", "dog"]
    first, *later = run_query(finished, Senses, word="today", texts=["a cat purrs today", "Today 🐝 hums"]).layers
    assert np.abs(first).max() < 1e-5 < np.abs(later).max((1, 2)).min()
    cat, kitten, other = np.array(run_query(finished, Embed, texts=["a cat purrs", "my cat purrs", "zzz!"]).vectors)
    assert cat @ kitten > cat @ other
    with pytest.raises(Unsupported, match="no next-sentence head"):
        run_query(finished, Follows, first="a", second="a")
    (finished.directory / "vocab.txt").write_text("a\nb")
    with pytest.raises(Refused, match="damaged"):
        run_query(finished, Embed, texts=["a"])
