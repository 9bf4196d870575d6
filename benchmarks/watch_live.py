"""The delay of `watch`, its cost and its memory, on RTSP cameras on loopback. It needs mediamtx and Linux.

Every camera plays VIDEO over and over, with 3 s of the sample video's cat after each 7 s. The server is
restarted half way. The delay runs from sending the cat's first frame to receiving `start`.

python benchmarks/watch_live.py --bundle BUNDLE VIDEO [--cameras 4]
"""

import re
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import click

from rvit_deploy import Features, watch
from rvit_deploy.cli import run
from rvit_deploy.utils import SAMPLE_VIDEO

QUERY = "a close-up of a tabby cat"  # the sample video's first scene
RATE, EMPTY_SECONDS, EVENT_SECONDS = 15, 7, 3
ROUND_SECONDS = EMPTY_SECONDS + EVENT_SECONDS
_SERVER = "logLevel: error\nrtspAddress: 127.0.0.1:{}\nrtspTransports: [tcp]\npaths:\n  all_others:\n"
_UNUSED = "rtmp: false\nhls: false\nwebrtc: false\nsrt: false\n"


def write_film(path: Path, video: Path, rounds: int) -> None:
    """As a camera encodes: no B-frames, and a key frame each second."""
    with (
        av.open(str(video)) as footage,
        av.open(str(SAMPLE_VIDEO)) as sample,
        av.open(str(path), "w") as film,
    ):
        options = {"preset": "veryfast", "bf": "0", "g": str(RATE)}
        source, stream = footage.streams.video[0], film.add_stream("libx264", RATE, options)
        stream.width, stream.height = source.width, source.height
        stride = max(1, round(float(source.average_rate or RATE) / RATE))
        background = cycle(islice(footage.decode(source), 0, None, stride))
        cat, count = (
            cycle(islice(sample.decode(video=0), EVENT_SECONDS * RATE)),
            rounds * ROUND_SECONDS * RATE,
        )
        for number in range(count):
            frame = next(background if number / RATE % ROUND_SECONDS < EMPTY_SECONDS else cat)
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, RATE), 0
            film.mux(stream.encode(frame))
        film.mux(stream.encode())


@contextmanager
def server(folder: Path, port: int) -> Iterator[None]:
    (folder / "mediamtx.yml").write_text(_SERVER.format(port) + _UNUSED)
    with subprocess.Popen(["mediamtx"], cwd=folder) as process:
        try:
            time.sleep(1)
            yield
        finally:
            process.kill()


def publish(film: Path, urls: list[str], sent: list[float], opened: threading.Event) -> None:
    """Play the film into each URL in real time, and note when each event's first frame leaves."""
    with ExitStack() as cleanup:
        source, outputs = cleanup.enter_context(av.open(str(film))), []
        for url in urls:
            output = cleanup.enter_context(av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}))
            outputs.append((output, output.add_stream_from_template(source.streams.video[0])))
            output.start_encoding()
        opened.set()
        began = time.monotonic()
        for number, packet in enumerate(each for each in source.demux() if each.size):
            time.sleep(max(0, began + number / RATE - time.monotonic()))
            if number % (ROUND_SECONDS * RATE) == EMPTY_SECONDS * RATE:
                sent.append(time.monotonic())
            for output, stream in outputs:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = stream, Fraction(1, RATE), packet.is_keyframe
                copy.pts = copy.dts = number
                output.mux(copy)


def resident_mb() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@click.command(help=__doc__)
@click.argument("video", type=Path)
@click.option("--bundle")
@click.option("--precision")
@click.option("--cameras", default=1)
@click.option("--rounds", default=3, help="Events before the restart, and again after it.")
def main(video: Path, bundle: str | None, precision: str | None, cameras: int, rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    urls = [f"rtsp://127.0.0.1:{port}/{number}" for number in range(cameras)]
    sent, delays, memory, opened = list[float](), list[float](), list[float](), threading.Event()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_film(folder / "film.mp4", video, rounds)
        events = watch(urls, QUERY, bundle=bundle, precision=precision, output=folder, snapshots=folder)

        def play() -> None:
            try:
                for _ in range(2):
                    with server(folder, port):
                        publish(folder / "film.mp4", urls, sent, opened)
            finally:
                opened.set()
                events.stop()

        player = threading.Thread(target=play)
        player.start()
        opened.wait()
        began = time.process_time()
        for event in events:
            if event.event == "start":
                delays.append(time.monotonic() - sent[-1])
                memory.append(resident_mb())
        cpu_seconds = time.process_time() - began
        player.join()
        segments = [Features.load(path) for path in folder.glob("*.npz")]
    cores = cpu_seconds / (sum(map(len, segments)) / segments[0].fps)
    cells = {
        "Cameras": cameras,
        "Events": f"{len(delays)} of {len(sent) * cameras}",
        "Delay, median": f"{statistics.median(delays):.2f} s",
        "Longest": f"{max(delays):.2f} s",
        "Frames dropped": sum(each.metadata["live"]["dropped_frames"] for each in segments),
        "CPU seconds a camera-second": f"{cores:.2f}",
        "Cameras a core": f"{1 / cores:.1f}",
        "Memory at the first and last event": f"{memory[0]:.0f}, {memory[-1]:.0f} MB",
    }
    print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}\n| {' | '.join(map(str, cells.values()))} |")


if __name__ == "__main__":
    run(main)
