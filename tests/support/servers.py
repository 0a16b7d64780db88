"""An ASGI application on a free loopback port, in a thread of the test's own process."""

import socket
import threading
import time
from contextlib import contextmanager

import uvicorn


def wait_until(condition, timeout=60):
    """Asks less often the longer it waits, so as to leave the processor to what it waits for."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "The condition was never met."
        time.sleep(min(0.01 + waited / 50, 0.5))
    return value


@contextmanager
def serve_app(app):
    """Gives the server's URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=0.2)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)
