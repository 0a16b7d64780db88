"""The sizes that decide how much memory vLLM needs for a model, measured without reading a weight."""

import math
import re
from dataclasses import dataclass
from typing import Any

from inference.architecture import Architecture
from inference.backend import MODEL_BUILD_LOCK
from inference.llm import adapters, loading
from inference.protocol import ModelSource

STATE_ITEMSIZE = 4  # Most hybrid models ask vLLM to keep their recurrent state in float32.
# The attributes whose product is the size of a layer's state matrix: gated DeltaNet, Mamba-2, Mamba.
_STATE_DIMENSIONS = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "head_dim", "ssm_state_size"),
    ("intermediate_size", "ssm_state_size"),
)


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    file_bytes: int
    head_count: int
    kv_elements: int  # keys and values of one token, over all attention layers
    state_bytes: int  # recurrent state of one sequence; 0 for a model with only attention layers
    lora_elements: int  # of one adapter slot, for each unit of rank
    replicated_lora_elements: int  # the part of `lora_elements` that every tensor-parallel GPU holds in full
    lora_modules: tuple[str, ...]  # the last name part of each linear layer in the blocks, such as "q_proj"


def measure_footprint(source: ModelSource) -> Footprint:
    with MODEL_BUILD_LOCK:
        architecture = loading.measure(source)
        skeleton = loading.build_skeleton(source, loading.load_config(source))
    shapes = adapters.get_adaptable_shapes(skeleton)
    block_shapes = {name: shape for name, shape in shapes.items() if re.search(r"\.\d+\.", name)}
    mixers = [module for module in skeleton.modules() if _is_recurrent_mixer(module)]
    attention_layers = _count_attention_layers(skeleton) if mixers else architecture.layers
    lora_elements, replicated_elements = _count_lora_elements(block_shapes, architecture)
    return Footprint(
        architecture=architecture,
        file_bytes=sum(file.stat().st_size for file in loading.list_weight_files(loading.locate(source))),
        head_count=getattr(skeleton.config, "num_attention_heads", 1),
        kv_elements=2 * attention_layers * architecture.keys,
        state_bytes=STATE_ITEMSIZE * sum(map(_count_state_elements, mixers)),
        lora_elements=lora_elements,
        replicated_lora_elements=replicated_elements,
        lora_modules=tuple(sorted({name.split(".")[-1] for name, shape in block_shapes.items() if len(shape) == 2})),
    )


def _count_lora_elements(block_shapes: adapters.Shapes, architecture: Architecture) -> tuple[int, int]:
    """Return `Footprint.lora_elements` and `Footprint.replicated_lora_elements`."""
    total = 2 * (architecture.vocabulary + architecture.width)  # vLLM also wraps the embedding and the output layer.
    replicated = 2 * architecture.width
    for name, (*stack, outputs, inputs) in block_shapes.items():
        expert_count = stack[0] if stack else 1
        # vLLM splits the experts' gate_up_proj into two layers, each with its own copy of A.
        copies = 2 if stack and name.endswith("gate_up_proj") else 1
        total += expert_count * (copies * inputs + outputs)
        replicated += expert_count * copies * architecture.width
    return total, min(total, replicated)


def _list_convolutions(module: Any) -> list[Any]:
    return [child for child in module.children() if type(child).__name__ == "Conv1d"]


def _is_recurrent_mixer(module: Any) -> bool:
    return bool(_list_convolutions(module))


def _count_attention_layers(skeleton: Any) -> int:
    modules = [module for module in skeleton.modules() if type(module).__name__.endswith("Attention")]
    return sum(not _is_recurrent_mixer(module) for module in modules)


def _count_state_elements(mixer: Any) -> int:
    window = sum(layer.out_channels * (layer.kernel_size[0] - 1) for layer in _list_convolutions(mixer))
    for names in _STATE_DIMENSIONS:
        if all(hasattr(mixer, name) for name in names):
            return window + math.prod(getattr(mixer, name) for name in names)
    return window
