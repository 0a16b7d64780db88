"""This process's memory."""

import ctypes
import re
import resource
from pathlib import Path

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h


def disable_malloc_trim() -> None:
    """Otherwise glibc gives each step's activations back to the kernel, and the next step faults them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def get_peak_memory_mb(device: torch.device) -> float:
    """Return this process's peak memory in MB: on the GPU if device is one, and otherwise in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage also counts what the parent held when it started this process.
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
