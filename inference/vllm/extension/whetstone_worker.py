"""Runs inside vLLM's workers, where it makes an adapter fail to load unless all of its weights are used.

vLLM 0.32 skips LoRA weights whose module name it does not know, and reports success. This directory is on vLLM's
PYTHONPATH, so it holds nothing else, and this module imports nothing of Whetstone.
"""

from typing import Any

from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.models.utils import PPMissingLayer

_load_adapter = WorkerLoRAManager._load_adapter


class WorkerExtension:
    """The value of `--worker-extension-cls`, which makes each worker import this module."""


def _find_unused_modules(manager: Any, adapter: Any) -> set[str]:
    """Return the module names in `adapter` that no LoRA layer of the `manager`'s model would read."""
    if any(isinstance(module, PPMissingLayer) for module in manager.model.modules()):
        return set()  # With pipeline parallelism, the other layers are on other workers.
    unused = set(adapter.loras).difference(manager.modules, *manager.packed_modules.values())
    for name in manager.modules:
        if name.endswith(".experts"):
            # Stacked experts are read only as a pair: gate_up_proj under "base_layer", and down_proj.
            pair = {f"{name}.base_layer", name}
            present = pair.intersection(adapter.loras)
            unused = unused - pair if present == pair else unused | present
    return unused


def _load_complete_adapter(worker_manager: Any, request: Any) -> Any:
    adapter = _load_adapter(worker_manager, request)
    if unused := _find_unused_modules(worker_manager._adapter_manager, adapter):
        raise ValueError(f"vLLM would skip {len(unused)} of the adapter's modules, such as {min(unused)}.")
    return adapter


WorkerLoRAManager._load_adapter = _load_complete_adapter
