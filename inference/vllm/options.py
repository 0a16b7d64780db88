"""The command-line options and the environment of a vLLM server."""

import json
import os
from pathlib import Path

from inference import devices
from inference.llm import loading
from inference.protocol import ModelSpec
from inference.vllm import plan
from inference.vllm.footprint import Footprint

BASE_NAME = "base"
MAX_LOGPROBS = 1000
MAX_CPU_ADAPTERS = 32  # in vLLM's host memory; it reads the others from disk again
MAX_BATCHED_TOKENS = 2048  # Scoring holds the logits of this many tokens at once.
EXTENSION_DIRECTORY = Path(__file__).with_name("extension")
Options = dict[str, object]  # flag -> a value, a list of values, or True


def build_launch_settings(
    spec: ModelSpec, footprint: Footprint, placement: plan.Placement
) -> tuple[Options, dict[str, str]]:
    """Return the options and environment variables for `placement`, on the GPUs that have the most free memory now."""
    options: Options = {
        "--model": loading.locate(spec.source),
        "--served-model-name": BASE_NAME,
        "--dtype": spec.dtype or "auto",
        "--max-model-len": "auto",  # the model's own, or what the KV cache holds
        "--generation-config": "vllm",  # We send every sampling value ourselves.
        "--scheduling-policy": "priority",
        "--max-logprobs": MAX_LOGPROBS,
        "--structured-outputs-config": json.dumps({"backend": "guidance"}),
        "--disable-uvicorn-access-log": True,
    }
    if footprint.architecture.multimodal:
        options["--language-model-only"] = True
    if placement.lora.rank:
        options |= build_lora_options(footprint, placement.lora, on_gpu=placement.gpus > 0)
    device_options, environment = _allocate_devices(spec.name, placement)
    python_path = filter(None, [str(EXTENSION_DIRECTORY), os.environ.get("PYTHONPATH")])
    return options | device_options, environment | {"PYTHONPATH": os.pathsep.join(python_path)}


def build_lora_options(footprint: Footprint, lora: plan.LoraCapacity, on_gpu: bool) -> Options:
    options: Options = {
        "--enable-lora": True,
        "--max-lora-rank": lora.rank,
        "--max-loras": lora.slots,
        "--max-cpu-loras": MAX_CPU_ADAPTERS,
        "--worker-extension-cls": "whetstone_worker.WorkerExtension",
    }
    if not on_gpu:  # With LoRA on the output layer too, vLLM on a CPU dies when it scores in a batch.
        options["--lora-target-modules"] = list(footprint.lora_modules)
    elif footprint.architecture.experts:
        options["--enable-mixed-moe-lora-format"] = True  # PEFT's layout for stacked experts
    return options


def _allocate_devices(name: str, placement: plan.Placement) -> tuple[Options, dict[str, str]]:
    if not placement.gpus:
        max_sequences = placement.count_max_sequences(placement.target_bytes)
        return {"--max-num-seqs": max_sequences}, {"VLLM_CPU_KVCACHE_SPACE": str(placement.cache_bytes // plan.GB)}
    gpus, granted_bytes = plan.choose_gpus(name, placement, devices.list_gpus())
    options: Options = {
        "--tensor-parallel-size": len(gpus),
        "--gpu-memory-utilization": f"{granted_bytes / max(gpu.total_bytes for gpu in gpus):.3f}",
        "--max-num-batched-tokens": MAX_BATCHED_TOKENS,
        "--max-num-seqs": placement.count_max_sequences(granted_bytes),
    }
    if placement.fp8:
        options["--quantization"] = "fp8_per_tensor"
    visible = ",".join(gpu.uuid if gpu.is_mig else str(gpu.index) for gpu in gpus)
    return options, {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # nvidia-smi's order
