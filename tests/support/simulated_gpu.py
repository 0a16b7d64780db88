"""A second device on the CPU, which fails where CUDA would and counts what would make the host wait for a GPU.

Tensors on it compute on the CPU, and their storage is marked. It sees the calls that Python makes to torch, and so not
the inside of a backward pass.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("cpu", 1)
HOST = torch.device("cpu")
_READS = {"item", "tolist", "__float__", "__int__", "__index__", "__bool__", "equal", "allclose"}
_DATA_DEPENDENT_SHAPES = {"nonzero", "unique", "bincount", "masked_select"}
_INDEXING = {"__getitem__", "__setitem__"}


def is_on_device(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "is_on_device", False)


def _mark(value):
    if isinstance(value, Tensor):
        value.untyped_storage().is_on_device = True
    return value


def _is_device_argument(value):
    return isinstance(value, torch.device) and value == DEVICE


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reset_counts()

    def reset_counts(self):
        self.transfers = Counter()  # by the name of the function
        self.transferred_elements = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        leaves = tree_leaves((arguments, options))
        on_device = [leaf for leaf in leaves if is_on_device(leaf)]
        if name == "__get__" and function.__self__ is Tensor.device and on_device:
            return DEVICE
        if name in ("to", "cpu"):
            return self._move(function, arguments, options, leaves)
        if name in ("__set__", "_parse_to", "_has_compatible_shallow_copy_type"):  # the steps of `Module.to`
            return function(*arguments, **options)
        if name == "copy_":
            if is_on_device(arguments[1]) and not is_on_device(arguments[0]):
                self._count(name, arguments[1].numel())
            return function(*arguments, **options)
        if on_device:
            self._check(name, arguments, options, leaves, on_device)
        is_created_on_device = any(map(_is_device_argument, leaves))
        result = function(*_to_host_device(arguments), **_to_host_device(options))
        if is_created_on_device and isinstance(result, Tensor) and name in ("as_tensor", "asarray") and not on_device:
            result = result.clone()
        return tree_map(_mark, result) if (on_device or is_created_on_device) and _holds_tensors(result) else result

    def _move(self, function, arguments, options, leaves):
        tensor, targets = arguments[0], [leaf for leaf in leaves[1:] if isinstance(leaf, Tensor | torch.device | str)]
        result = function(*_to_host_device(arguments), **_to_host_device(options))
        if function.__name__ == "cpu":
            ends_on_device = False
        elif targets:
            ends_on_device = is_on_device(targets[0]) or _is_device_argument(targets[0])
        else:
            ends_on_device = is_on_device(tensor)
        if ends_on_device != is_on_device(tensor):
            result = result.clone()
            if not ends_on_device:
                self._count(function.__name__, tensor.numel())
        return _mark(result) if ends_on_device else result

    def _check(self, name, arguments, options, leaves, on_device):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a tensor on a GPU."
        on_host = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim and not is_on_device(leaf)]
        if name in _INDEXING:  # An index may be on the host.
            indices = tree_leaves(arguments[1])
            on_host = [leaf for leaf in on_host if not any(leaf is index for index in indices)]
            if any(is_on_device(index) and index.dtype == torch.bool for index in indices):
                self._count("boolean index", 1)
        assert not on_host, f"{name} mixes a tensor on the GPU with one of shape {tuple(on_host[0].shape)} on the CPU."
        repeats_by_tensor = name == "repeat_interleave" and len(on_device) > 1 and "output_size" not in options
        if name in _READS:
            self._count(name, on_device[0].numel())
        elif name in _DATA_DEPENDENT_SHAPES or repeats_by_tensor:
            self._count(name, 1)

    def _count(self, name, elements):
        self.transfers[name] += 1
        self.transferred_elements += elements


def _to_host_device(value):
    return tree_map(lambda leaf: HOST if _is_device_argument(leaf) else leaf, value)


def _holds_tensors(value):
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
