"""A real server on loopback, in a thread."""

import io
import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from diki.serve.app import create_app


@contextmanager
def served(bank, token=None):
    """A client of the server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(bank, token), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def png(image):
    image.save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
