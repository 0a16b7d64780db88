"""LoRA adapters (Hu et al., 2021) in PEFT's format: reading, writing, stacking, applying and merging.

A tuned model is always its base and one adapter. Tuning it again stacks the old and the new factors into one adapter
of the summed rank. Adapters are served unmerged, since merging into quantized weights would erase them.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import pad

from inference.backend import MODEL_BUILD_LOCK
from inference.errors import Refused, Unsupported
from inference.llm import loading
from inference.protocol import ModelSource

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
# PEFT wraps a module once for each adapted parameter, and every wrapper but the outermost adds this to its name.
_WRAPPED = ".base_layer"

# A [rank, in] and scaled B [out, rank], so that `B @ A` is added to a weight. Stacked experts add a first dimension.
Factors = tuple[Tensor, Tensor]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(eq=False)
class Adapter:
    identity: str  # the prefix cache is shared between equal identities
    layers: dict[str, Factors]  # by the name of a linear module, or of a parameter that stacks experts
    replaced: dict[str, Tensor] = field(default_factory=dict)  # whole parameters, such as a reward model's head

    def check(self, shapes: Shapes) -> None:
        for name, (down, up) in self.layers.items():
            if shapes.get(name) != (*up.shape[:-1], down.shape[-1]):
                raise _make_mismatch_error(name)


def get_adaptable_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """What LoRA can adapt: (out, in) of each linear layer, and (experts, out, in) of each stack of experts."""
    layer_shapes: dict[str, tuple[int, ...]] = {}
    module: Any
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            layer_shapes[name] = module.out_features, module.in_features
        elif _is_conv1d(module):
            layer_shapes[name] = module.nf, module.nx
        elif "Experts" in type(module).__name__:
            for part, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3:
                    layer_shapes[f"{name}.{part}"] = tuple((weight.mT if _is_transposed(module) else weight).shape)
    return layer_shapes


def read(directory: Path, shapes: Shapes, device: torch.device | str = "cpu") -> Adapter:
    """The adapter in float32, under the names in `shapes`, which it must fit."""
    config = _read_config(directory)
    with _translate_read_errors():
        tensors = load_file(directory / WEIGHTS)
    modules_to_save = config.get("modules_to_save") or ()
    halves: dict[str, dict[str, Tensor]] = {}
    replaced = {}
    for key, stored in tensors.items():
        key, tensor = key.removeprefix(_PREFIX), stored.to(device, torch.float32, copy=True)
        if not tensor.isfinite().all():
            raise Refused(f"The adapter's weights for {key} are damaged.")
        if match := _FACTOR.fullmatch(key):
            halves.setdefault(match[1], {})[match[2]] = tensor
        elif any(f".{module}." in f".{key}" for module in modules_to_save):
            replaced[key] = tensor
        elif not key.endswith((".base_layer.weight", "embed_tokens.weight")):  # PEFT's copies of unchanged weights
            raise Unsupported(f"The adapter changes {key}, which is not LoRA on a linear layer. Merge it first.")
    names_by_key = {
        _to_text_only_name(key): name
        for name, key in _map_file_keys(shapes, config.get("target_parameters") or ()).items()
    }
    layers = {}
    for key, pair in halves.items():
        if len(pair) != 2 or len(pair["A"]) != pair["B"].shape[-1]:
            raise Refused(f"The adapter's weights for {key} are damaged.")
        if (name := names_by_key.get(_to_text_only_name(key))) is None:
            if pair["B"].any():  # Factors that change nothing, as those of a vision tower, need no place.
                raise _make_mismatch_error(key)
            continue
        down, up = pair["A"], pair["B"]
        if len(shapes[name]) == 3:
            if len(down) % (experts := shapes[name][0]):
                raise _make_mismatch_error(name)
            down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
        layers[name] = down, (up * _compute_scale(config, name, down.shape[-2])).contiguous()
    adapter = Adapter(f"{directory} {(directory / WEIGHTS).stat().st_mtime_ns}", layers, replaced)
    adapter.check(shapes)
    return adapter


def write(
    directory: Path, layers: Mapping[str, Factors], base: ModelSource, replaced: Mapping[str, Tensor] | None = None
) -> None:
    """A PEFT directory whose keys are those of the class that `base` was saved from.

    For a multimodal checkpoint they differ from those of the text-only class, and PEFT ignores keys with no place.
    """
    skeleton = _build_saved_class_skeleton(base)
    checkpoint_names = {_to_text_only_name(name): name for name in get_adaptable_shapes(skeleton)}
    renamed = {checkpoint_names.get(_to_text_only_name(name), name): factors for name, factors in layers.items()}
    experts = [name for name in checkpoint_names.values() if name in renamed and renamed[name][0].ndim == 3]
    linears = [name for name in renamed if name not in experts]
    keys = {name: name for name in linears} | _map_wrapper_keys(experts)
    rank = max(down.shape[-2] for down, _ in layers.values())
    tensors = dict(replaced or {})
    heads = sorted({name.rpartition(".")[0] for name in tensors})
    for name, (down, up) in renamed.items():
        down, up = pad(down, (0, 0, 0, rank - down.shape[-2])), pad(up, (0, rank - up.shape[-1]))
        if name in experts:
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        tensors[f"{keys[name]}.lora_A.weight"], tensors[f"{keys[name]}.lora_B.weight"] = down, up
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if heads else "CAUSAL_LM",
        "base_model_name_or_path": base.location,
        "revision": base.revision or None,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(map(_is_conv1d, skeleton.modules())),
        # Both spellings, so that the text-only class finds its layers too.
        "target_modules": sorted({*linears, *map(_to_text_only_name, linears)}),
        "target_parameters": sorted({*experts, *map(_to_text_only_name, experts)}) or None,
        "modules_to_save": heads or None,
        "inference_mode": True,
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / CONFIG).write_text(json.dumps(config, indent=2))
    stored = {_PREFIX + key: tensor.detach().float().cpu().contiguous() for key, tensor in tensors.items()}
    save_file(stored, directory / WEIGHTS, {"format": "pt"})


def read_rank(directory: Path) -> int:
    config = _read_config(directory)
    return max([config["r"], *(config.get("rank_pattern") or {}).values()])


def stack(previous: Factors | None, current: Factors) -> Factors:
    """Factors of the summed rank, whose change is the sum of both changes."""
    if previous is None:
        return current
    down, up = current
    return torch.cat([previous[0].to(down), down], dim=-2), torch.cat([previous[1].to(up), up], dim=-1)


def merge(model: nn.Module, adapter: Adapter) -> None:
    for name, tensor in adapter.replaced.items():
        _get_replaceable_parameter(model, name, tensor).data.copy_(tensor)
    for name, factors in adapter.layers.items():
        merge_layer(model, name, factors)


def merge_layer(model: nn.Module, name: str, factors: Factors) -> None:
    """The sum is taken in float32, and rounded once to the weight's type."""
    module, weight = _get_module_and_weight(model, name, factors)
    weight.data = _compute_merged_weight(module, weight, factors)


