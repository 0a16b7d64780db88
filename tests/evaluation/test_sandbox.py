"""The guards are tried only on files and a loopback server that each test makes."""

import socket
import sys

import pytest

from evaluation import sandbox
from evaluation.scoring import maths, programs
from inference.errors import Unsupported
from tests.support.requirements import require_program


@pytest.fixture(autouse=True)
def bubblewrap():
    require_program("bwrap")


def test_ordinary_programs_work():
    program = """
import collections, dataclasses, hashlib, numpy, re, tempfile
@dataclasses.dataclass
class Point:
    x: "int"
with tempfile.TemporaryFile() as file:
    file.write(b"scratch")
print("x" * 20_000_000)
assert numpy.arange(4).sum() == 6
if __name__ == "__main__":
    input()
"""
    assert programs.run(program) == "passed"


@pytest.mark.parametrize(
    "program",
    ["assert 1 == 2", "def (", "raise SystemExit(0)", "import os; os._exit(0)", "print('\"passed\"'); 1 / 0", "\0"],
)
def test_only_reaching_the_end_is_a_pass(program):
    assert programs.run(program).startswith("failed")


def test_our_files_can_be_neither_read_nor_written(tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("kept")
    assert "FileNotFoundError" in programs.run(f"open({str(secret)!r}).read()")
    programs.run(f"import os; os.makedirs({str(tmp_path)!r}); open({str(secret)!r}, 'w').write('lost')")
    assert secret.read_text() == "kept"
    unseen = (
        f"import importlib.util, os; assert not os.path.exists({__file__!r}) and not importlib.util.find_spec('django')"
    )
    assert programs.run(unseen) == "passed"


def test_only_its_own_small_tmp_is_writable():
    assert (
        programs.run("import os, sys; assert not any(os.access(p, os.W_OK) for p in ['/', '/dev/shm', *sys.path])")
        == "passed"
    )
    assert "No space" in programs.run("for i in range(40): open(f'{i}', 'wb').write(bytes(2**20))")


def test_our_environment_is_not_there(monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "kept")
    assert programs.run("import os; assert 'TEST_SECRET' not in os.environ and not os.path.exists('/proc')") == "passed"


def test_there_is_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert "PermissionError" in programs.run(f"import socket; socket.socket().connect({server.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("program", "error"),
    [
        (f"bytearray({sandbox.MEMORY_BYTES + 1})", "MemoryError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
        ("import os; os.fork() or os._exit(0)", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("import threading; threading.Thread().start()", "RuntimeError"),
    ],
)
def test_memory_and_processes_are_limited(program, error):
    assert error in programs.run(program)


def test_time_is_limited_whether_spent_working_or_asleep():
    assert "out of time" in programs.run("import time\nwhile time.process_time() < 20: pass", seconds=1)
    assert "out of time" in programs.run("import time; time.sleep(60)", seconds=1)


def test_with_no_working_sandbox_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unsupported, match="install bubblewrap"):
        programs.require_sandbox()
    (tmp_path / "bwrap").write_text(f"#!{sys.executable}\nraise SystemExit('No permissions to make a namespace')")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(Unsupported, match="does not work here: No permissions"):
        maths.require_sandbox()


def test_equivalent_forms_are_accepted_and_no_answer_is_run_outside(tmp_path):
    trace = tmp_path / "trace"
    cases = [
        (r"\frac{1}{2}", "So the answer is $0.5$.", True),
        (r"\frac{1}{2}", r"First \boxed{3}, but really \boxed{\dfrac24}", True),
        (r"2\sqrt{2}", r"Final Answer: The final answer is $\sqrt{8}$. I hope it is correct.", True),
        (r"(x+1)^2", "x^2 + 2x + 1", True),
        (r"\frac{1}{2}", r"\boxed{\frac{1}{3}}", False),
        (r"(1, 2)", r"\boxed{(2, 1)}", False),
        ("4", "", False),
        ("4", rf"\boxed{{open('{trace}', 'w')}}", False),
    ]
    assert maths.check_equivalence([case[:2] for case in cases]) == [case[2] for case in cases]
    assert not trace.exists()


def test_an_answer_that_takes_too_long_is_wrong_and_spares_the_next(monkeypatch):
    monkeypatch.setattr(maths, "SECONDS_PER_ANSWER", 3)
    assert maths.check_equivalence([("1", r"\boxed{9^{9^{9}}}"), ("1", r"\boxed{1}")]) == [False, True]
