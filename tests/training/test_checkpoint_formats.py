"""Tuning checkpoints that are already quantized, and Qwen's vision-language models."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from inference.export.checkpoints import load_merged
from inference.llm import loading
from tests.support.tiny import make_tiny_tokenizer, save_tiny_model
from tests.support.tuning import compute_gradient, make_instructions, make_loop, make_spec, train


def rewrite_checkpoint(directory, tensors, quantization_config):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text()) | {"quantization_config": quantization_config}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def save_mxfp4_model(directory):
    save_tiny_model(directory, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16)
    tensors = load_file(directory / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120).byte()
    return rewrite_checkpoint(directory, tensors, {"quant_method": "mxfp4"})


def save_fp8_model(directory):
    tensors = load_file(save_tiny_model(directory, "qwen3", head_dim=16) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 0.001)
        tensors[name] = (tensors[name] * 1000).to(torch.float8_e4m3fn)
    return rewrite_checkpoint(directory, tensors, {"quant_method": "fp8", "weight_block_size": [32, 32]})


@pytest.mark.parametrize("save_model", [save_mxfp4_model, save_fp8_model])
def test_lora_and_qlora_train_every_layer_of_a_quantized_checkpoint(save_model, tmp_path, monkeypatch):
    # As on any machine with a CUDA build of torch.
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)
    model, losses = save_model(tmp_path / "model"), []
    for tuning in "lora", "qlora":
        loop, examples = make_loop("sft", model, make_instructions(4), tmp_path, tuning=tuning)
        measures, _ = compute_gradient(loop, examples)
        losses.append(measures["loss"])
        adapted = loop.method.student.adapted
        assert len(adapted) == (12 if save_model is save_mxfp4_model else 14)
        assert all(layer.down.grad.any() for layer in adapted.values())
    assert type(adapted["model.layers.0.self_attn.q_proj"].base).__name__ == "Linear4bit"
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_qwen_vision_model_is_served_and_tuned_as_its_text_model(family, tmp_path):
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 259, "eos_token_id": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text | {"bos_token_id": 1}, vision_config=vision)
    original = AutoModelForImageTextToText.from_config(config).eval()
    original.save_pretrained(tmp_path / "model")
    make_tiny_tokenizer().save_pretrained(tmp_path / "model")
    spec, ids = make_spec(tmp_path / "model"), torch.arange(40, 80)[None]
    assert loading.measure(spec.source).multimodal
    torch.testing.assert_close(loading.load_model(spec.source)(ids).logits, original(ids).logits, atol=1e-4, rtol=0)

    options = {"epochs": 1, "learning_rate": 1e-2, "held_out": 0, "max_new_tokens": 1}
    tuned = make_spec(tmp_path / "model", train("sft", spec, make_instructions(8), tmp_path, **options).directory)
    with_vision, text_only = (load_merged(tuned, keep_vision)(ids).logits for keep_vision in (True, False))
    torch.testing.assert_close(with_vision, text_only, atol=1e-4, rtol=0)
    assert not torch.allclose(with_vision, original(ids).logits, atol=1e-2)
