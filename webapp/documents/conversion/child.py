"""The process that converts files, under a memory cap and, on Linux, with no sockets and no child processes.

A request is a JSON line `[suffix, size]` followed by the file's bytes. A response is one JSON line.
"""

import ctypes
import json
import resource
import signal
import sys
from typing import Any

from evaluation import seccomp
from inference.errors import Refused
from webapp.documents import limits
from webapp.documents.conversion.formats import CONVERTERS
from webapp.documents.conversion.splitting import split_markdown

PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 38, 22, 2
BPF_INSTRUCTION_BYTES = 8


class SocketFilterProgram(ctypes.Structure):
    _fields_ = [("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p)]


def confine_process() -> None:
    if sys.platform != "linux":
        return
    resource.setrlimit(resource.RLIMIT_AS, (limits.MAX_CONVERSION_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    instructions = seccomp.build_filter()
    program = SocketFilterProgram(len(instructions) // BPF_INSTRUCTION_BYTES, instructions)
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0
    ):
        raise OSError(ctypes.get_errno(), "The seccomp filter could not be installed")


def convert_file(suffix: str, data: bytes) -> dict[str, Any]:
    try:
        markdown = CONVERTERS[suffix](data)
        if len(markdown) > limits.MAX_DOCUMENT_CHARACTERS:
            raise Refused(f"The file has more than the limit of {limits.MAX_DOCUMENT_CHARACTERS:,} characters.")
        storable = markdown.replace("\0", "").encode(errors="replace").decode()
        chunks = split_markdown(storable.replace("\r\n", "\n").replace("\r", "\n"))
    except Refused as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": f"Converting the file needs more than {limits.MAX_CONVERSION_MEMORY_BYTES >> 20:,} MB."}
    except ImportError:
        raise
    except Exception as error:  # The parsers raise many kinds of error for a damaged file.
        return {"error": f"The file is damaged, or is not a {suffix} file ({type(error).__name__})."}
    return {"chunks": chunks} if chunks else {"error": "The file holds no text."}


def main() -> None:
    confine_process()
    print("ready", flush=True)
    while header := sys.stdin.buffer.readline():
        suffix, size = json.loads(header)
        data = sys.stdin.buffer.read(size)
        signal.alarm(limits.CONVERSION_TIMEOUT_SECONDS)  # SIGALRM ends the process, even inside native code.
        response = convert_file(suffix, data)
        signal.alarm(0)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
