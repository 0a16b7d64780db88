import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from inference.llm.backend import estimate_bytes
from inference.llm.loading import load_model
from inference.llm.plan import LoadPlan
from inference.llm.runners.base import Segment
from inference.llm.runners.paged import PagedRunner, select_runner_class
from inference.protocol import ModelSource
from tests.inference.llm.helpers import compute_reference_logits, make_spec
from tests.support.tiny import save_tiny_model


def test_models_that_are_sized_at_once_leave_the_default_type_alone(tmp_path):
    spec = make_spec(save_tiny_model(tmp_path, dtype="bfloat16", num_hidden_layers=12))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            assert len(set(pool.map(estimate_bytes, [spec] * 4))) == 1
            assert torch.get_default_dtype() == torch.float32


TEXT = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"depth": 1, "num_heads": 1, "out_hidden_size": 32}


@pytest.mark.parametrize("family", ["qwen3_5", "mistral3", "gemma3"])
def test_the_text_part_of_a_multimodal_checkpoint_loads_saves_and_serves(tmp_path, family):
    config = AutoConfig.for_model(family, text_config=dict(TEXT), vision_config=dict(VISION))
    multimodal_model = AutoModelForImageTextToText.from_config(config).eval()
    multimodal_model.save_pretrained(tmp_path / "whole")
    text = load_model(ModelSource(location=str(tmp_path / "whole")))
    assert not any("vis" in name for name, _ in text.named_modules())
    text.save_pretrained(tmp_path / "text")
    for model in text, AutoModelForCausalLM.from_pretrained(tmp_path / "text"):
        torch.testing.assert_close(
            compute_reference_logits(model, [5, 6, 7]), compute_reference_logits(multimodal_model, [5, 6, 7])
        )
    plan = LoadPlan(make_spec(tmp_path / "whole"))
    served = torch.from_numpy(plan.build().forward([Segment([5, 6, 7], 0, [0], 3)]))
    assert plan.fused and torch.allclose(served, compute_reference_logits(multimodal_model, [5, 6, 7]), atol=1e-4)


def test_the_lookup_that_bitsandbytes_makes_on_import_asks_the_hub_for_nothing(monkeypatch):
    """It makes this call only on a CPU with AVX-512 BF16."""
    kernels = pytest.importorskip("kernels")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It asked for an address."))
    with pytest.raises(OSError, match=os.devnull):
        kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")


def test_a_float32_model_under_autocast_keeps_the_paged_cache(tmp_path):
    model = load_model(ModelSource(location=str(save_tiny_model(tmp_path))))
    with torch.autocast("cpu", torch.bfloat16):
        assert select_runner_class(model) is PagedRunner
