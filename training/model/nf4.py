"""QLoRA's frozen linear layers: NF4 weights with quantized scales (Dettmers et al., 2023)."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig


def build_load_options(dtype: torch.dtype, device: torch.device | str, skipped: Collection[str]) -> dict[str, Any]:
    """Return the options with which `from_pretrained` quantizes all linear layers but those named in `skipped`."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=list(skipped),
    )
    return {"quantization_config": config, "device_map": {"": device}}


def quantize_linear_layers(
    model: nn.Module, dtype: torch.dtype, device: torch.device, skipped: Collection[str]
) -> None:
    """Do the same to a loaded model, one layer at a time, and put the results on `device`."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    for name in names:
        if name.rpartition(".")[2] in skipped:
            continue
        layer: Any = model.get_submodule(name)
        quantized = Linear4bit(layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta")
        quantized.weight = Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4", module=quantized)
        quantized.bias = layer.bias
        model.set_submodule(name, quantized.to(device))
