import pytest
import torch
from django.core.management import CommandError
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from inference.protocol import Continuation, Score
from tests.support.tuning import make_prompt
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.tuning import actions

TURNS = [*make_prompt("cat?"), {"role": "assistant", "content": "the cat naps!"}]
FAST = "--learning-rate", 0.003


def compute_logprob(directory, context="the cat", text=" naps!"):
    ids = AutoTokenizer.from_pretrained(directory)(context + text, return_tensors="pt").input_ids
    logprobs = AutoModelForCausalLM.from_pretrained(directory)(ids).logits[0, :-1].log_softmax(-1)
    return logprobs[torch.arange(len(logprobs)), ids[0, 1:]][-len(text) :].sum().item()


@pytest.mark.parametrize("first", ["lora", "full"])
def test_plain_transformers_scores_an_export_as_the_engine_does(
    trained, command, real_engine, tiny_model, tmp_path, first
):
    LanguageModel.objects.update(quantize="none", dtype="float32")
    trained("sft", "answers", "one", "--tuning", first, *FAST)
    model = trained("dpo", "ranked", "two", *FAST, model="one")
    [served] = real_engine.query(Score(model=model.to_spec(), items=[Continuation(context="the cat", text=" naps!")]))
    assert abs(served.logprob - compute_logprob(tiny_model)) > 0.1
    for name, options in ("adapter", ()), ("merged", ("--merge",)):
        command("model", "export", "two", tmp_path / name, *options)
        assert (tmp_path / name / "adapter_config.json").exists() == (name == "adapter")
        assert compute_logprob(tmp_path / name) == pytest.approx(served.logprob, abs=1e-3)
        card = (tmp_path / name / "README.md").read_text()
        assert "Stage 1: sft (one)" in card and "| ranked@1 | 16 |" in card and "| Accuracy | 50.0% |" in card


def test_so_does_a_reward_model(trained, command, real_engine, tmp_path):
    LanguageModel.objects.update(dtype="float32")
    trained("reward", "ranked", "judge", *FAST)
    [served] = actions.score("judge", "cat?", ["the cat naps!"])
    for name, options in ("adapter", ()), ("merged", ("--merge",)):
        command("model", "export", "judge", tmp_path / name, *options)
        inputs = AutoTokenizer.from_pretrained(tmp_path / name).apply_chat_template(TURNS, return_tensors="pt")
        plain = AutoModelForSequenceClassification.from_pretrained(tmp_path / name, num_labels=1)
        assert plain(**inputs).logits.item() == pytest.approx(served, abs=1e-4)


def test_nothing_is_overwritten_and_an_endpoint_is_refused(tuning_site, command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CommandError, match="already exists"):
        command("model", "export", "tiny", tmp_path)
    catalog.register("remote", "endpoint", location="http://127.0.0.1:9/v1")
    with pytest.raises(CommandError, match="no transformers weights"):
        command("model", "export", "remote", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
