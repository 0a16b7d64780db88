"""What is planned for popular models on one card. Shapes are those of the published configs."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from transformers import AutoConfig

from inference.devices import Gpu
from inference.errors import Refused
from inference.protocol import ModelSource, ModelSpec
from inference.vllm.footprint import measure_footprint
from inference.vllm.options import build_launch_settings
from inference.vllm.plan import GB, LoraCapacity, plan_placement
from tests.support.vllm_parts import mock_gpus

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN35_EXPERTS = {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
# name -> model type, SIZES, further settings, and the GB of a checkpoint that is in MXFP4
MODELS = {
    "Llama-3.1-8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128256), {}, 0),
    "Llama-3.3-70B": ("llama", (8192, 28672, 80, 64, 8, 128, 128256), {}, 0),
    "Mistral-Small-24B": ("mistral", (5120, 32768, 40, 32, 8, 128, 131072), {}, 0),
    "Mixtral-8x7B": ("mixtral", (4096, 14336, 32, 32, 8, 128, 32000), {"num_local_experts": 8}, 0),
    "Qwen2.5-7B": ("qwen2", (3584, 18944, 28, 28, 4, 128, 152064), {}, 0),
    "Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8, 128, 151936), {"tie_word_embeddings": True}, 0),
    "Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8, 128, 151936), {}, 0),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4, 128, 151936), QWEN3_EXPERTS, 0),
    "Qwen3.5-9B": ("qwen3_5_text", (4096, 12288, 32, 16, 4, 256, 248320), {"linear_num_value_heads": 32}, 0),
    "Qwen3.5-27B": ("qwen3_5_text", (5120, 17408, 64, 24, 4, 256, 248320), {"linear_num_value_heads": 48}, 0),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", (2048, 512, 40, 16, 2, 256, 248320), QWEN35_EXPERTS, 0),
    "Gemma-3-27B": ("gemma3_text", (5376, 21504, 62, 32, 16, 128, 262208), {}, 0),
    "Phi-4": ("phi3", (5120, 17920, 40, 40, 10, 128, 100352), {}, 0),
    "gpt-oss-20b": ("gpt_oss", (2880, 2880, 24, 64, 8, 64, 201088), {"num_local_experts": 32}, 12.8),
    "gpt-oss-120b": ("gpt_oss", (2880, 2880, 36, 64, 8, 64, 201088), {"num_local_experts": 128}, 60.8),
}
CARD_MIB = {24: 24564, 48: 46068, 80: 81559}  # as nvidia-smi reports an RTX 4090, an L40S and an H100
# The precision on each card, both untuned and with an adapter of rank 16. "-" is refused.
EXPECTED = {
    "Llama-3.1-8B": "bf16 bf16 bf16",
    "Llama-3.3-70B": "- - -",
    "Mistral-Small-24B": "- fp8 bf16",
    "Mixtral-8x7B": "- - fp8",
    "Qwen2.5-7B": "bf16 bf16 bf16",
    "Qwen3-4B": "bf16 bf16 bf16",
    "Qwen3-32B": "- fp8 bf16",
    "Qwen3-30B-A3B": "- fp8 bf16",
    "Qwen3.5-9B": "bf16 bf16 bf16",
    "Qwen3.5-27B": "- fp8 bf16",
    "Qwen3.5-35B-A3B": "- fp8 bf16",
    "Gemma-3-27B": "- fp8 bf16",
    "Phi-4": "fp8 bf16 bf16",
    "gpt-oss-20b": "mxfp4 mxfp4 mxfp4",
    "gpt-oss-120b": "- - mxfp4",
}


@cache
def measure(name):
    model_type, sizes, settings, file_gb = MODELS[name]
    settings = dict(zip(SIZES.split(), sizes, strict=True)) | {"max_position_embeddings": 32768} | settings
    with tempfile.TemporaryDirectory() as directory:
        AutoConfig.for_model(model_type, **settings).save_pretrained(directory)
        Path(directory, "model.safetensors").touch()
        footprint = measure_footprint(ModelSource(location=directory))
    architecture = replace(footprint.architecture, quantization="mxfp4" if file_gb else "")
    return replace(footprint, architecture=architecture, file_bytes=int(file_gb * GB))


def make_spec(location="a/b", quantize="int8"):
    return ModelSpec(name="big", kind="causal", source=ModelSource(location=location), quantize=quantize)


def plan(name, card_gb, count=1, rank=0, quantize="int8"):
    gpus = [Gpu(i, "", "", CARD_MIB[card_gb] * 2**20, CARD_MIB[card_gb] * 2**20, "") for i in range(count)]
    return plan_placement(make_spec(quantize=quantize), measure(name), gpus, adapter_rank=rank)


def describe_plan(name, card_gb, rank):
    try:
        placement = plan(name, card_gb, rank=rank)
    except Refused:
        return "-"
    assert placement.lora.rank >= rank and placement.min_bytes <= placement.target_bytes < CARD_MIB[card_gb] * 2**20
    assert 4 <= placement.count_max_sequences(placement.min_bytes) <= 256
    return "fp8" if placement.fp8 else measure(name).architecture.quantization or "bf16"


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_on_each_card(name):
    for rank in 0, 16:
        assert " ".join(describe_plan(name, card_gb, rank) for card_gb in CARD_MIB) == EXPECTED[name]


def test_a_hybrid_model_gets_no_more_sequences_than_its_cache_has_state_blocks():
    placement = plan("Qwen3.5-27B", 80)
    block_bytes = 49 * GB / 1024  # vLLM's block holds the state of 16 of its 48 recurrent layers.
    assert placement.state_bytes == pytest.approx(3 * block_bytes, rel=0.03)
    assert 32 <= placement.count_max_sequences(placement.target_bytes) <= placement.cache_bytes / (3 * block_bytes)


def test_spare_adapter_slots_are_kept_only_where_they_are_cheap():
    assert plan("Llama-3.1-8B", 80).lora == LoraCapacity(64, 4)
    assert plan("Llama-3.1-8B", 24).lora.rank < 64
    assert plan("Qwen3-30B-A3B", 80).lora == LoraCapacity(0, 0)
    assert plan("Qwen3-30B-A3B", 80, rank=10).lora == LoraCapacity(16, 2)


def test_the_reserve_for_experts_counts_gate_ups_a_twice():
    expert_elements = 48 * 128 * 3 * (2048 + 768)  # A and B of gate, up and down
    assert measure("Qwen3-30B-A3B").lora_elements == pytest.approx(expert_elements, rel=0.03)


def test_a_model_gets_the_fewest_gpus_that_hold_it_unquantized():
    small = plan("Llama-3.1-8B", 80, count=4)
    assert small.gpus == 1 and small.total_bytes < 36 * GB  # Two fit on one card.
    assert small.cache_bytes / (128 * 1024) > 100_000  # tokens
    assert [(p.gpus, p.fp8) for p in (plan("Llama-3.3-70B", 80, 8), plan("Llama-3.3-70B", 48, 2))] == [
        (2, False),
        (2, True),
    ]
    with pytest.raises(Refused, match=r"big needs about 13\d GB"):
        plan("Llama-3.3-70B", 48, 2, quantize="none")


def test_the_options_follow_the_plan(monkeypatch, tmp_path, tiny_model):
    mock_gpus(monkeypatch, tmp_path, 47, total_gb=48)
    options, _ = build_launch_settings(make_spec(str(tiny_model)), measure("Qwen3-30B-A3B"), plan("Qwen3-30B-A3B", 48))
    assert (options["--quantization"], options["--max-num-seqs"]) == ("fp8_per_tensor", 256)
    assert "--enable-lora" not in options