@contextmanager
def apply_adapter(model: nn.Module, adapter: Adapter) -> Iterator[None]:
    """Inside, every row that passes through `model` gets the adapter's changes."""

    def add(down: Tensor, up: Tensor, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + (inputs[0].float() @ down.T @ up.T).to(output.dtype)

    def swap_in(weight: nn.Parameter, factors: Factors, module: nn.Module, inputs: Any) -> None:
        weight.data = _compute_merged_weight(module, weight, factors)

    with ExitStack() as undo:
        for name, tensor in adapter.replaced.items():
            weight = _get_replaceable_parameter(model, name, tensor)
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = tensor.to(weight)
        for name, factors in adapter.layers.items():
            module, weight = _get_module_and_weight(model, name, factors)
            if factors[0].ndim == 2:
                undo.enter_context(module.register_forward_hook(partial(add, *factors)))
            else:  # Experts are no modules of their own, so each layer's are merged for as long as it runs.
                restore = partial(setattr, weight, "data", weight.data)
                undo.callback(restore)
                undo.enter_context(module.register_forward_pre_hook(partial(swap_in, weight, factors)))
                undo.enter_context(module.register_forward_hook(lambda *_, restore=restore: restore()))
        yield


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or type(error).__name__  # The error's own text holds a path.
        raise Refused(f"The adapter is not a PEFT directory with safetensors weights ({reason}).") from None


def _read_config(directory: Path) -> dict[str, Any]:
    with _translate_read_errors():
        config = json.loads((directory / CONFIG).read_bytes())
    if config.get("peft_type") != "LORA" or any(config.get(name) for name in _VARIANTS):
        raise Unsupported("Only plain LoRA adapters can be served. Merge this one into its base model first.")
    return config


def _map_file_keys(shapes: Shapes, target_parameters: Iterable[str]) -> dict[str, str]:
    """For each name in `shapes`, the key of its factors in a file that adapts these stacks of experts."""
    targets = tuple(f".{_to_text_only_name(target)}" for target in target_parameters)
    experts = [
        name for name, shape in shapes.items() if len(shape) == 3 and f".{_to_text_only_name(name)}".endswith(targets)
    ]
    return {name: name for name, shape in shapes.items() if len(shape) == 2} | _map_wrapper_keys(experts)


def _map_wrapper_keys(parameters: list[str]) -> dict[str, str]:
    """`parameters` are in the model's order, in which PEFT wraps them from the inside out."""
    keys: dict[str, str] = {}
    outer: dict[str, int] = {}
    for name in reversed(parameters):
        module = name.rpartition(".")[0]
        keys[name] = module + _WRAPPED * outer.get(module, 0)
        outer[module] = outer.get(module, 0) + 1
    return keys


def _to_text_only_name(name: str) -> str:
    """What the text-only class calls a part of a multimodal model."""
    return name.replace("language_model.", "", 1)


def _build_saved_class_skeleton(base: ModelSource) -> nn.Module:
    import transformers  # Slow to import, and only writing needs it.

    with MODEL_BUILD_LOCK, torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(loading.locate(base), trust_remote_code=False)
        saved_class = getattr(transformers, (config.architectures or [""])[0], None)
        return saved_class(config) if saved_class else transformers.AutoModel.from_config(config)


def _compute_scale(config: dict[str, Any], name: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    alpha = next((a for p, a in patterns.items() if re.fullmatch(rf"(.*\.)?({p})", name)), config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _get_module_and_weight(model: nn.Module, name: str, factors: Factors) -> tuple[nn.Module, nn.Parameter]:
    path = name if factors[0].ndim == 3 else f"{name}.weight"
    return model.get_submodule(path.rpartition(".")[0]), model.get_parameter(path)


def _compute_merged_weight(module: nn.Module, weight: Tensor, factors: Factors) -> Tensor:
    change = factors[1].to(weight.device) @ factors[0].to(weight.device)
    return (weight.data + (change.mT if _is_transposed(module) else change)).to(weight.dtype).contiguous()


def _get_replaceable_parameter(model: nn.Module, name: str, tensor: Tensor) -> nn.Parameter:
    try:
        weight = model.get_parameter(name)
    except AttributeError:
        raise _make_mismatch_error(name) from None
    if weight.shape != tensor.shape:
        raise _make_mismatch_error(name)
    return weight


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's linear layer


def _is_transposed(module: nn.Module) -> bool:
    """Whether it holds its weights as [in, out]."""
    return _is_conv1d(module) or getattr(module, "is_transposed", False)


def _make_mismatch_error(name: str) -> Refused:
    return Refused(f"The adapter was made for another base model: its {name} does not fit this one.")
