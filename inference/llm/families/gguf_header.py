"""What transformers leaves unread in a GGUF file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from inference.errors import Refused
from inference.transformers_internals import read_gguf_header, read_gguf_metadata

_SIZES = {
    "qwen3": {"head_dim": "attention.key_length"},
    "qwen3_moe": {"moe_intermediate_size": "expert_feed_forward_length"},
}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies in its file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    ggml_type: int
    offset: int

    def unpack(self, rows: slice = slice(None)) -> np.ndarray:
        """In float32."""
        import gguf

        kind, (start, stop, _) = gguf.GGMLQuantizationType(self.ggml_type), rows.indices(self.shape[0])
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        first, last = (row * math.prod(self.shape[1:]) // weights * size for row in (start, stop))
        raw = np.fromfile(self.path, np.uint8, last - first, offset=self.offset + first)
        if len(raw) < last - first:
            raise ValueError(f"{self.path.name} is cut short.")
        return gguf.dequantize(raw, kind).reshape(stop - start, *self.shape[1:])


def read_tensor_table(path: Path) -> tuple[str, dict[str, Entry]]:
    """The architecture and the tensors. transformers' own header refuses Q5_0, and gguf's reader takes many seconds."""
    metadata, rows, end = read_gguf_header(path)
    start = end + -end % metadata.get("general.alignment", 32)
    entries = {name: Entry(path, name, shape, kind, start + offset) for name, shape, kind, offset in rows}
    return metadata["general.architecture"], entries


def check_not_truncated(path: Path) -> None:
    for last in sorted(read_tensor_table(path)[1].values(), key=lambda entry: entry.offset)[-1:]:
        last.unpack(slice(0 if len(last.shape) == 1 else -1, None))


def stop_ids(path: Path) -> list[int]:
    """The tokens that end a turn or a message, which need not be the end-of-sequence token."""
    metadata, _ = read_gguf_metadata(path)
    return [metadata[key] for kind in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{kind}_token_id") in metadata]


def complete_config(config: Any, path: Path) -> None:
    """Adds sizes and the file's RoPE scaling, without which a model gives wrong answers and no error."""
    metadata, tensors = read_gguf_metadata(path)
    if metadata.get("split.count", 1) > 1:
        raise Refused(f"{path.name} is one part of a split GGUF file. Join the parts with llama-gguf-split --merge.")
    for name, key in _SIZES.get(config.model_type, {}).items():
        setattr(config, name, metadata.get(f"{metadata['general.architecture']}.{key}", getattr(config, name)))
    if config.model_type == "gemma3_text":  # The file leaves it out. Only the 27B model, of 62 layers, is unusual.
        by_width = config.hidden_size // config.num_attention_heads
        config.query_pre_attn_scalar = by_width if config.num_hidden_layers == 62 else config.head_dim
    rope = getattr(config, "rope_parameters", None) or {}
    rope, prefix = rope.get("full_attention", rope), f"{metadata['general.architecture']}.rope.scaling."
    if rope.get("rope_type") != "default":
        return
    if "rope_factors_long.weight" in tensors:
        raise Refused(f"{path.name} uses LongRoPE, which is not read from GGUF. Add the model's safetensors instead.")
    if "rope_freqs.weight" in tensors:
        _restore_llama3(config, rope, path)
    elif (kind := metadata.get(prefix + "type", "none")) != "none":
        rope |= {"rope_type": kind, "factor": metadata.get(prefix + "factor", 1.0)}
        if original := metadata.get(prefix + "original_context_length"):
            rope["original_max_position_embeddings"] = original


def _restore_llama3(config: Any, rope: dict[str, Any], path: Path) -> None:
    """The file holds a divisor for each frequency, and a config the formula that gives them."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    divisors = torch.from_numpy(read_tensor_table(path)[1]["rope_freqs.weight"].unpack())
    rope |= {"rope_type": "llama3", "factor": round(divisors.max().item(), 3)} | _LLAMA3
    unscaled = rope["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    if not torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0], unscaled / divisors, rtol=1e-3, atol=0):
        raise Refused(f"{path.name} scales RoPE otherwise than Llama 3 does. Add the model's safetensors instead.")
