"""Plays a file as several cameras at once, through the live path, and measures what each stream costs."""

import math
import os
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Unpack

import numpy as np

from rvit_deploy.backends import MAX_LANES
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, mention
from rvit_deploy.options import FrameOptions
from rvit_deploy.utils import check_count, check_number
from rvit_deploy.video import describe_source_file, source_name
from rvit_deploy.watching.workflow import MAX_DELAY_SECONDS


@dataclass(frozen=True, kw_only=True)
class Delays:
    """Latency, from the time that a frame is due at the camera until the caller has its feature."""

    frames: int
    dropped_frames: int
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True, kw_only=True)
class StreamsResult:
    """`cores_per_stream` is the whole process's CPU time, over the wall time and the number of streams."""

    streams: int
    seconds: float
    fps: float
    schedule: str
    precision: str
    max_delay_seconds: float
    cores_per_stream: float
    total: Delays
    each: tuple[Delays, ...]

    def describe(self) -> str:
        lines = [
            f"{self.streams} streams for {self.seconds:g} s at {self.fps:g} frames a second, with a "
            f"longest wait of {self.max_delay_seconds:g} s: {self.cores_per_stream:.3f} cores for each",
            f"The {self.schedule} schedule, in {self.precision}",
            "stream    frames   dropped    p50 ms    p99 ms",
        ]
        for name, row in [*enumerate(self.each, 1), ("all", self.total)]:
            lines += [f"{name:<6}{row.frames:10}{row.dropped_frames:10}{row.p50_ms:10.0f}{row.p99_ms:10.0f}"]
        return "\n".join(lines)


def measure_streams(
    encoder: Encoder,
    video: str | os.PathLike[str],
    *,
    streams: int,
    seconds: float,
    max_delay_seconds: float = MAX_DELAY_SECONDS,
    **options: Unpack[FrameOptions],
) -> StreamsResult:
    """Each camera plays `video` in real time, over again if it is shorter than `seconds`."""
    if check_count("streams", streams) > MAX_LANES:
        raise OptionError(f"{mention('streams')} cannot be {streams}.", f"Give {MAX_LANES} at most.")
    seconds = check_number("seconds", seconds, least=0.1)
    if describe_source_file(video) is None:
        raise OptionError(f"{source_name(video)} is no file. The cameras need a video file to play.")
    given: dict[str, Any] = dict(options)
    # This also loads the graphs, which a camera's first frames would otherwise wait for.
    once = encoder.encode(video, end=seconds, **given)
    if once.metadata["settings"]["schedule"] == "quality":  # which runs P passes only when it is live
        encoder.encode_frames([np.zeros((16, 16, 3), np.uint8)] * 2, interleave=1)
    fps, abandoned = once.fps, threading.Event()
    rows = max(len(once), math.ceil(seconds * fps - 1e-7))

    def play(number: int) -> tuple[list[float], int]:
        abandoned.wait(number / streams / fps)  # real cameras are not in step
        delays: list[float] = []
        for first in range(0, rows, len(once)):
            end = min(rows - first, len(once)) / fps
            for part in encoder.stream(
                video, live=True, max_delay_seconds=max_delay_seconds, end=end, **given
            ):
                clock = time.time() - datetime.fromisoformat(part.metadata["start_utc"]).timestamp()
                delays.extend(clock - part.times_seconds)
                if abandoned.is_set():
                    raise CancelledError
        return delays, rows - len(delays)

    began, cpu_began = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(streams, "rvit-camera") as pool:
        try:
            played = list(pool.map(play, range(streams)))
        finally:
            abandoned.set()
    cores = (time.process_time() - cpu_began) / (time.perf_counter() - began)
    return StreamsResult(
        streams=streams,
        seconds=seconds,
        fps=fps,
        schedule=once.metadata["settings"]["schedule"],
        precision=once.metadata["settings"]["precision"],
        max_delay_seconds=max_delay_seconds,
        cores_per_stream=cores / streams,
        total=_summary([delay for delays, _ in played for delay in delays], sum(lost for _, lost in played)),
        each=tuple(_summary(*camera) for camera in played),
    )


def _summary(delays: list[float], dropped: int) -> Delays:
    p50, p99 = np.percentile(delays, [50, 99]) * 1000
    return Delays(frames=len(delays), dropped_frames=dropped, p50_ms=float(p50), p99_ms=float(p99))
