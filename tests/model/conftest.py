import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest


@pytest.fixture
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server(no_proxy):
    """A loopback server at `url`. It lists its `requests`, and sends what `answer(path)` gives:

    a status, headers and a body.
    """
    state = SimpleNamespace(requests=[], answer=lambda path: (404, {}, b""))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            status, headers, body = state.answer(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        state.url = f"http://127.0.0.1:{running.server_port}"
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield state
        running.shutdown()
        thread.join()


@pytest.fixture
def dead_port(no_proxy):
    """A port of ours that refuses connections. After `listen()` it takes them, and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield SimpleNamespace(url=f"http://127.0.0.1:{port.getsockname()[1]}", listen=port.listen)
