"""A stored adapter under the module names of vLLM's model, where those differ from transformers'."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from inference.architecture import Architecture
from inference.backend import MODEL_BUILD_LOCK
from inference.export.checkpoints import copy_adapter
from inference.home import get_cache_directory
from inference.llm import adapters, loading
from inference.protocol import ModelSource


def convert_adapter(base: ModelSource, architecture: Architecture, directory: Path) -> Path:
    """Return the directory for vLLM to load: `directory` itself, or a converted copy in the cache."""
    is_mixtral = architecture.model_type == "mixtral"
    shared_key_layers = _list_shared_key_layers(base)
    if not (is_mixtral or shared_key_layers or architecture.multimodal):
        return directory
    converted = get_converted_directory(directory)
    shutil.rmtree(converted, ignore_errors=True)
    with MODEL_BUILD_LOCK:
        copy_adapter(base, directory, converted)
    tensors = {}
    for key, tensor in load_file(converted / adapters.WEIGHTS).items():
        tensors[key.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else key] = tensor.clone()
        if any(f".layers.{layer}.self_attn.k_proj." in key for layer in shared_key_layers):
            tensors[key.replace(".k_proj.", ".v_proj.")] = tensor.clone()
    save_file(tensors, converted / adapters.WEIGHTS)
    return converted


def get_converted_directory(directory: Path) -> Path:
    return get_cache_directory("vllm", str(directory))


def _list_shared_key_layers(base: ModelSource) -> list[int]:
    """Return Gemma 4's layers whose k_proj also gives the values. vLLM has a v_proj there, as a copy of k_proj."""
    config = loading.get_text_config(loading.load_config(base))
    if not getattr(config, "attention_k_eq_v", False):
        return []
    return [layer for layer, kind in enumerate(config.layer_types) if kind == "full_attention"]
