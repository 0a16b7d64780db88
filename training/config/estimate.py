"""Choosing precision, micro-batch, gradient checkpointing and sharding to fit the devices, and what that costs."""

import math
from dataclasses import dataclass

from inference.architecture import Architecture
from training.config.settings import Settings
from training.config.workload import Workload

MB = 2**20
RUNTIME_MB = {False: 560, True: 200}  # the libraries in RAM; on a GPU, their workspaces
GPU_MICRO_TOKENS = 16_384
MIN_MICRO_BATCH_TOKENS = {False: 128, True: 1024}  # Below this, checkpointing is the cheaper way to save memory.
MAX_MEMORY_UTILIZATION = 0.9
ROLLOUT_CACHE_MB = 100  # the part of its KV cache that a step of sampling touches


@dataclass(frozen=True)
class Device:
    gpu: bool
    free_mb: float
    fast_bfloat16: bool
    flops: float  # a second, in training


@dataclass(frozen=True)
class MemoryPlan:
    precision: str = "float32"
    micro_tokens: int = 512
    checkpointing: bool = False
    memory_mb: int = 0
    operations: float = 0  # floating-point, of the training steps
    seconds: float = 0
    steps: int = 0
    fits: bool = True
    sharded: bool = False  # the blocks are split across the devices


def count_steps(examples: int, settings: Settings) -> int:
    per_epoch = settings.description.steps_per_epoch or math.ceil(examples / settings.batch_size)
    return math.ceil(round(per_epoch * settings.epochs, 6))


@dataclass(frozen=True)
class Estimator:
    settings: Settings
    shape: Architecture
    workload: Workload
    device: Device
    guide: Architecture | None = None  # the teacher or the reward model

    def plan(self) -> MemoryPlan:
        """Return the fastest plan that fits in memory, or the smallest one with `fits` false."""
        gpu, precision = self.device.gpu, self.settings.precision
        if precision == "auto":
            precision = "bfloat16" if self.device.fast_bfloat16 else "float32"
        max_micro_tokens = GPU_MICRO_TOKENS if gpu else self.settings.description.cpu_micro_tokens
        sizes = [size for n in range(8) if (size := max_micro_tokens >> n) >= MIN_MICRO_BATCH_TOKENS[gpu]]
        candidates = [
            (precision, size, recompute, sharded)
            for sharded in ((False, True) if self._can_shard() else (False,))
            for recompute in (False, True)
            for size in sizes
        ]
        fitting = next(
            (
                candidate
                for candidate in candidates
                if self.estimate_memory_mb(*candidate) <= self.device.free_mb * MAX_MEMORY_UTILIZATION
            ),
            None,
        )
        candidate = fitting or candidates[-1]
        steps = count_steps(self.workload.examples, self.settings)
        operations = self._estimate_training_flops(steps, recompute=candidate[2])
        scoring = (
            2 * self.workload.held_out * self._estimate_forward_flops() * (1 + self.settings.description.on_policy * 4)
        )
        seconds = (operations + scoring) / (self.device.flops * self.settings.devices)
        return MemoryPlan(
            *candidate[:3],
            round(self.estimate_memory_mb(*candidate)),
            operations,
            seconds,
            steps,
            bool(fitting),
            candidate[3],
        )

    def _can_shard(self) -> bool:
        """Not where ranks sample different answers, since each token would gather all weights, nor 4-bit weights."""
        settings = self.settings
        decoder = settings.description.makes in ("causal", "reward") and not self.shape.encoder
        return settings.devices > 1 and decoder and settings.tuning != "qlora" and not settings.description.on_policy

    def estimate_memory_mb(self, precision: str, micro_tokens: int, recompute: bool, sharded: bool = False) -> float:
        """Return the peak memory on each device, in MB."""
        settings, shape, workload = self.settings, self.shape, self.workload
        size = 4 if precision == "float32" else 2
        blocks = shape.block_parameters / (settings.devices if sharded else 1)
        if settings.tuning == "full":
            trained = blocks + shape.embedding_parameters
            weights = 4.0 * trained * (1 + settings.needs_reference)
            weights += 4 * shape.embedding_parameters * 2  # their gradient, before it is added up
            weights += (size == 2 and not sharded) * 2 * blocks  # the copies that the arithmetic uses
        else:
            trained = settings.lora_rank * (shape.lora_width + shape.expert_lora_width)
            packed = 0.52 if settings.tuning == "qlora" else size
            weights = packed * blocks + size * shape.embedding_parameters + 4 * trained
            if settings.description.on_policy and not self.device.gpu:  # the quantized copy that samples
                weights += min(packed, 1) * shape.parameters + ROLLOUT_CACHE_MB * MB
        weights += 12 * trained  # the gradient, and Adam's two moments
        if settings.is_guarded and not self.device.gpu:
            weights += 4 * trained  # the snapshot of the last healthy weights
        weights += size * self.guide.parameters if self.guide else 0
        weights += sharded * (2 * size + 8) * shape.block_parameters / shape.layers  # gathered blocks, and a gradient

        per_step = math.ceil(min(settings.batch_size, workload.examples) / settings.devices) * workload.tokens
        tokens = max(workload.largest, min(micro_tokens, 1.15 * per_step)) + workload.shared
        copies = 2 + min(2.0, workload.largest / 400)  # of the keys and values, across blocks of attention
        per_layer = size * tokens * (7 * shape.width + (2 + 2 * shape.gated) * shape.inner + 2 * copies * shape.keys)
        activations = per_layer * (2 if recompute else shape.layers + 1)
        activations += recompute * size * tokens * shape.width * shape.layers
        logits = 4 * 3 * min(2**26 if self.device.gpu else 2**20, tokens * shape.vocabulary)
        if settings.description.guide == "teacher":
            logits += 4 * 8 * 64 * shape.vocabulary
        if not self.device.gpu:  # The allocator leaves gaps, and the file stays mapped beside weights made from it.
            activations *= 1.2
            weights += 2 * shape.block_parameters * (settings.tuning != "lora")
        # On a CPU the file's pages count too, while the weights are converted.
        loading = 0 if self.device.gpu else (size + 2) * shape.parameters * (size != 2 or bool(shape.experts))
        return RUNTIME_MB[self.device.gpu] + max(loading, weights + activations + logits) / MB

    def _estimate_forward_flops(self, shape: Architecture | None = None) -> float:
        """The operations of one pass over a mean example."""
        shape, workload = shape or self.shape, self.workload
        tokens = workload.tokens + workload.shared / min(self.settings.batch_size, 8)
        attention = (
            2 * shape.layers * shape.width * min(workload.tokens + 128, self.settings.get_length_limit(shape.context))
        )
        output = 2 * workload.read * shape.vocabulary * shape.width * self.settings.description.output_share
        return (
            tokens * (2 * shape.active_block_parameters + attention) + output
        ) * self.settings.description.time_factor

    def _estimate_training_flops(self, steps: int, recompute: bool) -> float:
        settings, forward = self.settings, self._estimate_forward_flops()
        step_flops = forward * ((3 if settings.tuning == "full" else 2.2) + recompute)
        guide = self._estimate_forward_flops(self.guide) if self.guide else 0
        description = settings.description
        # Sampling an answer runs at a fraction of the speed of scoring it.
        step_flops = description.passes * step_flops + 5 * forward * description.on_policy
        example_count = min(steps * settings.batch_size, self.workload.examples * math.ceil(settings.epochs))
        cached_reference = description.reference and not description.on_policy
        return example_count * (step_flops + guide) + cached_reference * forward * min(
            example_count, self.workload.examples
        )
