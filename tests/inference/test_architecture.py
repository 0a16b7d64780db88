import os
import subprocess
import sys
from dataclasses import asdict

import pytest
from transformers import AutoConfig

from inference.architecture import Architecture
from inference.errors import Refused
from inference.llm.loading import measure
from inference.protocol import ModelSource

QWEN3_30B = {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}


@pytest.fixture
def measure_architecture(tmp_path):
    def measure_config(model_type, **settings):
        AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").touch()
        return measure(ModelSource(location=str(tmp_path)))

    return measure_config


def test_a_mixture_of_experts_has_its_published_sizes(measure_architecture):
    architecture = measure_architecture("qwen3_moe", **QWEN3_30B)
    assert (round(architecture.parameters / 1e8), architecture.active_parameters // 10**8) == (305, 33)
    assert (architecture.experts, architecture.active_experts, architecture.inner, architecture.keys) == (
        128,
        8,
        8 * 768,
        512,
    )
    assert architecture.expert_lora_width == 48 * 128 * (2 * 2048 + 3 * 768)
    assert Architecture(**asdict(architecture)) == architecture


def test_gpt2_is_ungated_and_tied(measure_architecture):
    architecture = measure_architecture("gpt2")
    assert (architecture.parameters, architecture.inner, architecture.context, architecture.gated) == (
        124_439_808,
        3072,
        1024,
        False,
    )
    assert (
        architecture.tied
        and architecture.active_parameters == architecture.parameters
        and architecture.lora_width == 12 * 16 * 768
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "flags"),
    [
        ("bert", {}, {"encoder"}),
        (
            "electra",
            {"architectures": ["ElectraForSequenceClassification"], "num_labels": 1},
            {"encoder", "reward_head"},
        ),
        ("roberta", {"is_decoder": True}, set()),
        ("qwen3_5", {}, {"recurrent", "multimodal"}),
        ("gemma4", {}, {"multimodal"}),
        ("mistral3", {}, {"multimodal"}),
    ],
)
def test_kinds_of_model_are_told_apart(measure_architecture, model_type, settings, flags):
    architecture = measure_architecture(model_type, **settings)
    assert {
        name for name in ("encoder", "reward_head", "recurrent", "multimodal") if getattr(architecture, name)
    } == flags


def test_an_encoder_decoder_is_refused(measure_architecture):
    with pytest.raises(Refused, match="encoder-decoder"):
        measure_architecture("t5")


def test_the_description_needs_no_torch():
    code = "import sys, inference.architecture; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], env=os.environ).returncode == 0
