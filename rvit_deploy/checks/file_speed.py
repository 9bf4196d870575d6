"""From file to features with the default settings, beside the plain loop. It needs torch."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
import torch
from PIL.Image import Image

from rvit_deploy.backends import Backend, uses_gpu
from rvit_deploy.checks.model_speed import open_rivals
from rvit_deploy.checks.plain_loop import centre_square, plain_loop
from rvit_deploy.checks.timing import time_in_turns
from rvit_deploy.encoder import Encoder
from rvit_deploy.options import EncoderOptions
from rvit_deploy.utils import Array, Floats, Pixels
from rvit_deploy.video import source_name

PLAIN, OURS = "PyAV + PyTorch", "rvit-deploy"
_RIVAL_CPU_BATCH_SIZE, _RIVAL_GPU_BATCH_SIZE = 4, 64
_WARM_UP_SECONDS = 2
_HEADER = "loop            backend            x real time    rows/s  CPU s an hour  speed-up"


@dataclass(frozen=True, kw_only=True)
class FileSpeed:
    loop: str
    backend: str
    precision: str
    rows: int
    seconds: float
    times_real_time: float
    rows_per_second: float
    cpu_seconds_per_hour: float  # of video
    speed_up: float  # over the plain loop


@dataclass(frozen=True, kw_only=True)
class FileResult:
    video: str
    video_seconds: float  # that were timed, from the start
    fps: float
    schedule: str
    rounds: int
    results: list[FileSpeed]

    def describe(self) -> str:
        title = (
            f"File to features: the first {self.video_seconds:.1f} s of {self.video}; "
            f"{self.fps:g} rows a second, the {self.schedule} schedule"
        )
        rows = [
            f"{row.loop:16}{row.backend + ' ' + row.precision:18}{row.times_real_time:12.1f}"
            f"{row.rows_per_second:10.1f}{row.cpu_seconds_per_hour:15.0f}{row.speed_up:9.2f}x"
            for row in self.results
        ]
        return "\n".join([title, _HEADER, *rows])


@dataclass(frozen=True)
class _FullModel:
    backend: Backend
    side: int

    def preprocess(self, picture: Image) -> Pixels:
        return centre_square(picture, self.side)

    def encode(self, batch: Array) -> Floats:
        return self.backend.submit("I", {"pixels": list(batch)}, []).result()


def measure_file(
    video: str, seconds: float, rounds: int, on_turn: Callable[[], object], **options: Unpack[EncoderOptions]
) -> FileResult:
    """Time the first `seconds` of a file, with both models loaded, on the same device and as many threads."""
    with Encoder(**options) as encoder:
        pipeline = encoder.pipeline
        torch.set_num_threads(pipeline.threads)
        used = encoder.encode(video, end=min(seconds, _WARM_UP_SECONDS)).metadata["settings"]
        device = (options.get("device") or 0) if uses_gpu(used["backend"]) else None
        batch_size = _RIVAL_CPU_BATCH_SIZE if device is None else _RIVAL_GPU_BATCH_SIZE
        with closing(open_rivals(pipeline.bundle, batch_size, device)[0]) as rival:
            model = _FullModel(rival, pipeline.manifest.vision.image_size)
            plain = partial(plain_loop, model, batch_size, video, fps=used["fps"], threads=pipeline.threads)
            plain(end=min(seconds, _WARM_UP_SECONDS))
            rows, spans = dict[str, int](), list[float]()

            def run_plain() -> None:
                rows[PLAIN] = len(plain(end=seconds).features)

            def run_ours() -> None:
                features = encoder.encode(video, end=seconds)
                rows[OURS] = len(features)
                spans.append(features.metadata["duration_seconds"])

            contenders = {PLAIN: [run_plain], OURS: [run_ours]}
            timings = time_in_turns(contenders, rounds=rounds, warm_up=0, on_turn=on_turn)
    backends = {PLAIN: (rival.name, rival.precision), OURS: (used["backend"], used["precision"])}
    results = [
        FileSpeed(
            loop=name,
            backend=backends[name][0],
            precision=backends[name][1],
            rows=rows[name],
            seconds=timing.round_seconds,
            times_real_time=spans[0] / timing.round_seconds,
            rows_per_second=rows[name] / timing.round_seconds,
            cpu_seconds_per_hour=3600 * float(np.median(timing.cpu_seconds)) / spans[0],
            speed_up=timing.speed_up_over(timings[PLAIN]),
        )
        for name, timing in timings.items()
    ]
    return FileResult(
        video=source_name(video),
        video_seconds=spans[0],
        fps=used["fps"],
        schedule=used["schedule"],
        rounds=rounds,
        results=results,
    )
