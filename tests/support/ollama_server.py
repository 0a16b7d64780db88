"""A real Ollama server on loopback, with a home of its own."""

import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.llama_cpp_server import find_free_port, run_server_process
from tests.support.requirements import require_program

CONTEXT = 512


@contextmanager
def run_ollama_server(home):
    """Gives its `url`, and `create(name, directory)`, which imports the Modelfile in a directory."""
    program, port = require_program("ollama"), find_free_port()
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
        "OLLAMA_NO_CLOUD": "1",
    }

    def create(name, directory):
        with (directory / "Modelfile").open("a") as file:
            file.write("PARAMETER num_thread 1\n")
        done = subprocess.run([program, "create", name], cwd=directory, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1000:]

    with run_server_process([program, "serve"], port, "/api/version", home / "ollama.log", environment) as url:
        yield SimpleNamespace(url=url, create=create)
