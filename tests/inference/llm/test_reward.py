import math

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
)

from inference.errors import Refused
from inference.llm import reward
from inference.protocol import Continuation, Describe, RewardRequest
from tests.support.tiny import save_tiny_model
from tests.support.tuning import ANIMALS, VERBS, make_preferences, make_prompt, make_spec, train
from training.records import is_held_out

RECORDS = make_preferences(32)


def save_encoder(directory, architecture):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", ".", "!", "?", *ANIMALS, *VERBS]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(directory)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, vocab_size=len(words), intermediate_size=32, hidden_dim=32, **shape)
    AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    return directory


def score_texts(backend, spec, context, *texts):
    return backend.rate(RewardRequest(model=spec, items=[Continuation(context=context, text=text) for text in texts]))


@pytest.mark.parametrize(
    ("architecture", "tuning"),
    [("llama", "lora"), ("llama", "full"), ("bert", "lora"), ("bert", "full"), ("distilbert", "lora")],
)
def test_a_reward_model_scores_the_same_after_a_reload_and_in_plain_transformers(tmp_path, architecture, tuning):
    encoder = architecture != "llama"
    base = save_encoder(tmp_path / "m", architecture) if encoder else save_tiny_model(tmp_path / "m", pad_token_id=2)
    spec = make_spec(base, kind="encoder" if encoder else "causal")
    done = train("reward", spec, RECORDS, tmp_path, tuning=tuning, learning_rate=5e-3, epochs=4, held_out=0.25)
    assert done.result["losses"][0] == pytest.approx(math.log(2))
    after = done.result["held_out"]["after"]
    assert after["accuracy"] == 1

    tuned_spec = (
        make_spec(base, done.directory, "reward") if tuning == "lora" else make_spec(done.directory, kind="reward")
    )
    backend = reward.load(tuned_spec)
    held_out = [record for record in RECORDS if is_held_out(record, 0.25)]
    scores = [
        score_texts(backend, tuned_spec, record.context, *(r.text for r in record.responses)) for record in held_out
    ]
    assert sum(better - worse for worse, better in scores) / len(scores) == pytest.approx(after["margin"], rel=1e-3)

    plain = AutoModelForSequenceClassification.from_pretrained(done.directory, num_labels=1)
    tokenizer, record = AutoTokenizer.from_pretrained(base), held_out[0]
    if encoder:
        inputs = tokenizer(record.prompt, record.responses[0].text, return_tensors="pt")
    else:
        turns = [*record.context, {"role": "assistant", "content": record.responses[0].text}]
        inputs = tokenizer.apply_chat_template(turns, return_tensors="pt")
    assert plain(**inputs).logits.item() == pytest.approx(scores[0][0], abs=1e-4)


def test_adapters_share_a_base_and_keep_their_own_scores(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(reward, "ADAPTER_CACHE_SIZE", 2)
    runs = [
        train("reward", tiny_model, RECORDS[:8], tmp_path, epochs=1, learning_rate=rate) for rate in (1e-3, 3e-3, 1e-2)
    ]
    specs = [make_spec(tiny_model, run.directory, "reward") for run in runs]
    separate_scores = [score_texts(reward.load(spec), spec, make_prompt("Hi"), "yes!") for spec in specs]
    backend = reward.load(specs[0])
    assert len({score for [score] in separate_scores}) == 3
    assert [score_texts(backend, spec, make_prompt("Hi"), "yes!") for spec in specs * 2] == separate_scores * 2
    with pytest.raises(Refused, match="not a reward model"):
        score_texts(backend, make_spec(tiny_model, kind="reward"), "", "text")

    long, short = score_texts(backend, specs[0], make_prompt("Hi"), "word " * 1000, "yes!")
    assert math.isfinite(long) and [short] == pytest.approx(separate_scores[0], abs=1e-5)
    assert math.isfinite(score_texts(backend, specs[0], "", "")[0]) and score_texts(backend, specs[0], "") == []
    assert backend.describe(Describe(model=specs[0])).context_length == 2048
    assert reward.estimate_bytes(specs[0]) == pytest.approx(backend.memory_bytes, rel=0.05)
