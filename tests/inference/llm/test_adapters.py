import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from inference.errors import Refused
from inference.llm import adapters
from inference.protocol import ModelSource
from tests.support.tiny import save_tiny_model

IDS = torch.tensor([[5, 9, 77, 130, 21, 8]])
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 16}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, **EXPERTS},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, **EXPERTS},
    "gpt_oss": {"num_local_experts": 4, **EXPERTS},
}
TEXT = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "qwen3_5": (
        {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    ),
    "mistral3": ({"model_type": "mistral"}, {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}),
    "gemma3": ({}, {"num_hidden_layers": 1, "num_attention_heads": 2}),
}


def make_random_factors(model, rank=3):
    return {
        name: (torch.randn(*lead, rank, inputs) * 0.1, torch.randn(*lead, outputs, rank) * 0.1)
        for name, (*lead, outputs, inputs) in adapters.get_adaptable_shapes(model).items()
        if any(map(str.isdigit, name.split("."))) and "vis" not in name
    }


@torch.no_grad()
def compute_logits(model):
    return model.eval()(input_ids=IDS).logits


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_written_adapter_changes_a_model_alike_in_peft_applied_and_merged(tmp_path, family):
    base = save_tiny_model(tmp_path / "base", family, **FAMILIES[family])
    model = AutoModelForCausalLM.from_pretrained(base)
    plain, first, second = compute_logits(model), make_random_factors(model), make_random_factors(model, 2)
    assert any(down.ndim == 3 for down, _ in first.values()) == bool(FAMILIES[family])
    del first[next(iter(first))]  # Layers need not have the same rank.
    stacked = {name: adapters.stack(first.get(name), factors) for name, factors in second.items()}
    adapters.write(tmp_path / "adapter", stacked, ModelSource(location=str(base)))

    with adapters.apply_adapter(model, adapters.read(tmp_path / "adapter", adapters.get_adaptable_shapes(model))):
        tuned = compute_logits(model)
    assert (tuned - plain).abs().max() > 0.05 and compute_logits(model).equal(plain)
    assert_same(
        compute_logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")),
        tuned,
    )
    assert_same(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), tuned)
    for layers in first, second:
        adapters.merge(model, adapters.Adapter("", layers))
    assert_same(compute_logits(model), tuned)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_an_adapter_for_the_text_part_changes_the_checkpoints_own_class(tmp_path, family):
    text, vision = MULTIMODAL[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=VISION | vision)
    multimodal_model = transformers.AutoModelForImageTextToText.from_config(config)
    multimodal_model.save_pretrained(base := tmp_path / "base")
    text_only = AutoModelForCausalLM.from_config(config.text_config)
    adapters.write(tmp_path / "adapter", layers := make_random_factors(text_only), ModelSource(location=str(base)))

    assert adapters.read(tmp_path / "adapter", adapters.get_adaptable_shapes(text_only)).layers.keys() == layers.keys()
    with adapters.apply_adapter(
        multimodal_model, adapters.read(tmp_path / "adapter", adapters.get_adaptable_shapes(multimodal_model))
    ):
        tuned = compute_logits(multimodal_model)
    assert (tuned - compute_logits(multimodal_model)).abs().max() > 0.01
    assert_same(
        compute_logits(PeftModel.from_pretrained(type(multimodal_model).from_pretrained(base), tmp_path / "adapter")),
        tuned,
    )
    assert_same(compute_logits(type(multimodal_model).from_pretrained(tmp_path / "adapter")), tuned)
    if family == "qwen3_5":  # For this one, the automatic class is the text-only one.
        assert_same(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), tuned)


@pytest.mark.parametrize("targets", [["experts.gate_up_proj", "experts.down_proj"], ["experts.gate_up_proj"]])
def test_pefts_own_adapter_on_experts_is_read(tmp_path, targets):
    base = save_tiny_model(tmp_path / "base", "qwen3_moe", **FAMILIES["qwen3_moe"])
    config = LoraConfig(
        r=2, lora_alpha=5, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    peft_model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    peft_model.save_pretrained(tmp_path / "adapter")
    model = AutoModelForCausalLM.from_pretrained(base)
    adapters.merge(model, adapters.read(tmp_path / "adapter", adapters.get_adaptable_shapes(model)))
    assert_same(compute_logits(model), compute_logits(peft_model))


def test_an_adapter_for_other_shapes_or_with_damaged_weights_is_refused(tiny_model, tmp_path):
    model, base = AutoModelForCausalLM.from_pretrained(tiny_model), ModelSource(location=str(tiny_model))
    name, shapes = "model.layers.0.mlp.up_proj", adapters.get_adaptable_shapes(model)
    for layers, reason in [
        ({name: (torch.ones(2, 65), torch.ones(128, 2))}, "another base model"),
        ({"model.layers.7.mlp.up_proj": (torch.ones(2, 64), torch.ones(128, 2))}, "another base model"),
        ({name: (torch.ones(2, 64), torch.full((128, 2), torch.nan))}, "damaged"),
    ]:
        adapters.write(tmp_path, layers, base)
        with pytest.raises(Refused, match=reason):
            adapters.read(tmp_path, shapes)
