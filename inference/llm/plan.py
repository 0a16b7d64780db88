"""How a model will be held, and in how much memory, worked out before any weight is read."""

import logging
import os
from typing import Any

import psutil
import torch

from inference.architecture import Architecture
from inference.backend import MODEL_BUILD_LOCK
from inference.devices import get_memory_budget
from inference.errors import Refused
from inference.llm import adapters, loading, modules
from inference.llm.families.checkpoint import CheckpointReader
from inference.llm.families.description import Decoder, UnsupportedArchitectureError
from inference.llm.families.registry import describe
from inference.llm.kernels.compiler import CompileError
from inference.llm.kernels.formats import FLOAT32, GROUP, INT8, MXFP4, SCHEMES, Scheme
from inference.llm.kernels.targets import Target, select_target
from inference.llm.runners.base import BLOCK, Runner, count_blocks
from inference.llm.runners.batch import Capacity
from inference.llm.runners.fused import FusedRunner
from inference.llm.runners.packer import Packer
from inference.llm.runners.paged import select_runner_class
from inference.llm.weights import open_weight_cache
from inference.protocol import ModelSpec

SMALL_CACHE_BYTES = 512 * 2**20  # A KV cache may always want this much, and so may twice the recurrent states.
MIN_CACHE_TOKENS = 4096
MIN_SLOTS, MAX_SLOTS = 4, 192
BUDGET_SHARE = 1 / 4  # the most of the engine's memory that one model's caches take, so that other models fit
log = logging.getLogger(__name__)


