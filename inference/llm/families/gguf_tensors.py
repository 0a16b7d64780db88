"""A GGUF file's tensors in float32, under the names and in the layout of a transformers skeleton, a piece at a time.

transformers knows how to undo what llama.cpp does to each family, but would unpack the whole file first. Its rules
are applied here to one tensor at a time.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from inference.llm.families.gguf_header import Entry, read_tensor_table
from inference.transformers_internals import create_gguf_converter

# The largest tensors. No rule moves anything from one of their rows, or experts, to another.
_SEPARABLE = re.compile(r"(per_layer_)?token_embd\.weight|output\.weight|.*_exps\.weight")


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    read: Callable[[slice], torch.Tensor]

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return self.read(rows)


def open_gguf_tensors(path: Path, skeleton: Any) -> dict[str, GgufTensor]:
    architecture, entries = read_tensor_table(path)
    rules = create_gguf_converter(architecture, skeleton)
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    sources: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries.values():
        if (name := rules.map_tensor_name(entry.name)) in shapes:
            sources[name].append(entry)

    @lru_cache(maxsize=1)
    def convert(name: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        return rules.convert(name, {entry.name: entry.unpack(slice(start, stop)) for entry in sources[name]})

    def read(name: str, rows: slice) -> torch.Tensor:
        separable = _SEPARABLE.fullmatch((first := sources[name][0]).name)
        tensor = convert(name, rows.start or 0, rows.stop) if separable else convert(name)
        if (actual_shape := (first.shape[0], *tensor.shape[1:]) if separable else tuple(tensor.shape)) != shapes[name]:
            raise ValueError(f"{name} has the shape {actual_shape}, and its config says {shapes[name]}.")
        return tensor if separable else tensor[rows]

    return {name: GgufTensor(shapes[name], partial(read, name)) for name in sources}
