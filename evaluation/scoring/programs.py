"""Running generated code against its unit tests, in the sandbox."""

import os
import re
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from evaluation import sandbox

TIMEOUT_SECONDS = 15
PASSED = "passed"
_PACKAGES = ("numpy",)


def require_sandbox() -> None:
    sandbox.verify("run_program", {"program": "import numpy", "receipt": PASSED}, PASSED, _PACKAGES)


def run(program: str, seconds: int = TIMEOUT_SECONDS) -> str:
    """PASSED, or what went wrong."""
    receipt = secrets.token_hex(16)
    replies = sandbox.run("run_program", {"program": program, "receipt": receipt}, seconds=seconds, packages=_PACKAGES)
    if receipt in replies:
        return PASSED
    return f"failed: {replies[-1]}"[:300] if replies else "failed: out of time, or ended early"


def run_all(programs: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(programs))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        outcomes = dict(zip(distinct, pool.map(run, distinct), strict=True))
    return [outcomes[program] for program in programs]


def extract_code(reply: str, *, opened: bool) -> str:
    """The code of a reply. `opened`: the prompt ended inside the code, so a fence after some code closes it."""
    before, *blocks = re.split(r"^ *```.*\n?", reply, flags=re.MULTILINE)
    if not blocks or (opened and before.strip() and not re.search(r"^ *```py", reply.removeprefix(before)[:12])):
        return before
    return next((block for block in blocks[::2] if "def " in block), blocks[0])
