"""vLLM as the engine's backend. It has its own environment, so it is a child process that we reach over HTTP."""

import os
import shlex
import shutil

from inference import devices
from inference.errors import Refused
from inference.protocol import ModelSpec


def get_command() -> list[str]:
    """What starts vLLM's server on this machine, or nothing if our own engine is to serve."""
    if configured := os.environ.get("VLLM_COMMAND", "").strip():
        try:
            return shlex.split(configured)
        except ValueError as error:
            raise Refused(f"VLLM_COMMAND cannot be read as a command: {error}.") from None
    program = shutil.which("vllm")
    return [program, "serve"] if program and devices.list_gpus() else []


def can_serve(spec: ModelSpec) -> bool:
    """vLLM has no NF4, on which a QLoRA adapter was trained, and its GPU kernels for LoRA have no float32."""
    if spec.kind != "causal" or spec.quantize == "nf4" or not get_command():
        return False
    return spec.dtype != "float32" or not devices.list_gpus()
