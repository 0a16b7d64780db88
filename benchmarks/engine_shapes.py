"""Models of published shapes with random weights, for `benchmarks.engine` where the real ones cannot be downloaded.

    python -m benchmarks.engine_shapes DIRECTORY gemma3-1b qwen3-8b:4 --llama-cpp SOURCE

Each becomes DIRECTORY/NAME, in bfloat16 with SmolLM2's tokenizer, and holds Q8_0.gguf and Q4_0.gguf. `:4` keeps the
first four layers. llama.cpp's converter, from its SOURCE tree, lays out the GGUF files. Their matrices have the types
that llama-quantize would give them, and repeat one quantized sample, since speed does not depend on the values.
"""

import argparse
import ctypes
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from llama_cpp import llama_cpp
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = torch.randn(256 * 4099, generator=torch.manual_seed(0)) * 0.02  # 4099 is prime, so that rows differ.
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"


def _build_shape(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    defaults = {"tie_word_embeddings": True, "max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2}
    return {"model_type": model_type, **dict(zip(_SIZES.split(), sizes, strict=True)), **defaults, **more}


def _build_layer_types(layers: int, which: Any, others: str) -> dict[str, list[str]]:
    return {"layer_types": ["full_attention" if i in which else others for i in range(layers)]}


def _build_expert_settings(count: int, active: int, width: int, **more: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width, **more}


_UNTIED = {"tie_word_embeddings": False}
_GEMMA4 = {"sliding_window": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_MAMBA = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "position_embedding_type": "nope"}
_MAMBA |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 4096}
_QWEN35_EXPERTS = _build_expert_settings(256, 8, 512, shared_expert_intermediate_size=512, **_UNTIED)
_LFM2 = _build_layer_types(16, (2, 5, 8, 10, 12, 14), "conv") | {"block_auto_adjust_ff_dim": False}
SHAPES = {
    "gemma3-1b": _build_shape("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, sliding_window=512),
    "gemma4-e2b": _build_shape("gemma4_text", 1536, 6144, 35, 8, 1, 256, 262144, **_GEMMA4)
    | _build_layer_types(35, range(4, 35, 5), "sliding_attention"),
    "gpt-oss-20b": _build_shape("gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, num_local_experts=32, **_UNTIED),
    "granite4-h-1b": _build_shape("granitemoehybrid", 1536, 4096, 40, 12, 4, 128, 100352, **_MAMBA)
    | _build_layer_types(40, range(5, 40, 10), "linear_attention"),
    "lfm2-1.2b": _build_shape("lfm2", 2048, 8192, 16, 32, 8, 64, 65536, **_LFM2),
    "phi4-mini": _build_shape("phi3", 3072, 8192, 32, 24, 8, 128, 200064, original_max_position_embeddings=32768),
    "qwen3-0.6b": _build_shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "qwen3-4b": _build_shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936),
    "qwen3-8b": _build_shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, **_UNTIED),
    "qwen3-moe-1b": _build_shape(
        "qwen3_moe", 1024, 3072, 12, 16, 4, 64, 151936, **_build_expert_settings(64, 4, 384)
    ),  # not published
    "qwen3-30b-a3b": _build_shape(
        "qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, **_build_expert_settings(128, 8, 768), **_UNTIED
    ),
    "qwen3.5-0.8b": _build_shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, linear_num_value_heads=16),
    "qwen3.5-35b-a3b": _build_shape("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, **_QWEN35_EXPERTS),
    "smollm2-135m": _build_shape("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "smollm3-3b": _build_shape("smollm3", 2048, 11008, 36, 16, 4, 128, 128256, pad_token_id=0),
}


@dataclass
class Repeated:
    """`nbytes` of a sample, over and over, from its byte `start` on. gguf's writer takes it for an array."""

    sample: np.ndarray
    nbytes: int
    start: int = 0

    def tofile(self, file: BinaryIO) -> None:
        left, start = self.nbytes, self.start % len(self.sample)
        while left:
            left -= file.write(self.sample[start : start + left].data)
            start = 0


def write_checkpoint(directory: Path, shape: dict[str, Any], layers: int) -> None:
    shape = shape | {"num_hidden_layers": layers}
    if "layer_types" in shape:
        shape["layer_types"] = shape["layer_types"][:layers]
    if "num_kv_shared_layers" in shape:
        shape["num_kv_shared_layers"] = layers * 4 // 7
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(directory)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(directory)
    header, contents, end = {}, [], 0
    for name, tensor in _iter_stored_tensors(model):
        values = SAMPLE if tensor.ndim > 1 or name.endswith("bias") else torch.ones(4096)
        contents.append(Repeated(values.bfloat16().view(torch.uint8).numpy(), 2 * tensor.numel(), end))
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + 2 * tensor.numel()]}
    with (directory / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for content in contents:
            content.tofile(file)


def _iter_stored_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in model.state_dict().items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            yield name, tensor


def write_gguf(directory: Path, kind: str) -> None:
    import conversion  # from llama.cpp's source, as is its gguf
    import gguf

    config = json.loads((directory / "config.json").read_bytes())
    converter = conversion.get_model_class(config["architectures"][0])
    converter.no_mtp = True
    if "layer_types" in config:  # Granite's converter knows attention layers only by their older name.
        converter.get_attn_layers = lambda _: [i for i, k in enumerate(config["layer_types"]) if k == "full_attention"]
    model = converter(directory, gguf.LlamaFileType.MOSTLY_Q8_0, directory / f"{kind}.gguf")
    writer, types = model.gguf_writer, gguf.GGMLQuantizationType
    model.set_vocab = model._set_vocab_none
    model.prepare_tensors()
    model.prepare_metadata(vocab_only=False)
    writer.add_vocab_size(config["vocab_size"])
    [tensors] = writer.tensors
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    for name, info in tensors.items():
        if info.dtype == types.Q8_0:
            tensor_type = (
                types[kind] if name != head or kind == "Q8_0" else types.Q8_0 if info.shape[-1] % 256 else types.Q6_K
            )
            weights, size = gguf.GGML_QUANT_SIZES[tensor_type]
            # Gemma's converter cuts the embedding to the tokenizer's length.
            shape = (config["vocab_size"], info.shape[-1]) if "token_embd" in name else info.shape
            content = Repeated(_quantize_sample(tensor_type), math.prod(shape) // weights * size)
            tensors[name] = replace(info, shape=shape, dtype=tensor_type, nbytes=content.nbytes, tensor=content)
    writer.write_header_to_file(path=model.fname_out)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def _quantize_sample(kind: int) -> np.ndarray:
    result, quantize = np.zeros(2 * len(SAMPLE), np.uint8), llama_cpp._lib.ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return result[: quantize(kind, SAMPLE.data_ptr(), result.ctypes.data, 0, 1, len(SAMPLE), None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("shapes", nargs="+", help=", ".join(SHAPES))
    parser.add_argument("--llama-cpp", type=Path, required=True, help="vendor/llama.cpp in llama-cpp-python's source")
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_0"])
    options = parser.parse_args()
    sys.path[:0] = str(options.llama_cpp), str(options.llama_cpp / "gguf-py")
    for requested in options.shapes:
        name, _, layers = requested.partition(":")
        write_checkpoint(options.directory / name, SHAPES[name], int(layers or SHAPES[name]["num_hidden_layers"]))
        for kind in options.types:
            write_gguf(options.directory / name, kind)


if __name__ == "__main__":
    main()
