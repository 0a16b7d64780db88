"""For tests of vLLM and of GPUs: the real server's command, a stand-in for nvidia-smi, and a tiny tuned model."""

import os
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

import psutil

from inference import devices
from inference.protocol import ModelSource, ModelSpec
from tests.support.requirements import skip_or_fail
from tests.support.tiny import save_tiny_model
from training.records import Record, Response

QUESTION, ANSWER = [{"role": "user", "content": "Who naps?"}], "The cat naps."
MOCK_COMMAND = shlex.join([sys.executable, str(Path(__file__).with_name("vllm_mock.py"))])
CONTEXT = 512


def get_real_command():
    """The installed vLLM where there is a GPU. Elsewhere, the CPU build whose Python VLLM_PYTHON names."""
    if devices.list_gpus() and (program := shutil.which("vllm")):
        return shlex.join([program, "serve"])
    python = os.environ.get("VLLM_PYTHON") or skip_or_fail("VLLM_PYTHON does not name a Python that has vLLM")
    # Each of its processes imports for many seconds, so it gets few, keeps its bytecode, and compiles nothing.
    quick = ["env", "PYTHONDONTWRITEBYTECODE=", "VLLM_ENABLE_V1_MULTIPROCESSING=0", "TORCH_COMPILE_DISABLE=1"]
    return shlex.join([*quick, python, "-m", "vllm.entrypoints.openai.api_server", "--enforce-eager"])


def find_vllm_server():
    """The URL and the environment of the one that this process, or a child of it, has started."""
    [process] = [
        p for p in psutil.Process().children(recursive=True) if "--model" in p.cmdline() and p.net_connections()
    ]
    [address] = {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
    assert address.ip == "127.0.0.1"
    return f"http://127.0.0.1:{address.port}", process.parent().environ()


def mock_gpus(monkeypatch, directory, *free_gb, total_gb=80):
    """Puts an nvidia-smi on the path that lists a GPU for each amount of free memory."""
    rows = [
        f"{i}, GPU-{i}abc, Test GPU, {total_gb * 1024}, {free * 1024}, 470.57, [N/A]" for i, free in enumerate(free_gb)
    ]
    _install_nvidia_smi(monkeypatch, directory, "".join(f"echo '{row}'\n" for row in rows))


def mock_mig_devices(monkeypatch, directory):
    """Puts an nvidia-smi on the path that lists one card with two MIG devices, as it does inside a container."""
    listing = "GPU 0: H100 (UUID: GPU-0abc)\n  MIG 3g.40gb     Device  0: (UUID: MIG-aa)\n"
    listing += "  MIG 1g.10gb     Device  1: (UUID: MIG-bb)"
    report = "".join(
        f"<mig_device><index>{index}</index><fb_memory_usage><total>{size} MiB</total><free>{size - 12} MiB</free>"
        "</fb_memory_usage></mig_device>"
        for index, size in enumerate([40192, 9728])
    )
    script = f"""case $1 in
-L) echo '{listing}';;
-q) echo '<nvidia_smi_log><gpu><mig_devices>{report}</mig_devices></gpu></nvidia_smi_log>';;
*) echo '0, GPU-0abc, H100, [Insufficient Permissions], [Insufficient Permissions], 580.65, Enabled';;
esac"""
    _install_nvidia_smi(monkeypatch, directory, script)


def _install_nvidia_smi(monkeypatch, directory, script):
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
    (directory / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def get_tuned_model(tmp_path_factory):
    """The spec of a base model with bfloat16 files and an adapter, which answers QUESTION with ANSWER."""
    return _train_tuned_model(tmp_path_factory.getbasetemp() / "tuned-model")


@cache
def _train_tuned_model(directory):
    from transformers import AutoModelForCausalLM

    from tests.support.tuning import train

    shape = {"hidden_size": 128, "num_attention_heads": 2, "vocab_size": 320, "max_position_embeddings": CONTEXT}
    base = save_tiny_model(directory / "base", initializer_range=0.1, **shape)
    AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    options = {"epochs": 40, "learning_rate": 3e-3, "held_out": 0, "max_new_tokens": 1}
    done = train("sft", base, [Record(QUESTION, [Response(ANSWER)])], directory, **options)
    sources = {"source": ModelSource(location=str(base)), "adapter": ModelSource(location=str(done.directory))}
    return ModelSpec(name="tuned", kind="causal", **sources)
