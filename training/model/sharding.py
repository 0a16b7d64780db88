"""Splitting a model's blocks across the ranks with FSDP2, for a run that does not fit on one device.

Only the blocks' own weights are sharded, with their gradients and Adam's moments. Embeddings, heads and LoRA factors
stay whole on every rank. Each pass through the model gathers weights, so all ranks must make the same passes.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer


def shard(model: Any, device: torch.device, dtype: torch.dtype, all_weights: bool) -> None:
    """Move a model from the CPU to the devices, a block at a time. With `all_weights`, they become float32."""
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(dtype if all_weights else None, torch.float32, cast_forward_inputs=False)
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    split = {p for block in blocks for p in block.parameters() if all_weights or not p.requires_grad}
    unsharded = set(model.parameters()) - split
    for parameter in unsharded:
        parameter.data = parameter.data.to(device, torch.float32 if all_weights else None)
    for module in [*blocks, model.base_model]:
        if all_weights and module in blocks:
            module.float()
        sharded: Any = fully_shard(
            module, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=unsharded
        )
        sharded.set_gradient_divide_factor(1.0)  # The loss is already divided by the counts of all ranks.
        sharded.set_force_sum_reduction_for_comms(True)


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def get_local_shard(tensor: Tensor) -> Tensor:
    """This rank's part, which shares the tensor's memory."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def gather_shards(part: Tensor, like: Tensor) -> Tensor:
    """Return the full tensor of which each rank holds `part`, split as `like` is. Every rank must call this."""
    if not isinstance(like, DTensor) or not part.ndim:
        return part
    joined = DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return joined.full_tensor()


def select_local_shard(full_tensor: Tensor, like: Tensor) -> Tensor:
    """Return this rank's shard of full_tensor, split as `like` is."""
    if not isinstance(like, DTensor) or not full_tensor.ndim:
        return full_tensor
    return distribute_tensor(full_tensor, like.device_mesh, like.placements, src_data_rank=None).to_local()


def gather_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The model's state on the first rank's CPU, and nothing on the others. Every rank must call this."""
    weights: dict[str, Tensor] = {}
    copies: dict[Any, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        full_tensor = gather_shards(get_local_shard(tensor), tensor)
        if distributed.get_rank() == 0:  # Tied weights stay one tensor, by which transformers knows them.
            weights[name] = copies.setdefault(id(tensor), full_tensor.detach().cpu())
    return weights
