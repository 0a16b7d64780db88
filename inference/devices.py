"""The machine's NVIDIA GPUs, found without loading torch into this process."""

import csv
import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from xml.etree import ElementTree

import psutil

from inference.errors import Busy

MB = 2**20
USABLE_MEMORY_FRACTION = 0.9  # the share of a GPU's memory that models may take
_FIELDS = "index,uuid,name,memory.total,memory.free,driver_version,mig.mode.current"
_MIG_LINE = re.compile(r"MIG +(?P<profile>\S+) +Device +(?P<index>\d+): \(UUID: (?P<uuid>MIG-[^)]+)\)")
log = logging.getLogger(__name__)
_TORCH_PROBE_SCRIPT = """
import sys, torch
if not torch.version.cuda:
    sys.exit(f"torch {torch.__version__} is for CPUs only. Install a CUDA build, or delete .venv and use ./run.")
try:
    torch.ones(1, device="cuda").sum().item()
except Exception as error:
    reason = str(error).strip().splitlines()[0]
    sys.exit(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use the GPU: {reason}")
"""


class InsufficientMemoryError(Busy):
    """A GPU lacks the free memory for a model. Unloading idle models may free enough."""


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    driver: str

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


def list_gpus() -> list[Gpu]:
    """Return the GPUs that the driver reports and CUDA_VISIBLE_DEVICES allows, with their current free memory.

    A card in MIG mode is replaced by its MIG devices, which have the card's `index`.
    """
    if not shutil.which("nvidia-smi"):
        return []
    try:
        gpus = _query_gpus()
    except (subprocess.SubprocessError, ValueError, ElementTree.ParseError) as error:
        log.warning("nvidia-smi lists no GPUs: %s", error)
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return gpus
    names = filter(None, map(str.strip, visible.split(",")))
    matches = ([gpu for gpu in gpus if name == str(gpu.index) or gpu.uuid.startswith(name)] for name in names)
    return [matching[0] for matching in matches if matching]  # CUDA takes the first MIG device of a card's index.


def _query_gpus() -> list[Gpu]:
    listing = _run_nvidia_smi(f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits")
    gpus = []
    for index, uuid, name, total, free, driver, mig_mode in csv.reader(listing.splitlines(), skipinitialspace=True):
        if mig_mode == "Enabled":
            gpus += _query_mig_devices(int(index), uuid, name, driver)
        elif total.isdigit():
            gpus.append(Gpu(int(index), uuid, name, int(total) * MB, int(free) * MB, driver))
        else:  # unified memory
            host = psutil.virtual_memory()
            gpus.append(Gpu(int(index), uuid, name, host.total, host.available, driver))
    return gpus


def _query_mig_devices(card_index: int, card_uuid: str, card_name: str, driver: str) -> list[Gpu]:
    """nvidia-smi gives the UUIDs of MIG devices only in its list, and their memory only in its full report."""
    card_listing = _run_nvidia_smi("-L").partition(card_uuid)[2].partition("\nGPU ")[0]
    report = ElementTree.fromstring(_run_nvidia_smi("-q", "-x", "-i", card_uuid))
    reported = {device.findtext("index"): device for device in report.iter("mig_device")}
    gpus = []
    for match in _MIG_LINE.finditer(card_listing):
        if (device := reported.get(match["index"])) is not None:
            sizes = (device.findtext(f"fb_memory_usage/{field}", "") for field in ("total", "free"))
            total_bytes, free_bytes = (int(size.removesuffix("MiB")) * MB for size in sizes)
            name = f"{card_name} MIG {match['profile']}"
            gpus.append(Gpu(card_index, match["uuid"], name, total_bytes, free_bytes, driver))
    return gpus


def _run_nvidia_smi(*arguments: str) -> str:
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30, check=True).stdout


def list_usable_gpus() -> list[Gpu]:
    """Return the GPUs on which our torch can compute. vLLM has its own torch, and uses `list_gpus`."""
    gpus = list_gpus()
    return [] if not gpus or get_torch_error() else gpus


def get_memory_budget(for_vllm: bool = False) -> int:
    """The bytes that the engine's models may take: ENGINE_MEMORY_GB, or most of its GPUs, or half of the RAM."""
    if configured_gb := float(os.environ.get("ENGINE_MEMORY_GB") or 0):
        return int(configured_gb * 2**30)
    gpus = list_gpus() if for_vllm else list_usable_gpus()[:1]  # Our own engine uses only the first.
    return int(USABLE_MEMORY_FRACTION * sum(gpu.total_bytes for gpu in gpus)) or psutil.virtual_memory().total // 2


@cache
def get_torch_error() -> str:
    """Return why torch cannot compute on a GPU, such as an old driver, or "". Takes some seconds."""
    probe = subprocess.run([sys.executable, "-W", "ignore", "-c", _TORCH_PROBE_SCRIPT], capture_output=True, text=True)
    return "".join(probe.stderr.splitlines()[-1:]) or "torch crashed on the GPU." if probe.returncode else ""
