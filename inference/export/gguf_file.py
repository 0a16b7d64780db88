"""A causal language model as one GGUF file, for llama.cpp and Ollama."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, LlamaFileType
from torch import Tensor

from inference.errors import Unsupported
from inference.export import gguf_vocabulary
from inference.export.checkpoints import load_merged
from inference.llm import loading
from inference.llm.chat_format import ChatFormat
from inference.protocol import ModelSpec

QUANTIZATIONS = {
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (GGMLQuantizationType.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
GROUP = 32  # weights that share a scale


def _add_granite_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _add_gemma3_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_sliding_window(config.sliding_window)


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH
    adjacent_rope: bool = False  # llama.cpp rotates neighbouring channels, where transformers rotates a head's halves
    norm_offset: float = 0  # what the model adds to its norms' weights
    add_settings: Callable[[gguf.GGUFWriter, Any], None] = lambda writer, config: None


FAMILIES = {
    "llama": Family(MODEL_ARCH.LLAMA, adjacent_rope=True),
    "mistral": Family(MODEL_ARCH.LLAMA, adjacent_rope=True),
    "mixtral": Family(MODEL_ARCH.LLAMA, adjacent_rope=True),
    "smollm3": Family(MODEL_ARCH.SMOLLM3, adjacent_rope=True),
    "granite": Family(MODEL_ARCH.GRANITE, adjacent_rope=True, add_settings=_add_granite_settings),
    "qwen2": Family(MODEL_ARCH.QWEN2),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, norm_offset=1, add_settings=_add_gemma3_settings),
}


def get_family(name: str, model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise Unsupported(
            f"{name} is a {model_type} model, and GGUF is written only for {', '.join(sorted(FAMILIES))}. "
            "Export the merged weights, and convert those with llama.cpp."
        )
    return FAMILIES[model_type]


def write(spec: ModelSpec, chat: ChatFormat, path: Path, quantization: str) -> None:
    config = loading.get_text_config(loading.load_config(spec.source))
    family = get_family(spec.name, config.model_type)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.architecture])
    writer.add_name(spec.name)
    writer.add_file_type(QUANTIZATIONS[quantization][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, family, config)
    gguf_vocabulary.add(writer, chat, config.vocab_size)
    for name, tensor in _iter_tensors(load_merged(spec), family):
        stored = _choose_tensor_type(name, tensor, quantization)
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, family: Family, config: Any) -> None:
    # llama.cpp's Llama has no sliding window, so it equals a Mistral that has one only within the window.
    window = getattr(config, "sliding_window", None) if family.architecture == MODEL_ARCH.LLAMA else None
    writer.add_context_length(min(config.max_position_embeddings, window or config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count:
        add(_get_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if experts := getattr(config, "num_local_experts", 0):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", config.intermediate_size))
    _add_rope(writer, _get_rope_parameters(config))
    family.add_settings(writer, config)


def _add_rope(writer: gguf.GGUFWriter, rope: dict[str, Any]) -> None:
    writer.add_rope_freq_base(rope["rope_theta"])
    scaling = rope["rope_type"]
    plain_yarn = scaling == "yarn" and not any(rope.get(name) for name in ("mscale", "attention_factor"))
    if scaling == "linear" or plain_yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(rope["factor"])
        if plain_yarn:
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif scaling not in ("default", "llama3"):  # Llama 3's scaling is written as a tensor.
        raise Unsupported(f"GGUF is not written for a model whose rotary embedding has this {scaling} scaling.")


def _iter_tensors(model: Any, family: Family) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's tensors under llama.cpp's names and in its layout."""
    config, size = model.config, _get_head_size(model.config)
    names = gguf.get_tensor_name_map(family.architecture, config.num_hidden_layers)
    if (rope := _get_rope_parameters(config))["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", unscaled / model.model.rotary_emb.inv_freq
    for name, parameter in model.named_parameters():  # A tied output layer is left out, as llama.cpp expects.
        tensor = parameter.detach()
        if tensor.ndim == 3:
            roles = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
            for role, part in zip(roles, tensor.chunk(len(roles), dim=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight", part
            continue
        if family.adjacent_rope and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).reshape(tensor.shape)
        if name.endswith("norm.weight"):
            tensor = tensor.float() + family.norm_offset
        if (gguf_name := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise Unsupported(f"GGUF has no place for this model's {name}.")
        yield gguf_name, tensor


def _choose_tensor_type(name: str, tensor: Tensor, quantization: str) -> GGMLQuantizationType:
    if tensor.ndim == 1 or "ffn_gate_inp" in name:  # A router's small errors would change its choice.
        return GGMLQuantizationType.F32
    if tensor.shape[-1] % GROUP:
        return GGMLQuantizationType.F16
    return QUANTIZATIONS[quantization if name.startswith("blk.") else "q8_0"][0]


def _get_head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _get_rope_parameters(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)
