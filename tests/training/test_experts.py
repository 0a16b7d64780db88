"""Tuning a mixture of experts, and the text part of a multimodal checkpoint."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.inference.llm.test_adapters import MULTIMODAL, TEXT, VISION
from tests.support.tiny import make_tiny_tokenizer, save_tiny_model
from tests.support.tuning import compute_gradient, make_instructions, make_loop, make_spec
from training.model import experts

FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},  # transposed, with biases
}
IDS = torch.arange(5, 45)[None]


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_experts_gives_the_logits_that_peft_does(tmp_path, family):
    model = save_tiny_model(tmp_path / "m", family, **FAMILIES[family])
    loop, examples = make_loop("sft", model, make_instructions(4), tmp_path, lora_rank=3)
    student = loop.method.student
    compute_gradient(loop, examples)
    stacks = experts.list_stacked_parameters(student.model)
    assert len(stacks) == 4 and all(student.adapted[name].down.grad.any() for name in stacks)
    student.save(tmp_path / "adapter")
    plain = AutoModelForCausalLM.from_pretrained(model)
    with student.switch_to_reference():
        torch.testing.assert_close(student.model(IDS).logits, plain(IDS).logits)
    expected = PeftModel.from_pretrained(plain, tmp_path / "adapter")(IDS).logits
    torch.testing.assert_close(student.model(IDS).logits, expected, atol=1e-5, rtol=1e-4)

    second = make_loop("sft", make_spec(model, tmp_path / "adapter"), [], tmp_path)[0].method.student
    with second.switch_to_reference():
        torch.testing.assert_close(second.model(IDS).logits, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_qlora_holds_experts_in_four_bits_and_trains_them(tmp_path, family):
    model = save_tiny_model(tmp_path / "m", family, **FAMILIES[family])
    exact, rough = (
        make_loop("sft", model, make_instructions(4), tmp_path, tuning=tuning) for tuning in ("lora", "qlora")
    )
    (_, expected), (_, gradient) = compute_gradient(*exact), compute_gradient(*rough)
    assert 0 < (gradient - expected).norm() < 0.5 * expected.norm()
    quantized = rough[0].method.student.model
    for name in experts.list_stacked_parameters(quantized):
        path, _, part = name.rpartition(".")
        packed, _ = getattr(quantized.get_submodule(path), f"{part}_nf4")
        weight = quantized.get_parameter(name)
        assert packed.nbytes == weight.numel() / 2 and weight.untyped_storage().nbytes() == 1


@pytest.mark.parametrize("family", MULTIMODAL)
def test_tuning_the_text_part_changes_the_checkpoints_own_class(tmp_path, family):
    text, vision = MULTIMODAL[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=VISION | vision)
    multimodal_model = AutoModelForImageTextToText.from_config(config).eval()
    multimodal_model.save_pretrained(tmp_path / "m")
    make_tiny_tokenizer().save_pretrained(tmp_path / "m")
    loop, examples = make_loop("sft", tmp_path / "m", make_instructions(4), tmp_path)
    loop.run_step(examples, 0, rate=1e-2)
    student, before = loop.method.student, multimodal_model(input_ids=IDS).logits
    student.save(tmp_path / "adapter")
    after = PeftModel.from_pretrained(multimodal_model, tmp_path / "adapter")(input_ids=IDS).logits
    assert student.shares_prefixes and (after - before).abs().max() > 0.01
    torch.testing.assert_close(after, student.model(IDS).logits, atol=1e-4, rtol=1e-4)
