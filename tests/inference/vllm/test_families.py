"""Each family's adapter on the CPU build of vLLM, against transformers. It takes minutes: set TEST_VLLM_FAMILIES=1.

That build cannot compute LoRA in a mixture of experts. For those families this checks that vLLM, with the options of a
GPU, has a layer for every weight of the adapter.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from inference.llm import adapters, loading
from inference.protocol import ModelSource
from inference.vllm.adapter_files import convert_adapter
from inference.vllm.footprint import measure_footprint
from inference.vllm.options import EXTENSION_DIRECTORY, build_lora_options
from inference.vllm.plan import LoraCapacity
from inference.vllm.process import ENVIRONMENT, format_options
from tests.support.families import FUSED
from tests.support.tiny import save_tiny_model

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TEST_VLLM_FAMILIES"), reason="TEST_VLLM_FAMILIES is not set"),
    pytest.mark.timeout(3600),
]
FAMILIES = FUSED | {
    "gemma4_text/k_eq_v": FUSED["gemma4_text/moe"] | {"enable_moe_block": False, "num_experts": None},
    "granitemoehybrid/dense": FUSED["granitemoehybrid"] | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "lfm2": FUSED["lfm2"] | {"conv_dim": 128, "block_dim": 128},  # vLLM reads these, which published configs have.
}
EXPECTED_FAILURES = {
    "lfm2": pytest.mark.xfail(reason="vLLM's CPU build and transformers already differ without an adapter"),
}
PROMPT = list(range(40, 100, 2))
SERVER_OPTIONS = {"--dtype": "bfloat16", "--enforce-eager": True, "--max-model-len": 64, "--max-num-seqs": 2}


def get_settings(name):
    """Return the family's settings, with heads that are large enough for vLLM's kernels."""
    settings = FAMILIES[name] | {"hidden_size": 128, "head_dim": 32, "vocab_size": 320, "initializer_range": 0.05}
    larger = {"global_head_dim": 64, "vocab_size_per_layer_input": 320, "mamba_n_heads": 8}
    larger |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    settings |= {key: value for key, value in larger.items() if key in settings}
    if name == "phi3":  # Its LongRoPE factors are for smaller heads.
        del settings["rope_parameters"]
    return settings


@torch.no_grad()
def score_prompt(model):
    return model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]


def prepare_case(directory, name):
    """Return the case for `vllm_offline`, and transformers' log-probabilities without and with the adapter."""
    source = ModelSource(location=str(save_tiny_model(directory / "base", name.split("/")[0], **get_settings(name))))
    model, footprint = loading.load_model(source), measure_footprint(source)
    factors = {
        layer: (torch.randn(*stack, 8, inputs) * 0.1, torch.randn(*stack, outputs, 8) * 0.1)
        for layer, (*stack, outputs, inputs) in adapters.get_adaptable_shapes(model).items()
        if re.search(r"\.\d+\.", layer)
    }
    adapters.write(directory / "adapter", factors, source)
    base_logprobs = score_prompt(model)
    adapters.merge(model, adapters.Adapter("", factors))
    has_experts = bool(footprint.architecture.experts)
    options = SERVER_OPTIONS | {"--model": source.location}
    options |= build_lora_options(footprint, LoraCapacity(8, 1), on_gpu=has_experts)
    case = {
        "arguments": format_options(options),
        "adapter": str(convert_adapter(source, footprint.architecture, directory / "adapter")),
        "prompt": [] if has_experts else PROMPT,
        "output": str(directory / "result.json"),
    }
    return case, base_logprobs, score_prompt(model)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("families")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHETSTONE_HOME", str(directory))
        prepared = {name: prepare_case(directory / name.replace("/", "-"), name) for name in names}
    (directory / "cases.json").write_text(json.dumps([case for case, *_ in prepared.values()]))
    environment = ENVIRONMENT | {"PYTHONPATH": str(EXTENSION_DIRECTORY), "VLLM_CPU_KVCACHE_SPACE": "1"}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    script = Path(__file__).parents[2] / "support" / "vllm_offline.py"
    with (directory / "vllm.log").open("wb") as log:
        command = [os.environ["VLLM_PYTHON"], "-P", script, directory / "cases.json"]
        subprocess.run(command, env=os.environ | environment, stdout=log, stderr=log, check=True)
    return prepared


@pytest.mark.parametrize("name", [pytest.param(name, marks=EXPECTED_FAILURES.get(name, ())) for name in FAMILIES])
def test_vllm_applies_all_of_the_adapter(results, name):
    case, base_logprobs, expected = results[name]
    result = json.loads(Path(case["output"]).read_text())
    assert "refusal" not in result
    if case["prompt"]:
        error = (torch.tensor(result["logprobs"]) - expected).abs().mean()
        assert error < 0.05 * (base_logprobs - expected).abs().mean()
