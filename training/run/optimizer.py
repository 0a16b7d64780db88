"""AdamW on gradients that live in one buffer, so that zeroing, clipping and adding across ranks are one call each."""

import math

import torch
from torch import Tensor, nn

from training.model import sharding
from training.model.ranks import Ranks

MAX_GRADIENT_NORM = 1.0
WARMUP_RATIO = 0.05
PAGED_ADAM_NAMES = {"state1": "exp_avg", "state2": "exp_avg_sq"}  # in QLoRA checkpoints that 0.2.0 wrote on a GPU


def compute_learning_rate_factor(step: int, total: int) -> float:
    """Return the factor of the peak learning rate at step: linear warmup, then linear decay that never reaches zero."""
    warmup_steps = math.ceil(total * WARMUP_RATIO)
    return min((step + 1) / warmup_steps, (total - step) / (total - warmup_steps + 1))


class Optimizer:
    """Of a sharded parameter it updates this rank's part, whose gradient FSDP has already added up."""

    def __init__(self, parameters: dict[str, nn.Parameter], ranks: Ranks) -> None:
        self.parameters, self.ranks = parameters, ranks
        self._local = {name: sharding.get_local_shard(parameter) for name, parameter in parameters.items()}
        self._sharded = [name for name, parameter in parameters.items() if sharding.is_sharded(parameter)]
        unsharded = [parameter for parameter in parameters.values() if not sharding.is_sharded(parameter)]
        sizes = [parameter.numel() for parameter in unsharded]
        self.gradient = torch.zeros(sum(sizes), device=ranks.device)
        for parameter, part in zip(unsharded, self.gradient.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        self._snapshot: dict[str, Tensor] = {}  # earlier weights, on the CPU
        self.adam = torch.optim.AdamW(list(self._local.values()), weight_decay=0.0, fused=True)

    def zero_gradients(self) -> None:
        self.gradient.zero_()
        for name in self._sharded:
            self.parameters[name].grad = self._local[name].grad = None

    def update(self, rate: float) -> float:
        """Returns the gradient's norm. When that is not finite, nothing is changed."""
        self.ranks.reduce_sum(self.gradient)
        norm, shards = float(self.gradient.norm()), []
        for name in self._sharded:
            if (gradient := self.parameters[name].grad) is not None:
                shards.append(sharding.get_local_shard(gradient))
                self._local[name].grad = shards[-1]
        if self._sharded:
            local_norm = float(nn.utils.get_total_norm(shards))
            norm = math.sqrt(norm**2 + self.ranks.sum({"squares": local_norm**2})["squares"])
        if math.isfinite(norm):
            for gradient in [self.gradient, *shards] if norm > MAX_GRADIENT_NORM else ():
                gradient *= MAX_GRADIENT_NORM / norm
            self.adam.param_groups[0]["lr"] = rate
            self.adam.step()
        return norm

    def save_snapshot(self) -> None:
        self._snapshot = {name: local.detach().to("cpu", copy=True) for name, local in self._local.items()}

    @torch.no_grad()
    def move_toward_snapshot(self, fraction: float) -> None:
        """Undo `fraction` of the change in the weights since `save_snapshot`."""
        for name, local in self._local.items():
            local.lerp_(self._snapshot[name].to(local.device), fraction)

    def gather_state(self) -> dict[str, Tensor]:
        """Return the unsharded weights, snapshot and Adam state on the first rank. Every rank must call this."""
        tensors = {}
        for name, local in self._local.items():
            parts = {"weight": local, **self.adam.state.get(local, {})}
            if self._snapshot:
                parts["snapshot"] = self._snapshot[name].to(local.device)
            for part, value in parts.items():
                full_tensor = sharding.gather_shards(torch.as_tensor(value).detach(), self.parameters[name])
                if self.ranks.number == 0:
                    tensors[f"{part}/{name}"] = full_tensor.cpu().contiguous()
        return tensors

    @torch.no_grad()
    def restore(self, key: str, value: Tensor) -> None:
        part, _, name = key.partition("/")
        local, value = self._local[name], sharding.select_local_shard(value, self.parameters[name])
        if part == "weight":
            local.copy_(value)
        elif part == "snapshot":
            self._snapshot[name] = value.to("cpu", copy=True)
        else:
            self.adam.state[local][PAGED_ADAM_NAMES.get(part, part)] = value.to(local.device, torch.float32, copy=True)
