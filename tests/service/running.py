"""A real `rvit-deploy serve` process on loopback, and the ways that tests talk to it."""

import http.client
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from rvit_deploy.utils import SAMPLE_VIDEO

EMBED, SEARCH, TEXTS = "/v1/videos/embeddings", "/v1/videos/search", "/v1/embeddings"
KEY = "a key for tests"
ORIGIN = "https://app.example"
HTML_NAME = "<img src=x onerror=alert(1)><b>&amp;.mp4"
ODD_ID = "a/b?c#d%2F é\n/file"
MAX_WAIT_SECONDS = 180
MULTIPART = "multipart/form-data; boundary=edge"


def wait_until(condition):
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def form(video, **fields):
    parts = [(f'name="{name}"', str(value).encode()) for name, value in fields.items()]
    parts.append(('name="file"; filename="clip.mp4"', video))
    head = "--edge\r\nContent-Disposition: form-data; {}\r\n\r\n"
    return b"".join(head.format(name).encode() + data + b"\r\n" for name, data in parts) + b"--edge--\r\n"


def read_reply(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        reply.body = reply.read()
    return reply


class Server:
    def __init__(self, process, folder, key):
        self.process, self.folder, self.spool = process, folder, folder / "spool"
        self.auth = {"Authorization": f"Bearer {key}"} if key else {}

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_for_port(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"Listening on (http://127\.0\.0\.1:(\d+)),", self.log)

        found = wait_until(listening)
        self.url, self.port = found[1], int(found[2])

    def request(self, method, route, headers=None, **arguments):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            headers = self.auth | (headers or {})
            return session.request(
                method, self.url + route, headers=headers, timeout=MAX_WAIT_SECONDS, **arguments
            )

    def upload(self, route=EMBED, video=None, name="clip.mp4", headers=None, **fields):
        video = SAMPLE_VIDEO.read_bytes() if video is None else video
        return self.request("POST", route, headers, files={"file": (name, video)}, data=fields)

    def begin(self, length, body=b"", *, route=EMBED, headers=None):
        """A connection that has sent a header which promises `length` bytes, and then `body`."""
        size = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
        headers = {"Host": "localhost", "Content-Type": MULTIPART} | size | self.auth | (headers or {})
        lines = [f"POST {route} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        connection = socket.create_connection(("127.0.0.1", self.port), MAX_WAIT_SECONDS)
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, *, admitted, active=0):
        wait_until(
            lambda: (
                self.metric("rvit_requests_admitted", queue="video") == admitted
                and self.metric("rvit_requests_active", queue="video") == active
            )
        )

    def spooled(self):
        """Spool files have no name, so they show only among the process's open files."""
        targets = []
        for link in os.scandir(f"/proc/{self.process.pid}/fd"):
            with suppress(OSError):
                targets.append(os.readlink(link))  # noqa: PTH115
        return [*self.left_behind(), *(each for each in targets if each.startswith(str(self.spool)))]

    def left_behind(self):
        return [path for path in self.spool.iterdir() if path.name != ".ses"]  # that one is ONNX Runtime's

    def memory_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6


@contextmanager
def start(bundle, folder, *flags, key=None, ready=True, **popen):
    (folder / "spool").mkdir()
    environment = os.environ | {"TMPDIR": str(folder / "spool"), "OMP_NUM_THREADS": "1"}
    environment.pop("RVIT_API_KEY", None)
    if key is not None:
        environment["RVIT_API_KEY"] = key
    command = [sys.executable, "-m", "rvit_deploy", "serve", "--bundle", bundle, "--port", 0, *flags]
    command += ["--backend", "cpu", "--threads", 1]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), env=environment, stderr=log, **popen)
    server = Server(process, folder, key)
    try:
        if ready:
            server.wait_for_port()
            wait_until(lambda: server.request("GET", "/health/ready").ok)
        yield server
    finally:
        process.kill()
        process.wait()
    assert "This is a bug" not in server.log, server.log
    assert "Traceback" not in server.log, server.log
