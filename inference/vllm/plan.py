"""Which GPUs a vLLM server gets, how much of them, in what precision, and with how many adapter slots."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inference.devices import USABLE_MEMORY_FRACTION, Gpu, InsufficientMemoryError
from inference.errors import Refused, Unsupported
from inference.protocol import ModelSpec
from inference.vllm.footprint import Footprint

GB = 2**30
OVERHEAD_BYTES = 3 * GB  # on each GPU: activations, CUDA graphs and the CUDA context
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM's --max-lora-rank accepts
SPARE_RANK = 64  # reserved where it is cheap, so that a new adapter does not restart the server
MAX_ADAPTER_SLOTS = 4
SPARE_LORA_FRACTION = 1 / 4  # of the memory beyond the minimum, the most that spare adapter slots may take
MIN_CACHE_TOKENS, TARGET_CACHE_TOKENS = 8192, 2**18
MIN_SEQUENCES, MAX_SEQUENCES = 4, 256


class LoraCapacity(NamedTuple):
    rank: int  # 0: LoRA is off
    slots: int  # different adapters in one batch


NO_LORA = LoraCapacity(0, 0)


@dataclass(frozen=True)
class Placement:
    """Sizes are those on each GPU."""

    gpus: int  # the degree of tensor parallelism; 0 on a CPU
    min_bytes: int
    target_bytes: int
    cache_bytes: int  # of `target_bytes`
    fp8: bool = False  # the weights are quantized as they load
    lora: LoraCapacity = NO_LORA
    state_bytes: int = 0  # recurrent state of one sequence

    @property
    def total_bytes(self) -> int:
        return self.target_bytes * max(1, self.gpus)

    def count_max_sequences(self, granted_bytes: int) -> int:
        """Return `--max-num-seqs` for a server that gets `granted_bytes` instead of `target_bytes`.

        vLLM does not start a hybrid model unless its cache has a state block for each sequence. Half of the cache is
        left for attention.
        """
        if not self.state_bytes:
            return MAX_SEQUENCES
        cache_bytes = self.cache_bytes - (self.target_bytes - granted_bytes)
        return max(1, min(cache_bytes // (2 * self.state_bytes), MAX_SEQUENCES))


def round_up_rank(rank: int) -> int:
    if rank > LORA_RANKS[-1]:
        raise Unsupported(
            f"The adapter's rank is {rank}, and vLLM takes {LORA_RANKS[-1]}. Export it merged, and add that."
        )
    return min(allowed for allowed in LORA_RANKS if allowed >= rank) if rank else 0


def plan_placement(
    spec: ModelSpec, footprint: Footprint, gpus: Sequence[Gpu], budget_bytes: float = math.inf, adapter_rank: int = 0
) -> Placement:
    """Choose the fewest GPUs that hold the unquantized weights and one adapter of `adapter_rank`, or else FP8.

    Further adapter slots never cost a GPU or precision. A model that needs less than half of each GPU takes no more,
    so that the arena can serve two side by side.
    """
    planner = _Planner(spec, footprint, round_up_rank(adapter_rank))
    if not gpus:
        return planner.plan_on_cpu()
    card_bytes = USABLE_MEMORY_FRACTION * min(gpu.total_bytes for gpu in gpus)
    max_count = 1 if any(gpu.is_mig for gpu in gpus) else len(gpus)  # A process can use only one MIG device.
    counts = [count for count in (1, 2, 4, 8, 16) if count <= max_count and footprint.head_count % count == 0]
    can_quantize = spec.quantize != "none" and not footprint.architecture.quantization
    for fp8 in (False, True) if can_quantize else (False,):
        for count in counts:
            if placement := planner.plan_on_gpus(count, min(card_bytes, budget_bytes / count), fp8):
                return placement
    required_bytes = planner.count_fixed_bytes(1, can_quantize, planner.required_lora) + planner.min_cache_bytes
    subject = f"{spec.name}, with an adapter of rank {adapter_rank}," if adapter_rank else spec.name
    remedy = "Export it merged, and add that." if adapter_rank else "Use an AWQ or GPTQ checkpoint, or a smaller model."
    raise Refused(
        f"{subject} needs about {required_bytes / GB:,.0f} GB of GPU memory, and the engine has {max_count} of "
        f"{min(card_bytes, budget_bytes) / GB:,.0f} GB. {remedy}"
    )


def choose_gpus(name: str, placement: Placement, gpus: Sequence[Gpu]) -> tuple[list[Gpu], int]:
    """Return the GPUs with the most free memory, and the bytes of each that vLLM may take. Its cache shrinks to fit."""
    chosen = sorted(gpus, key=lambda gpu: -gpu.free_bytes)[: placement.gpus]
    # vLLM measures what is free after it has made its CUDA context.
    free_bytes = min(gpu.free_bytes for gpu in chosen) - GB
    if free_bytes < placement.min_bytes:
        raise InsufficientMemoryError(
            f"{name} needs {placement.min_bytes / GB:,.1f} GB of a GPU, and {max(0, free_bytes) / GB:,.1f} GB are "
            "free. A training job or another model holds the rest. Try again when it has finished."
        )
    return chosen, min(placement.target_bytes, free_bytes)


class _Planner:
    """The memory arithmetic for one model. Cache sizes are those of all GPUs together."""

    def __init__(self, spec: ModelSpec, footprint: Footprint, rank: int) -> None:
        self.footprint, self.model = footprint, footprint.architecture
        self.required_lora = LoraCapacity(rank, 1 if rank else 0)
        self.itemsize = 4 if spec.dtype == "float32" else 2
        context = self.model.context
        target_tokens = _read_setting("WHETSTONE_CACHE_TOKENS") or max(context, min(TARGET_CACHE_TOKENS, 64 * context))
        self.min_cache_bytes = self._count_cache_bytes(min(context, MIN_CACHE_TOKENS, target_tokens), MIN_SEQUENCES)
        self.shared_cache_bytes = self._count_cache_bytes(min(context, 4 * MIN_CACHE_TOKENS), 4 * MIN_SEQUENCES)
        self.target_cache_bytes = self._count_cache_bytes(target_tokens, MAX_SEQUENCES // 4)

    def plan_on_cpu(self) -> Placement:
        if self.required_lora.rank and self.model.experts:
            raise Unsupported("vLLM has LoRA for a mixture of experts only on a GPU. Export it merged, and add that.")
        default_gb = min(4, math.ceil(self.target_cache_bytes / GB))
        cache_bytes = GB * int(_read_setting("VLLM_CPU_KVCACHE_SPACE") or default_gb)
        lora = next(self._iter_lora_capacities())
        total_bytes = int(self.count_fixed_bytes(1, False, lora)) - OVERHEAD_BYTES + cache_bytes
        return Placement(0, total_bytes, total_bytes, cache_bytes, False, lora, self.footprint.state_bytes)

    def plan_on_gpus(self, count: int, capacity: float, fp8: bool) -> Placement | None:
        """Return None if the model does not fit on `count` GPUs, of which it may take `capacity` bytes each."""
        required_bytes = self.count_fixed_bytes(count, fp8, self.required_lora)
        spare_bytes = capacity - required_bytes - self.min_cache_bytes / count
        if spare_bytes < 0:
            return None
        lora = next(
            lora
            for lora in self._iter_lora_capacities()
            if self.count_fixed_bytes(count, fp8, lora) <= required_bytes + SPARE_LORA_FRACTION * spare_bytes
        )
        fixed_bytes = self.count_fixed_bytes(count, fp8, lora)
        if fixed_bytes + self.shared_cache_bytes / count <= capacity / 2:
            capacity /= 2
        target_bytes = min(fixed_bytes + self.target_cache_bytes / count, capacity)
        min_bytes = fixed_bytes + self.min_cache_bytes / count
        sizes = int(min_bytes), int(target_bytes), int(target_bytes - fixed_bytes)
        return Placement(count, *sizes, fp8, lora, self.footprint.state_bytes // count)

    def count_fixed_bytes(self, count: int, fp8: bool, lora: LoraCapacity) -> float:
        """Return what each of `count` GPUs needs apart from the cache."""
        model, footprint = self.model, self.footprint
        if model.quantization:
            weight_bytes = footprint.file_bytes
        elif fp8:
            weight_bytes = model.block_parameters + 2 * model.embedding_parameters
        else:
            weight_bytes = model.parameters * self.itemsize
        replicated = footprint.replicated_lora_elements
        lora_elements = replicated + (footprint.lora_elements - replicated) / count
        return OVERHEAD_BYTES + weight_bytes / count + lora.slots * lora.rank * lora_elements * self.itemsize

    def _iter_lora_capacities(self) -> Iterator[LoraCapacity]:
        """Yield the adapter capacities to try, largest first. The last is the required one."""
        required_rank = self.required_lora.rank
        # LoRA limits vLLM's choice of kernels for experts, so a mixture of experts has it only when it is tuned.
        if required_rank or not self.model.experts:
            min_rank = required_rank or LORA_RANKS[1]
            ranks = [rank for rank in reversed(LORA_RANKS) if min_rank <= rank <= max(SPARE_RANK, min_rank)]
            yield from (LoraCapacity(rank, MAX_ADAPTER_SLOTS) for rank in ranks)
            yield LoraCapacity(min_rank, 2)
        yield self.required_lora

    def _count_cache_bytes(self, tokens: float, sequences: int) -> float:
        return tokens * self.footprint.kv_elements * self.itemsize + 2 * sequences * self.footprint.state_bytes


def _read_setting(name: str) -> float:
    try:
        return float(os.environ.get(name) or 0)
    except ValueError:
        raise Refused(f"{name} must be a number.") from None
