"""Every use of transformers' private or undocumented functions. pyproject.toml bounds its version to those tested.

transformers' modules are imported inside the functions, since they are slow to import and most processes need few.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

GgufParts = dict[str, np.ndarray]  # the tensors of a GGUF file that make one parameter, by their names in the file


# Attention


@contextmanager
def use_attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Make the model of `config` call the attention function that is registered as `name`."""
    previous = get_attention_implementation(config)
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = previous


def get_attention_implementation(config: Any) -> str:
    return config._attn_implementation


def supports_attention_backend(model: Any) -> bool:
    return model._supports_attention_backend


# Experts


def multiply_grouped(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply rows `ends[e - 1]` to `ends[e]` of `inputs` by `weights[e]`, for each expert `e`."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(inputs, weights, ends)


def apply_expert_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


def apply_post_expert_norm(experts: Any, outputs: Tensor, expert_of_row: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(outputs, expert_of_row)


# Saving


def clear_weight_conversions(model: Any) -> None:
    """Make `save_pretrained` use the model's own parameter names, and not those of the checkpoint that it came from."""
    model._weight_conversions = None


# Tool calls


def parse_content(text: str, parser_name: str, parser_options: dict[str, Any]) -> Any:
    from transformers.utils.chat_parsing.content_parsers import parse_content

    return parse_content(text, parser_name, parser_options)


# GGUF


def read_gguf_metadata(path: Path) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the file's metadata and the names of its tensors."""
    from transformers.integrations.gguf import reader

    return reader.read_gguf_metadata(str(path))


def read_gguf_header(path: Path) -> tuple[dict[str, Any], list[tuple[str, tuple[int, ...], int, int]], int]:
    """Return the metadata, each tensor's (name, shape, GGML type, offset), and the byte at which the header ends."""
    from transformers.integrations.gguf import reader

    blob = np.memmap(path, np.uint8, "r")
    metadata, tensor_count, position = reader._read_metadata(blob, str(path))
    tensors, end = reader._read_tensor_table(blob, tensor_count, position)
    return metadata, tensors, end


def create_gguf_converter(architecture: str, skeleton: Any) -> "_ProcessorConverter | _MappingConverter":
    """Return what undoes llama.cpp's renaming and reshaping. Which mechanism applies depends on the family."""
    from transformers.integrations.gguf.utils import is_gguf_arch_supported

    converter_class = _MappingConverter if is_gguf_arch_supported(architecture) else _ProcessorConverter
    return converter_class(architecture, skeleton)


class _ProcessorConverter:
    def __init__(self, architecture: str, skeleton: Any) -> None:
        from transformers import modeling_gguf_pytorch_utils as gguf_utils

        processor_class = gguf_utils.TENSOR_PROCESSORS.get(architecture, gguf_utils.TensorProcessor)
        self._processor = processor_class(skeleton.config.to_dict())
        self._stacks_experts = isinstance(self._processor, gguf_utils.Qwen2MoeTensorProcessor)
        self._names = gguf_utils.get_gguf_hf_weights_map(skeleton, self._processor)

    def map_tensor_name(self, stored_name: str) -> str:
        stack_name = stored_name.removesuffix(".weight") if self._stacks_experts else ""
        return self._names.get(stored_name) or self._names.get(stack_name, "")

    def convert(self, name: str, parts: GgufParts) -> Tensor:
        converted: dict[str, Tensor] = {}
        options = {"tensor_key_mapping": self._names, "parsed_parameters": {"tensors": converted}}
        for stored_name, weights in parts.items():
            result = self._processor.process(weights=weights, name=stored_name, **options)
            if result.name:
                converted[name] = torch.from_numpy(np.ascontiguousarray(result.weights))
        return converted[name]


class _MappingConverter:
    def __init__(self, architecture: str, skeleton: Any) -> None:
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
        from transformers.integrations.gguf.utils import get_gguf_conversion_mapping

        rules = get_gguf_conversion_mapping(architecture, skeleton.config)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._match = lambda stored_name: rename_source_key(stored_name, renamings, self._converters)

    def map_tensor_name(self, stored_name: str) -> str:
        name, _ = self._match(stored_name)
        return name

    def convert(self, name: str, parts: GgufParts) -> Tensor:
        tensors = {self._match(stored_name)[1]: torch.from_numpy(weights) for stored_name, weights in parts.items()}
        for rule in [rule for rule in self._converters if set(tensors) == set(rule.source_patterns)]:
            for operation in rule.operations:
                tensors = operation.convert(tensors, source_patterns=rule.source_patterns, target_patterns=[name])
        [tensor] = tensors.values()
        return tensor
