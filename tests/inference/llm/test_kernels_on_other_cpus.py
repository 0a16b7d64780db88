"""Kernels for other CPUs. ARM's are linked into a bare program, which qemu runs on a copy of the arrays."""

import ctypes
import shutil
import subprocess
from bisect import bisect_right

import numpy as np
import pytest
import torch
from numpy.lib.array_utils import byte_bounds

from inference.llm import plan
from inference.llm.kernels import program
from inference.llm.kernels.compiler import Kernel
from inference.llm.kernels.formats import MXFP4, NF4
from inference.llm.kernels.layers import apply
from inference.llm.kernels.matmul import linear
from inference.llm.kernels.targets import Target, list_runnable_targets
from inference.llm.runners.base import Segment
from tests.inference.llm.helpers import make_spec, pack
from tests.support.families import save_family

ARM = Target("dotprod", "neoverse-n1", triple="aarch64-unknown-linux-gnu")
MEMORY = 0x1000_0000
# Maps the file on standard input at MEMORY, and calls the function whose address and arguments it starts with.
START = """
.global _start, sched_yield, memset, memcpy, memmove
_start: mov x0, 0; mov x1, 0; mov x2, 2; mov x8, 62; svc 0
    mov x1, x0; mov x0, 0x10000000; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0; mov x8, 222; svc 0
    ldr x2, [x0], 8; blr x2
    mov x0, 0; mov x8, 93; svc 0
memset: cbz x2, sched_yield; sub x2, x2, 1; strb w1, [x0, x2]; b memset
memmove: memcpy: cbz x2, sched_yield; sub x2, x2, 1; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b memcpy
sched_yield: ret
"""


class Emulator:
    def __init__(self, directory):
        self.directory, self.numbers, self.symbols = directory, {}, {}
        self.run_tool("as", "-o", "start.o", input=START)

    def run_tool(self, name, *arguments, **options):
        command = [f"aarch64-linux-gnu-{name}", *arguments]
        return subprocess.check_output(command, cwd=self.directory, text=True, **options)

    def register_kernel(self, kernel, constants):
        """Stands for the kernel's address until it is linked."""
        if (key := (kernel, *sorted(constants.items()))) not in self.numbers:
            number, module = self.numbers.setdefault(key, len(self.numbers) + 1), kernel.build_module(ARM, **constants)
            module.get_function("kernel").name = f"kernel{number}"
            (self.directory / f"{number}.o").write_bytes(ARM.create_machine(jit=True).emit_object(module))
        return self.numbers[key]

    def resolve_address(self, number):
        if f"kernel{len(self.numbers)}" not in self.symbols:
            self.run_tool("ld", "-o", "program", *self.directory.glob("*.o"))
            listed = map(str.split, self.run_tool("nm", "program").splitlines())
            self.symbols = {name: int(address, 16) for address, _, name in listed}
        return self.symbols[f"kernel{number}"]

    def run(self, kernel_program):
        arguments = [
            value for stage in kernel_program._stages for value in (*stage.call.arguments.values(), stage.rows.array)
        ]
        spans, arrays = [], [array for array in arguments if isinstance(array, np.ndarray)]
        for start, end in sorted(map(byte_bounds, arrays)):
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
        table, counters = kernel_program._table.copy(), np.zeros((len(kernel_program._table), 8), np.int64)
        counters[:, 0] = -1
        offsets = np.cumsum([64, table.nbytes, counters.nbytes, *(end - start for start, end in spans)])
        addresses = [array.ctypes.data for array in arrays]
        for row in table:
            row[0] = self.resolve_address(row[0])
            for i in 1 + np.flatnonzero(np.isin(row[1:], addresses)):
                span = bisect_right(spans, row[i], key=lambda span: span[0]) - 1
                row[i] += MEMORY + offsets[2 + span] - spans[span][0]
        header = np.array(
            [self.resolve_address(self.register_kernel(program._interpreter, {})), *MEMORY + offsets[:2], len(table), 1]
        )
        with (self.directory / "memory").open("w+b", buffering=0) as file:
            file.write(header.tobytes().ljust(64, b"\0") + table.tobytes() + counters.tobytes())
            file.writelines(ctypes.string_at(start, end - start) for start, end in spans)
            subprocess.run(["qemu-aarch64", "-cpu", ARM.cpu, self.directory / "program"], stdin=file, check=True)
            file.seek(offsets[2])
            for start, end in spans:
                file.readinto((ctypes.c_char * (end - start)).from_address(start))


@pytest.fixture
def emulate(tmp_path_factory, monkeypatch):
    """From the call on, kernels are compiled for ARM and run under qemu."""
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")):
        pytest.skip("needs qemu-user and binutils-aarch64-linux-gnu")

    def start():
        emulator = Emulator(tmp_path_factory.mktemp("arm"))
        monkeypatch.setattr(
            Kernel, "get_address", lambda kernel, target, constants: emulator.register_kernel(kernel, constants)
        )
        monkeypatch.setattr(program.Program, "run", lambda kernel_program: emulator.run(kernel_program))
        monkeypatch.setattr(plan, "select_target", lambda: ARM)
        return emulator

    return start


def test_a_model_is_packed_and_run_on_arm_as_here(emulate, tmp_path, monkeypatch):
    monkeypatch.setenv("WHETSTONE_CACHE_TOKENS", "64")
    spec, results = make_spec(save_family(tmp_path, "qwen3_5_moe_text"), quantize="int4"), []
    for name in "here", "arm":
        monkeypatch.setenv("WHETSTONE_HOME", str(tmp_path / name))
        emulator = name == "arm" and emulate()
        runner = plan.LoadPlan(spec).build()
        steps = Segment(list(range(3, 40)), 0, [0, 1, 2], 37), Segment([7], 37, [0, 1, 2], 1)
        results.append(np.concatenate([runner.forward([step]).copy() for step in steps]))
    assert np.median(np.abs(results[1] - results[0])) < 0.01 * results[0].std()
    assert "sdot" in emulator.run_tool("objdump", "-d", "program")


def test_weights_that_are_looked_up_give_the_same_products_on_arm(emulate):
    torch.manual_seed(0)
    matrices, inputs = [pack(torch.randn(40, 96), scheme) for scheme in (NF4, MXFP4)], torch.randn(7, 96).numpy()
    expected = [apply(matrix, inputs, next(iter(list_runnable_targets().values()))) for matrix in matrices]
    emulate()
    np.testing.assert_allclose([apply(matrix, inputs, ARM) for matrix in matrices], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("instructions", "cpu", "mnemonic", "register"),
    [
        ("avx512vnni", "cascadelake", "vpdpbusd", "%zmm"),
        ("avxvnni", "alderlake", "vpdpbusd", "%ymm"),
        ("avx512bw", "skylake-avx512", "vpmaddubsw", "%zmm"),
    ],
)
def test_kernels_compile_to_each_cpus_widest_product(instructions, cpu, mnemonic, register):
    target = Target(instructions, cpu, triple="x86_64-unknown-linux-gnu")
    lines = target.create_machine().emit_assembly(linear.build_module(target, scheme=NF4)).splitlines()
    assert any(mnemonic in line and register in line for line in lines)
