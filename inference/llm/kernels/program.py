"""A fixed list of kernel calls, run by several threads without returning to Python in between.

Threads claim tasks, and a call is over when its tasks are: nobody waits for a thread as such. So when another process
takes a core away, the remaining threads go on alone, where a barrier would stall them at every call.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir

from inference.llm.kernels.compiler import SIGNATURE, Call, kernel
from inference.llm.kernels.language import (
    ADDRESS,
    I32,
    I64,
    VOID,
    Integers,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    emit_if,
    emit_while,
    loop,
    maximum,
    minimum,
)
from inference.llm.kernels.targets import Target, compiling_for

_CODE, _COUNT, _EACH, _ARGUMENTS, _WORDS = 0, 1, 2, 3, 32  # a call's row of the table
_TASKS, _CLAIMED, _FINISHED, _LINE = 0, 1, 2, 8  # a call's counters, in a cache line of their own
_SPINS = 400  # before a waiting thread offers its core to others
_SMALL = 2**18  # Below so many bytes of weights, waking a thread costs more than it saves.
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_helpers = ThreadPoolExecutor(256, "kernels")


class StepCount:
    """A number from 0 to `max_count` that is set before a run, or by an earlier stage through `array`."""

    def __init__(self, max_count: int, value: int = 0) -> None:
        self.max_count, self.array = max_count, np.array([value])

    def set(self, value: int) -> None:
        if value > self.max_count:
            raise ValueError(f"The program was built for {self.max_count} at most, not {value}.")
        self.array[0] = value


class Stage(NamedTuple):
    """A call with `count * each` tasks, which may run in any order."""

    call: Call
    rows: StepCount
    tasks_per_row: int = 1


class Program:
    def __init__(self, stages: list[Stage], target: Target, weight_bytes: int = _SMALL) -> None:
        self._stages = stages  # They keep their arrays alive.
        self._table = np.zeros((len(stages), _WORDS), np.int64)
        for row, (stage_call, count, tasks_per_row) in zip(self._table, stages, strict=True):
            words = stage_call.encode_arguments(count.max_count, count.max_count * tasks_per_row)
            code = stage_call.kernel.get_address(target, stage_call.constants)
            row[: _ARGUMENTS + len(words)] = code, count.array.ctypes.data, tasks_per_row, *words
        self._parallel = weight_bytes >= _SMALL
        self._interpret = _Function(_interpreter.get_address(target, {}))

    def run(self) -> None:
        threads = torch.get_num_threads() if self._parallel else 1
        # New each time: a helper that wakes too late finds these all finished, and touches nothing else.
        counters = np.zeros((len(self._stages), _LINE), np.int64)
        counters[:, _TASKS] = -1
        arguments = np.array([self._table.ctypes.data, counters.ctypes.data, len(counters), threads])

        def run_tasks(alive: np.ndarray = counters) -> None:
            self._interpret(arguments.ctypes.data, 0)

        for _ in range(threads - 1):
            _helpers.submit(run_tasks)
        run_tasks()


@kernel(lambda a: {"table": a.stages * _WORDS, "all_counters": a.stages * _LINE})
def _interpreter(_: Value, table: Integers, all_counters: Integers, stages: Value, threads: Value) -> None:
    emit = builder.get()

    def read(counter: Pointer) -> Value:
        return Value(emit.load_atomic(counter.ref, "acquire", 8, typ=I64))

    def add(counter: Pointer, amount: Value) -> Value:
        return Value(emit.atomic_rmw("add", counter.ref, amount.ref, "acq_rel"))

    with loop(0, stages) as stage:
        words, counters = table + stage * _WORDS, all_counters + stage * _LINE
        # The first thread to arrive fixes the number of tasks, since a late one could see a count that has changed.
        with emit_if(read(counters + _TASKS) < 0):
            task_count = Pointer.from_address(words[_COUNT], I64)[0] * words[_EACH]
            emit.cmpxchg((counters + _TASKS).ref, I64(-1), task_count.ref, "acq_rel", "acquire")
        tasks = read(counters + _TASKS)
        code = emit.inttoptr(words[_CODE].ref, ir.PointerType(SIGNATURE))
        with emit_while(lambda: read(counters + _CLAIMED) < tasks):
            # Long runs at first, which memory streams best, and short ones at the end, so that all finish together.
            share = maximum(maximum(tasks - read(counters + _CLAIMED), 0) // (threads + 1), 1)
            first = add(counters + _CLAIMED, share)
            last = minimum(first + share, tasks)
            with emit_if(first < last):
                with loop(first, last) as task:
                    emit.call(code, [(words + _ARGUMENTS).to(ADDRESS).ref, task.ref])
                add(counters + _FINISHED, last - first)
        spins = Variable(0, I64)
        with emit_while(lambda: read(counters + _FINISHED) < tasks):
            spins.value += 1
            if compiling_for.get().triple.startswith("x86"):
                call("llvm.x86.sse2.pause", VOID)
            with emit_if(spins.value > _SPINS):
                call("sched_yield", I32)
