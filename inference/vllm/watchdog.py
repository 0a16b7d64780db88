"""Runs the command in its arguments, and ends it with all its children when standard input closes.

The engine holds the other end of that pipe, so no vLLM keeps a GPU after the engine has been killed. Start this as a
script, in a session of its own.
"""

import os
import signal
import subprocess
import sys
import threading
import time

TERMINATE_TIMEOUT_SECONDS = 10


def main() -> None:
    def watch() -> None:
        sys.stdin.buffer.read()
        child.terminate()
        time.sleep(TERMINATE_TIMEOUT_SECONDS)
        child.kill()

    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"Error: {sys.argv[1]} cannot be run: {error.strerror}")
    threading.Thread(target=watch, daemon=True).start()
    child.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
