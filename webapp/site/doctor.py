"""What this machine will compute on, and whether each device gives the CPU's results."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import psutil

from inference import cpu, devices, vllm
from webapp.runtime import child_process

GB = 2**30
CHECK_TIMEOUT_SECONDS = 2000  # vLLM compiles on its first start


def describe_hardware() -> dict[str, Any]:
    gpus, usable, command = devices.list_gpus(), devices.list_usable_gpus(), vllm.get_command()
    builtin_engine = "Whetstone's engine on " + (usable[0].name if usable else "the CPU")
    return {
        "cpu": {
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / GB, 1),
            "bfloat16": cpu.has_bfloat16(),
        },
        "gpus": [{"index": gpu.index, "name": gpu.name, "memory_gb": round(gpu.total_bytes / GB, 1)} for gpu in gpus],
        "driver": gpus[0].driver if gpus else None,
        "torch": version("torch"),
        "serving": f"vLLM, started as `{shlex.join(command)}`" if command else builtin_engine,
        "training": ", ".join(gpu.name for gpu in usable) or "the CPU",
    }


def run_checks() -> Iterator[dict[str, Any]]:
    """Each device is tried in a process of its own, which sees only that device. The CPU's makes the reference."""
    with tempfile.TemporaryDirectory() as directory:
        on_cpu = _check("cpu", "CPU", directory, CUDA_VISIBLE_DEVICES="")
        yield from on_cpu
        if not all(result["ok"] for result in on_cpu):
            return
        for gpu in devices.list_gpus():
            title = f"GPU {gpu.index}"
            if problem := devices.get_torch_error():
                yield _make_failure(title, f"With driver {gpu.driver}, {problem}")
            else:
                yield from _check("gpu", title, directory, CUDA_VISIBLE_DEVICES=gpu.uuid)
        if vllm.get_command():
            yield from _check("vllm", "vLLM", directory)


def _check(kind: str, title: str, directory: str, **environment: str) -> list[dict[str, Any]]:
    arguments, pipe = ["-m", "webapp.site.doctor_checks", kind, directory], subprocess.PIPE
    with child_process.spawn(arguments, environment | {"WHETSTONE_HOME": directory}, stdout=pipe, stderr=pipe) as child:
        try:
            output, errors = (
                text.decode(errors="replace") for text in child.communicate(timeout=CHECK_TIMEOUT_SECONDS)
            )
        except subprocess.TimeoutExpired:
            return [_make_failure(title, f"No answer came in {CHECK_TIMEOUT_SECONDS} seconds.")]
        finally:
            child.kill()
    if child.returncode:
        return [
            _make_failure(title, "".join(errors.splitlines()[-1:]) or f"It crashed with status {child.returncode}.")
        ]
    return [{"device": title} | result for result in json.loads(output.splitlines()[-1])]


def _make_failure(title: str, cause: str) -> dict[str, Any]:
    return {"device": title, "check": "start", "ok": False, "detail": cause}
