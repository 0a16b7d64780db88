"""Merged weights, loaded in plain transformers."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from inference.export import checkpoints
from tests.support.tiny import make_tiny_tokenizer, save_tiny_model
from tests.support.tuning import make_prompt, make_spec, train
from training.records import Record, Response


def test_a_merged_model_stops_at_its_end_of_turn_when_the_bases_eos_is_another_token(tmp_path):
    base = save_tiny_model(tmp_path / "base", eos_token_id=0, initializer_range=0.1)
    tokenizer = make_tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(base)
    options = {"epochs": 30, "learning_rate": 5e-3, "held_out": 0, "max_new_tokens": 1}
    tuned = train("sft", base, [Record(make_prompt("Ready?"), [Response("Yes.")])], tmp_path, **options)
    checkpoints.write_merged(make_spec(base, tuned.directory), tmp_path / "merged")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    inputs = tokenizer.apply_chat_template(make_prompt("Ready?"), add_generation_prompt=True, return_tensors="pt")
    [ids] = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(ids[inputs["input_ids"].shape[1] :]) == "Yes.<|im_end|>"
