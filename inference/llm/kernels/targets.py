"""The processors that kernels are compiled for."""

import os
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from inference.errors import Refused

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# How a CPU multiplies bytes, best first, by LLVM's name for the feature: a title, and the first CPU that had it.
INSTRUCTIONS = {
    "avx512vnni": ("AVX-512 VNNI", "cascadelake"),
    "avxvnni": ("AVX-VNNI", "alderlake"),
    "avx512bw": ("AVX-512", "skylake-avx512"),
    "avx2": ("AVX2", "haswell"),
    "dotprod": ("ARM dot product", "neoverse-n1"),
    "portable": ("portable", ""),
}


@dataclass(frozen=True)
class Target:
    instructions: str
    cpu: str
    features: str = ""
    triple: str = llvm.get_process_triple()

    @property
    def title(self) -> str:
        return INSTRUCTIONS[self.instructions][0]

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def accumulators(self) -> int:
        """How many vectors of 16 floats a loop can keep in registers beside its operands."""
        return 24 if self.instructions.startswith("avx512") else 6

    @property
    def converts_float16(self) -> bool:
        return self.arm or self.instructions != "portable"

    def create_machine(self, **options: Any) -> Any:
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, **options)


compiling_for: ContextVar[Target] = ContextVar("target")


@cache
def list_runnable_targets() -> dict[str, Target]:
    """The best uses all that this CPU has, and each other only what the first CPU with those instructions had."""
    # LLVM does not list the features of Apple's CPUs.
    features = {"dotprod": True} if "arm64-apple" in Target.triple else {}
    with suppress(RuntimeError):
        features |= llvm.get_host_cpu_features()
    best, *others = [name for name in INSTRUCTIONS if features.get(name) or name == "portable"]
    listed = ",".join("-+"[has] + name for name, has in features.items())
    host_target = Target(best, llvm.get_host_cpu_name(), listed)
    return {best: host_target} | {name: Target(name, INSTRUCTIONS[name][1]) for name in others}


def select_target() -> Target | None:
    """The best, or the one that WHETSTONE_KERNELS names. None where that says "off"."""
    targets = list_runnable_targets()
    name = os.environ.get("WHETSTONE_KERNELS") or next(iter(targets))
    if name != "off" and name not in targets:
        raise Refused(f"On this CPU, WHETSTONE_KERNELS must be one of {', '.join(targets)} or off, not {name!r}.")
    return targets.get(name)
