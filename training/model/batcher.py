"""Doing a step's work in micro-batches that fit in memory."""

import gc
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TypeVar

import torch

from inference.errors import Refused
from training.config.estimate import MemoryPlan
from training.data.packing import Example, Pack, split_micro_batches
from training.model.base import Trainable
from training.model.ranks import Ranks

Result = TypeVar("Result")


class MicroBatcher:
    def __init__(self, network: Trainable, plan: MemoryPlan, ranks: Ranks) -> None:
        self.network, self.ranks, self.sharded = network, ranks, plan.sharded
        self.tokens = plan.micro_tokens
        self.notes: list[str] = []
        if plan.checkpointing:
            network.enable_checkpointing()

    def map_micro_batches(
        self,
        examples: Sequence[Example],
        function: Callable[[list[Example], Pack], Result],
        reset: Callable[[], object] = lambda: None,
    ) -> list[Result]:
        """`function` on every micro-batch.

        When memory runs out, all of it is done again from `reset`, in smaller ones.
        """
        while True:
            groups = list(split_micro_batches(examples, self.tokens, self.network.shares_prefixes))
            padding_batches = self._build_padding_batches(groups) if self.sharded else []
            results = []
            reset()
            try:
                for group in groups:
                    results.append(function(group, Pack(group, self.network.device)))
                for group in padding_batches:
                    function(group, Pack(group, self.network.device, weight=0.0))
                return results
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.sharded:  # The other ranks are in the middle of a pass, so this one cannot start again.
                    raise Refused("Memory ran out. Lower the maximum length, or use more GPUs.") from None
            gc.collect()  # The failed pass's tensors hang on its traceback.
            torch.cuda.empty_cache()
            self._reduce_memory_use(groups[len(results)])

    def _build_padding_batches(self, groups: list[list[Example]]) -> list[list[Example]]:
        """Micro-batches to compute and ignore, since every rank of a sharded model must make as many passes."""
        smallest = min((example for group in groups for example in group), key=lambda e: e.size, default=None)
        max_batch_count, example = max(self.ranks.gather([(len(groups), smallest)]), key=itemgetter(0))
        return [[example]] * (max_batch_count - len(groups)) if example else []

    def _reduce_memory_use(self, failed: list[Example]) -> None:
        if len(failed) > 1:
            self.tokens = max(1, min(self.tokens, sum(example.size for example in failed)) // 2)
            self.notes.append(f"Memory ran out. Trying again with micro-batches of {self.tokens:,} tokens.")
        elif not self.network.checkpointing:
            self.network.enable_checkpointing()
            self.notes.append("Memory ran out. Trying again with gradient checkpointing.")
        else:
            raise Refused(
                f"One record of {failed[0].size:,} tokens does not fit in memory by itself. "
                "Lower the maximum length, or use QLoRA or a smaller model."
            )


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
