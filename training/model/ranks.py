"""The processes that share a run under `torchrun`. Each takes part of every step, and they add up what they find."""

import os
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

from inference.llm import loading

Item = TypeVar("Item")


class Ranks:
    def __init__(self) -> None:
        is_distributed = distributed.is_initialized()
        self.number = distributed.get_rank() if is_distributed else 0
        self.count = distributed.get_world_size() if is_distributed else 1
        self.device = loading.get_device()
        if self.device.type == "cuda":
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)

    def select_local(self, items: Sequence[Item]) -> list[Item]:
        return list(items[self.number :: self.count])

    def gather(self, items: list[Item]) -> list[Item]:
        """The items of all ranks, in the order that `select_local` took them in."""
        if self.count == 1:
            return items
        parts: list[list[Item]] = [[] for _ in range(self.count)]
        distributed.all_gather_object(parts, items)
        return [part[i] for i in range(max(map(len, parts))) for part in parts if i < len(part)]

    def reduce_sum(self, tensor: Tensor) -> None:
        if self.count > 1:
            distributed.all_reduce(tensor)

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """Every rank must give the same names in the same order."""
        tensor = torch.tensor(list(values.values()), dtype=torch.float64, device=self.device)
        self.reduce_sum(tensor)
        return dict(zip(values, tensor.tolist(), strict=True))
