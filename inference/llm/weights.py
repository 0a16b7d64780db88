"""A model's packed weights: in huge pages, and on disk so that they are quantized only once."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from inference.home import get_cache_directory
from inference.llm.kernels.formats import Scheme
from inference.llm.kernels.memory import Arena, trim_heap
from inference.llm.quantize import PARTS, Matrix

FORMAT_VERSION = 2
log = logging.getLogger(__name__)


class WeightStore:
    """Gives each array from the file if it is there, and else has it made. One is read or made at a time."""

    def __init__(self, file: Any = None) -> None:
        self._file, self._stored = file, set(file.keys() if file else ())
        self._arena = Arena()
        self.arrays: dict[str, np.ndarray] = {}

    @property
    def has_unsaved_arrays(self) -> bool:
        return not self._stored.issuperset(self.arrays)

    def load_array(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        if name not in self.arrays:
            self.arrays[name] = self._file.get_tensor(name) if name in self._stored else np.ascontiguousarray(make())
        return self.arrays[name]

    def load_matrix(self, name: str, scheme: Scheme, shape: tuple[int, ...], fill: Callable[[Matrix], None]) -> Matrix:
        """`shape` is (outputs, inputs) or (experts, outputs, inputs). `fill` writes the weights and the bias."""
        *experts, outputs, inputs = shape
        matrix = Matrix.create_zeros(scheme, outputs, inputs, experts[0] if experts else 1, self._arena.allocate_zeros)
        arrays = {f"{name}:{part}": getattr(matrix, part) for part in PARTS}
        if self._stored.issuperset(arrays):
            for key, array in arrays.items():
                array[...] = self._file.get_tensor(key)
        else:
            fill(matrix)
        self.arrays |= arrays
        trim_heap()
        return matrix


@contextmanager
def open_weight_cache(identity: str | None) -> Iterator[WeightStore]:
    """A store that starts from what was made under the same `identity` before, and is kept if there is one."""
    if identity is None:
        yield WeightStore()
        return
    path = get_cache_directory("quantized", f"{FORMAT_VERSION} {identity}").with_suffix(".safetensors")
    with FileLock(path.with_suffix(".lock")):
        with ExitStack() as reading:
            store = WeightStore()
            with suppress(OSError, SafetensorError):  # Mapped, the file would take as much memory again.
                store = WeightStore(reading.enter_context(safe_open(path, "np", backend="pread")))
            yield store
        if store.has_unsaved_arrays:
            _save(path, store.arrays)


def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    partial = path.with_suffix(".partial")
    try:
        save_file(arrays, partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:  # The model works all the same.
        partial.unlink(missing_ok=True)
        log.warning("Could not keep the quantized weights in %s: %s", path.parent, error)
