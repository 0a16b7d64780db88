"""A seccomp filter for the sandbox. Linux does not hold root to a limit on processes, so it allows none at all."""

import errno
import platform
import struct

from inference.errors import Unsupported

# Numbers on (x86-64, AArch64). Besides new processes, these reach a network or hold memory that no limit counts.
_DENIED = {
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column above, and AUDIT_ARCH
_LOAD, _IF_EQUAL, _IF_GREATER_OR_EQUAL, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000 | errno.EPERM
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _X32_CALLS = 0, 4, 0x40000000


def build_filter() -> bytes:
    """Classic BPF: each instruction is (operation, steps to skip if true, steps to skip if false, operand)."""
    if platform.machine() not in _MACHINES:
        raise Unsupported(f"The sandbox runs on x86-64 and AArch64, and this machine is {platform.machine()}.")
    column, architecture = _MACHINES[platform.machine()]
    fail = (_RETURN, 0, 0, _FAIL)
    instructions = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_IF_EQUAL, 1, 0, architecture), fail]
    instructions += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_IF_GREATER_OR_EQUAL, 0, 1, _X32_CALLS), fail]
    for numbers in _DENIED.values():
        if (number := numbers[column]) is not None:
            instructions += [(_IF_EQUAL, 0, 1, number), fail]
    return b"".join(struct.pack("=HBBI", *step) for step in [*instructions, (_RETURN, 0, 0, _ALLOW)])
