"""Reading a checkpoint a piece at a time, by the names of its transformers skeleton."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from inference.errors import Refused
from inference.llm import loading
from inference.protocol import ModelSource

_CHUNK_ELEMENTS = 2**22  # weights
_RENAMED = loading.TEXT_NAMES | {
    r"block_sparse_moe\.(gate\.|experts\.\d)": r"mlp.\1",  # Mixtral
    r"(experts\.\d+)\.w1": r"\1.gate_proj",
    r"(experts\.\d+)\.w2": r"\1.down_proj",
    r"(experts\.\d+)\.w3": r"\1.up_proj",
    r"moe\.input_linear\.weight": "moe.experts.gate_up_proj",  # Granite
    r"moe\.output_linear\.weight": "moe.experts.down_proj",
    r"moe\.router\.layer": "moe.router",
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}


@dataclass(frozen=True)
class _StoredTensor:
    """Rows of a safetensors file. The library's own slices either read the whole tensor or keep the file mapped."""

    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        if self.dtype not in _TYPES:
            raise ValueError(f"it holds weights of the type {self.dtype}.")
        tensor = torch.empty(stop - start, *self.shape[1:], dtype=_TYPES[self.dtype])
        with self.file.open("rb") as file:
            file.seek(self.offset + start * math.prod(self.shape[1:]) * tensor.itemsize)
            if file.readinto(tensor.view(torch.uint8).numpy().data) < tensor.nbytes:
                raise ValueError(f"{self.file.name} is cut short.")
        return tensor


def _iter_stored_tensors(path: Path) -> Iterator[tuple[str, _StoredTensor]]:
    with safe_open(path, "pt", backend="pread") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for key in checked.offset_keys():
            entry = header[key]
            yield key, _StoredTensor(path, file.tell() + entry["data_offsets"][0], entry["dtype"], entry["shape"])


class CheckpointReader:
    """Opens nothing until a tensor is asked for. Each is checked against the skeleton's shape."""

    def __init__(self, source: ModelSource, skeleton: Any) -> None:
        self._source, self._skeleton = source, skeleton
        self._shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read_tensor(self, name: str) -> torch.Tensor:
        return torch.cat(list(self.iter_chunks(name)))

    def iter_chunks(self, name: str) -> Iterator[torch.Tensor]:
        """Runs of a tensor's rows, all but the last a multiple of 16 long."""
        rows, *trailing_shape = shape = self._shapes[name]
        step = 16 * max(1, _CHUNK_ELEMENTS // 16 * rows // shape.numel())
        for start in range(0, rows, step):
            yield self._read(name, (rows, *trailing_shape), slice(start, min(start + step, rows)))

    def read_expert(self, name: str, number: int, transposed: bool) -> torch.Tensor:
        """One of a stack, as [out, in]. Files hold it stacked, or apart, or in MXFP4."""
        (experts, rows, columns), expert_slice = self._shapes[name], slice(number, number + 1)
        if name in self:
            weight = self._read(name, (experts, rows, columns), expert_slice)[0]
            return weight.T if transposed else weight
        if f"{name}_blocks" in self:  # Two codes to a byte, and a power of two for each 32.
            codes = self._read(f"{name}_blocks", (experts, columns, rows // 32, 16), expert_slice)[0].int()
            exponents = self._read(f"{name}_scales", (experts, columns, rows // 32), expert_slice)[0].int() - 127
            return _FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(2)].ldexp(exponents[..., None]).flatten(1)
        stack, _, projection = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        shape = rows // len(parts), columns
        return torch.cat([self._read(f"{stack}.{number}.{part}.weight", shape, slice(None)) for part in parts])

    def _read(self, name: str, shape: tuple[int, ...], rows: slice) -> torch.Tensor:
        if name not in self:
            raise Refused(f"{self._source.location} is not a whole causal language model: it lacks {name}.")
        stored = self._tensors[name]
        with loading.open_checkpoint(self._source):
            if (actual_shape := tuple(stored.shape)) != shape:
                raise ValueError(f"{name} has the shape {actual_shape}, and its config says {shape}.")
            return stored[rows]

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        path = loading.locate(self._source)
        tensors = {}
        with loading.open_checkpoint(self._source):
            if path.is_file():
                from inference.llm.families.gguf_tensors import open_gguf_tensors  # slow to import

                return open_gguf_tensors(path, self._skeleton)
            for shard in loading.list_weight_files(path):
                for name, stored in _iter_stored_tensors(shard):
                    for pattern, replacement in _RENAMED.items():
                        name = re.sub(pattern, replacement, name)
                    tensors[name] = stored
        return tensors
