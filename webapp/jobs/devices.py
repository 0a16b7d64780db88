"""What a worker can compute on, found without loading torch."""

import logging
import os
from typing import Any

import psutil

from inference import devices
from inference.cpu import has_bfloat16

logger = logging.getLogger(__name__)


def discover_devices() -> list[dict[str, Any]]:
    """Return the GPUs that torch can use, or the CPU if there are none."""
    if gpus := devices.list_usable_gpus():
        return [{"id": gpu.uuid, "name": gpu.name, "memory_mb": gpu.total_bytes >> 20} for gpu in gpus]
    if devices.list_gpus():
        logger.warning("This worker will train on the CPU. %s", devices.get_torch_error())
    memory_mb = psutil.virtual_memory().total >> 20
    return [{"id": "cpu", "name": f"{os.cpu_count()} CPU cores", "memory_mb": memory_mb, "bfloat16": has_bfloat16()}]
