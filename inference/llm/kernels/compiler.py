"""Turning a kernel into machine code. llvmlite carries its own LLVM, so no compiler has to be installed."""

import ctypes
import inspect
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from inference.llm.kernels.language import ADDRESS, F32, I32, I64, VOID, Grid, Pointer, Real, Value, builder
from inference.llm.kernels.targets import Target, compiling_for

SIGNATURE = ir.FunctionType(VOID, [ADDRESS, I64])  # the arguments, eight bytes each, and the task's number
Sizes = Callable[[Any], dict[str, int | tuple[int, int]]]
_lock = threading.Lock()

llvm.add_symbol("sched_yield", ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value)


class CompileError(Exception):
    """LLVM could not make code that this process may run."""


class Kernel:
    """A function of a task's number. Its other positional parameters are given when it runs, and its keyword
    parameters when it is compiled: it is compiled once for each combination of them and each target."""

    def __init__(self, sizes: Sizes, function: Callable[..., None]) -> None:
        self.sizes, self.name, self._function = sizes, function.__name__, function
        _, *parameters = inspect.signature(function).parameters.values()
        self.parameters = {p.name: p.annotation for p in parameters if p.kind != p.KEYWORD_ONLY}
        self._engines: dict[tuple, Any] = {}  # The code lives as long as its engine.

    def __call__(self, *arguments: Any, **constants: Any) -> "Call":
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments, not {len(arguments)}.")
        return Call(self, dict(zip(self.parameters, arguments, strict=True)), constants)

    def get_address(self, target: Target, constants: dict[str, Any]) -> int:
        key = target, *sorted(constants.items())
        with _lock:
            if key not in self._engines:
                try:
                    llvm.check_jit_execution()
                    machine = target.create_machine(jit=True)
                    self._engines[key] = llvm.create_mcjit_compiler(self.build_module(target, **constants), machine)
                except (OSError, RuntimeError) as error:
                    raise CompileError(str(error).strip().partition("\n")[0]) from error
            return self._engines[key].get_function_address("kernel")

    def build_module(self, target: Target, **constants: Any) -> Any:
        function = ir.Function(ir.Module(), SIGNATURE, "kernel")
        emit = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        emit.branch(body)
        emit.position_at_end(body)
        builder.set(emit)
        compiling_for.set(target)
        words = (Pointer(function.args[0], I64) + i for i in range(2 * len(self.parameters)))
        self._function(Value(function.args[1]), *map(partial(_read, words), self.parameters.values()), **constants)
        emit.ret_void()

        machine = target.create_machine(jit=True)
        function.module.triple, function.module.data_layout = machine.triple, str(machine.target_data)
        module = llvm.parse_assembly(str(function.module), llvm.create_context())
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Kernels are vectorized and unrolled as they are written.
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return module


def kernel(sizes: Sizes) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a kernel. `sizes` gives, for each of its arrays, the least elements or (rows, columns) that it uses.

    It gets the arguments and constants by name, `tasks` (the most that can run) and `rows` (the most of the count that
    they are a multiple of). An array of size 0 is not used, and may be None.
    """
    return partial(Kernel, sizes)


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: dict[str, Any]
    constants: dict[str, Any]

    def encode_arguments(self, rows: int, tasks: int) -> list[int]:
        """The arguments as the machine code reads them. Checked, since it takes addresses on trust."""
        sizes = self.kernel.sizes(SimpleNamespace(**self.arguments, **self.constants, rows=rows, tasks=tasks))
        words: list[int] = []
        for name, kind in self.kernel.parameters.items():
            value, label = self.arguments[name], f"{self.kernel.name}: {name}"
            if kind is Value:
                if not isinstance(value, Integral):
                    raise TypeError(f"{label} must be an integer.")
                words.append(int(value))
            elif kind is Real:
                words += struct.unpack("I", struct.pack("f", value))
            else:
                words += _encode_array(label, value, kind, sizes[name])
        return words


def _encode_array(label: str, array: Any, kind: Any, size: Any) -> list[int]:
    grid, dtype = kind.__origin__ is Grid, kind.__metadata__[1]
    if array is None and not size:
        return [0] * (1 + grid)
    if not isinstance(array, np.ndarray) or array.dtype != dtype:
        raise TypeError(f"{label} must be an array of {dtype}.")
    if not grid:
        if not array.flags.c_contiguous or array.size < size:
            raise ValueError(f"{label} must be contiguous and hold {size} elements. Its shape is {array.shape}.")
        return [array.ctypes.data]
    rows, columns = size or (0, 0)
    if array.ndim != 2 or array.strides[1] != array.itemsize or len(array) < rows or array.shape[1] < columns:
        raise ValueError(f"{label} must have {rows} contiguous rows of {columns}. Its shape is {array.shape}.")
    return [array.ctypes.data, array.strides[0] // array.itemsize]


def _read(words: Iterator[Pointer], kind: Any) -> Value | Pointer | Grid:
    if kind is Value:
        return next(words)[0]
    if kind is Real:
        return next(words)[0].convert("trunc", I32).cast_bits(F32)
    start = Pointer(next(words).to(ADDRESS)[0].ref, kind.__metadata__[0])
    return Grid(start, next(words)[0]) if kind.__origin__ is Grid else start