class LoadPlan:
    """`build` changes the plan if the kernels turn out not to compile."""

    path: str  # what computes the model, for people to read
    memory_bytes: int
    context_length: int

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._files = spec, loading.locate(spec.source)
        self._skeleton = loading.build_skeleton(spec.source, loading.load_config(spec.source))
        self._architecture = Architecture.from_model(self._skeleton)
        self.parameters = self._architecture.parameters
        self.linear_shapes = adapters.get_adaptable_shapes(self._skeleton)
        self._on_cpu = loading.get_device().type == "cpu"
        self._choose(select_target() if self._on_cpu else None, "WHETSTONE_KERNELS is off")

    @property
    def fused(self) -> bool:
        return self._decoder is not None

    def build(self) -> Runner:
        try:
            return self._build()
        except CompileError as error:
            self._choose(None, f"they did not compile: {error}")
            log.warning("%s is served by %s", self._spec.name, self.path)
            return self._build()

    def _choose(self, target: Target | None, fallback_reason: str) -> None:
        self._target = target
        self._scheme = self._choose_scheme()
        self._decoder: Decoder | None = None
        try:
            if not target:
                raise UnsupportedArchitectureError(fallback_reason)
            self._decoder = self._describe()
            self.path = f"fused kernels, {target.title}, {self._scheme.name}"
        except UnsupportedArchitectureError as reason:
            weight_format = self._scheme.name if self._scheme.quantized else str(self._dtype).removeprefix("torch.")
            where = f"(no fused kernels: {reason})" if self._on_cpu else "on the GPU"
            self.path = f"transformers, {weight_format} {where}"
        self._compute_cache_sizes()

    def _choose_scheme(self) -> Scheme:
        spec, scheme = self._spec, SCHEMES.get(self._spec.quantize, FLOAT32)
        if not self._on_cpu:
            # LLM.int8 is slower than bfloat16, so it is only for a model that would not fit otherwise. transformers
            # cannot apply bitsandbytes to GGUF, or to weights that are quantized already.
            fits_unquantized = 2 * self.parameters < (1 - BUDGET_SHARE) * _get_memory_limit()
            return (
                FLOAT32
                if (scheme == INT8 and fits_unquantized) or self._files.is_file() or self._prequantized
                else scheme
            )
        # A quantized GGUF file is unpacked as it is read. By default, int8 keeps it small at no real loss.
        small_gguf = self._files.is_file() and self._files.stat().st_size < 1.5 * self.parameters
        scheme = INT8 if small_gguf and spec.quantize == "none" and spec.dtype is None else scheme
        return scheme if self._target else FLOAT32

    def _describe(self) -> Decoder:
        if self._prequantized not in ("", MXFP4.name):
            raise UnsupportedArchitectureError(f"its weights are in {self._prequantized}")
        if self._spec.dtype == "bfloat16" and not self._scheme.quantized:
            raise UnsupportedArchitectureError("they do not compute in bfloat16")
        with MODEL_BUILD_LOCK:
            return describe(self._skeleton)

    @property
    def _prequantized(self) -> str:
        return loading.get_quantization_method(self._skeleton.config)

    @property
    def _dtype(self) -> torch.dtype:
        """Of activations."""
        in_kernels = self.fused or (self._on_cpu and self._scheme.quantized)
        return torch.float32 if in_kernels else loading.select_dtype(self._spec.dtype)

    def _compute_cache_sizes(self) -> None:
        architecture, decoder, weights = self._architecture, self._decoder, self._estimate_weight_bytes()
        float16 = bool(decoder and self._scheme.quantized and self._target and self._target.converts_float16)
        numbers = decoder.cached_numbers if decoder else 2 * architecture.layers * architecture.keys
        per_token = max(1, numbers) * (2 if float16 else self._dtype.itemsize)
        per_slot = 4 * decoder.state_numbers if decoder else 0
        available_bytes = int(min(BUDGET_SHARE * get_memory_budget(), 0.9 * (_get_memory_limit() - weights)))
        for_states = min(available_bytes // 2, max(2 * SMALL_CACHE_BYTES, weights // 4))
        slots = min(max(for_states // per_slot, MIN_SLOTS), MAX_SLOTS) if per_slot else 0
        blocks = count_blocks(
            _choose_cache_tokens(architecture.context, per_token, available_bytes - slots * per_slot, self._on_cpu)
        )
        self.context_length = min(architecture.context, blocks * BLOCK)
        self._capacity = Capacity(blocks, self.context_length, slots, float16)
        self.memory_bytes = weights + blocks * BLOCK * per_token + slots * per_slot

    def _estimate_weight_bytes(self) -> int:
        quantized = modules.select_quantized_weights(self._skeleton, self._scheme) if self._scheme.quantized else {}
        sizes = []
        for weight, scheme in quantized.values():
            stacked, outer = weight.ndim == 3, len(weight) >= self._architecture.vocabulary
            if self._on_cpu or not (stacked or outer):  # bitsandbytes leaves those as they are.
                stays_mxfp4 = self.fused and stacked and self._prequantized == MXFP4.name
                sizes.append((weight, MXFP4 if stays_mxfp4 else scheme))
        unquantized_parameters = self.parameters - sum(weight.numel() for weight, _ in sizes)
        stays_bfloat16 = self.fused and not self._scheme.quantized and self._architecture.dtype == "bfloat16"
        packed = sum(w.numel() * s.bits // 8 + w.numel() // GROUP + 8 * w[..., 0].numel() for w, s in sizes)
        return packed + unquantized_parameters * (2 if stays_bfloat16 else self._dtype.itemsize)

    def _build(self) -> Runner:
        source, scheme, target = self._spec.source, self._scheme, self._target
        identity = (
            f"{loading.compute_fingerprint(self._files)} {scheme.name} {self.fused}" if scheme.quantized else None
        )
        if self._decoder and target:
            with open_weight_cache(identity) as store:
                packer = Packer(self._skeleton, CheckpointReader(source, self._skeleton), store, scheme, target)
                return FusedRunner(self._decoder, packer, self._capacity)
        if not self._on_cpu:
            model = self._load_on_gpu()
        elif scheme.quantized and target:
            with open_weight_cache(
                identity
            ) as store:  # In their own type, weights are mapped from the file, not copied.
                model = modules.quantize_modules(loading.load_model(source, "auto"), scheme, store, target)
        else:
            model = loading.load_model(source, self._dtype)
        return select_runner_class(model)(model, self._capacity.blocks)

    def _load_on_gpu(self) -> Any:
        from transformers import BitsAndBytesConfig

        options: dict[str, Any] = {"device_map": {"": loading.get_device()}}
        if self._scheme.quantized:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_8bit=self._scheme.bits == 8,
                load_in_4bit=self._scheme.bits == 4,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=self._dtype,
            )
        return loading.load_model(self._spec.source, self._dtype, **options)


def _get_memory_limit() -> int:
    """The engine's budget, or what the device has free if that is less."""
    on_gpu = loading.get_device().type == "cuda"
    return min(get_memory_budget(), torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available)


def _choose_cache_tokens(context: int, per_token: int, available_bytes: int, on_cpu: bool) -> int:
    """Return the KV cache size in tokens: 2 to 32 contexts on a CPU and 32 on a GPU, within `available_bytes`."""
    if setting := os.environ.get("WHETSTONE_CACHE_TOKENS"):
        if not setting.isdecimal() or int(setting) < 64:
            raise Refused(f"WHETSTONE_CACHE_TOKENS must be a whole number of at least 64, not {setting!r}.")
        return int(setting)
    target_tokens = min(32 * context, max(2 * context, SMALL_CACHE_BYTES // per_token)) if on_cpu else 32 * context
    return max(min(context, MIN_CACHE_TOKENS), min(target_tokens, available_bytes // per_token))
