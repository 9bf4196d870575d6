"""Cameras on loopback: a real RTSP server, and small sockets that misbehave."""

import re
import socket
import socketserver
import subprocess
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress

from rvit_deploy.video import source_name
from tests.backend_double import eventually

PASSWORD, TOKEN = "hunter2", "s3cr3t"
_CONFIGURATION = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
readTimeout: 90s
writeTimeout: 90s
rtmp: false
hls: false
webrtc: false
srt: false
api: false
metrics: false
pprof: false
playback: false
authInternalUsers:
- user: viewer
  pass: {password}
  permissions: [{{action: publish}}, {{action: read}}]
paths:
  all_others:
"""
_DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class RtspCamera:
    """mediamtx, with the ffmpeg program playing a clip into it over and over."""

    def __init__(self, folder, clip):
        self._folder, self._clip, self._processes = folder, clip, []
        self._port = free_port()
        self.url = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{self._port}/door?token={TOKEN}"
        self._plain_url = f"rtsp://127.0.0.1:{self._port}/door"
        self.name = source_name(self.url)
        (folder / "mediamtx.yml").write_text(_CONFIGURATION.format(port=self._port, password=PASSWORD))

    def start(self):
        self._spawn("mediamtx", self._folder / "mediamtx.yml")
        eventually(self._describe)
        play = ["-v", "error", "-nostdin", "-re", "-stream_loop", "-1", "-i", self._clip, "-c", "copy"]
        self._spawn("ffmpeg", *play, "-f", "rtsp", "-rtsp_transport", "tcp", self.url)
        eventually(lambda: b" 200 " in self._describe())

    def kill(self):
        while self._processes:
            process = self._processes.pop(0)
            process.kill()
            process.wait()

    def _spawn(self, *command):
        self._processes.append(subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL))

    def _describe(self):

        assert all(process.poll() is None for process in self._processes)
        login = b64encode(f"viewer:{PASSWORD}".encode()).decode()
        request = f"DESCRIBE {self._plain_url} RTSP/1.0\r\nCSeq: 1\r\nAuthorization: Basic {login}\r\n\r\n"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as connection:
            connection.sendall(request.encode())
            return connection.recv(100)
        return b""


@contextmanager
def serving(handle):
    """Calls `handle(reader, writer)` for each connection. The result has `address` and `connections`."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            server.connections += 1
            with suppress(OSError):
                handle(self.rfile, self.wfile)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.connections = True, 0
        server.address = f"127.0.0.1:{server.server_address[1]}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def read_request(reader):
    lines = []
    while (line := reader.readline()).strip():
        lines.append(line.decode())
    return "".join(lines)


def never_answer(reader, writer):
    reader.read()


def answer_and_send_nothing(reader, writer):
    while request := read_request(reader):
        body = _DESCRIPTION if request.startswith("DESCRIBE") else ""
        writer.write(
            f"RTSP/1.0 200 OK\r\n{re.search('CSeq: [0-9]+', request)[0]}\r\nSession: 1\r\n"
            "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            f"Content-Type: application/sdp\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )


def send(data, *, then_hang=False):
    """An HTTP reply that states no length."""

    def handle(reader, writer):
        read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(data), data))
        if then_hang:
            reader.read()
        writer.write(b"0\r\n\r\n")

    return handle
