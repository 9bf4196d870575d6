"""Nothing that reads a video holds up Ctrl-C, the program's exit, or a timeout."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from rvit_deploy.errors import VideoError
from rvit_deploy.video import VideoInput, VideoOptions
from tests.backend_double import PATIENCE
from tests.live import servers
from tests.video.clips import numbered, write

# A stalled download would outlast the test's patience, so only a program that does not wait can pass.
PROGRAM = """
import sys
from rvit_deploy import Encoder
from rvit_deploy.video.source import sources
sources.NETWORK_TIMEOUT_SECONDS = 3600
bundle, video, url = sys.argv[1:]
encoder = Encoder(bundle, backend="cpu", threads=1)
"""


def run_until_stalled(code, bundle, video, *, sends_video, interrupt):
    stalled = threading.Event()

    def stall(reader, writer):
        servers.read_request(reader)
        if sends_video:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + video.read_bytes() * 4)
        stalled.set()
        reader.read()

    with servers.serving(stall) as server:
        command = [sys.executable, "-c", PROGRAM + code, bundle, video, f"http://{server.address}/a.ts"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                assert stalled.wait(PATIENCE)
                if sends_video:
                    process.stdout.readline()
                    time.sleep(1)  # for it to use up what was sent
                if interrupt:
                    process.send_signal(signal.SIGINT)
                process.stdin.close()
                return process.wait(PATIENCE)
            finally:
                process.kill()


@pytest.mark.parametrize(
    ("call", "sends_video"),
    [
        ("encoder.encode(url)", False),
        ("encoder.encode(url, progress=lambda *_: print(flush=True))", True),
        ("list(encoder.encode_many([url]))", False),
        ("encoder.encode_image([url])", False),
    ],
)
def test_ctrl_c_ends_a_stalled_download(kinds, cached_bundle, call, sends_video):
    code = f"try:\n    with encoder:\n        {call}\nexcept KeyboardInterrupt:\n    sys.exit(7)"
    video = kinds / "h264.ts"
    assert run_until_stalled(code, cached_bundle, video, sends_video=sends_video, interrupt=True) == 7


def test_an_abandoned_encode_many_lets_the_program_exit(kinds, cached_bundle):
    code = "results = encoder.encode_many([video, url, video, video])\nnext(results)\nsys.stdin.read()"
    assert run_until_stalled(code, cached_bundle, kinds / "h264.ts", sends_video=False, interrupt=False) == 0


def test_a_silent_camera_is_waited_for_only_once():
    silence = pytest.raises(VideoError, match=r"sent no video within 0\.3 s")
    with servers.serving(servers.answer_and_send_nothing) as server, silence:
        VideoInput(f"rtsp://{server.address}/a", VideoOptions(), timeout=0.3)


def test_a_half_read_file_on_several_cores_lets_the_program_exit(tmp_path):
    code = """
import sys, time
from rvit_deploy.video import VideoOptions, VideoReader
from rvit_deploy.video.decode import sparse
# A function of this module's own would keep its variables, and so the reader, from being freed.
sparse.SparseDecoder._elsewhere = eval("lambda *_: sleep(3600)", {"sleep": time.sleep})
samples = iter(VideoReader(sys.argv[1], VideoOptions(), size=8, motion_grid=None, threads=3))
next(samples)
"""
    subprocess.run(
        [sys.executable, "-c", code, write(tmp_path / "a.mp4", numbered(250))], timeout=PATIENCE, check=True
    )


def test_ctrl_c_ends_a_stalled_named_pipe(tmp_path):
    code = """
import sys
from rvit_deploy.video import VideoOptions, VideoReader
try:
    VideoReader(sys.argv[1], VideoOptions(), size=8, motion_grid=None, threads=1)
except KeyboardInterrupt:
    sys.exit(7)
"""
    os.mkfifo(pipe := tmp_path / "a.ts")
    with subprocess.Popen([sys.executable, "-c", code, pipe]) as process, pipe.open("wb"):
        try:
            time.sleep(0.5)  # for it to begin reading
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 7
        finally:
            process.kill()
