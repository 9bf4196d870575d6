"""The loop that people write without this package: PyAV, Pillow, and the full model on each sampled frame."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from av import FFmpegError, VideoFrame
from PIL import Image, ImageOps

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Array, Floats, Pixels
from rvit_deploy.video import VideoInput, VideoOptions, naming_errors, source_name


class Model(Protocol):
    """Its methods may give NumPy arrays, or tensors on the CPU."""

    def preprocess(self, picture: Image.Image, /) -> Any: ...

    def encode(self, batch: Array, /) -> Any: ...


class Rows(NamedTuple):
    times_seconds: Array  # of the frames that were taken, from the first
    features: Floats


def plain_loop(model: Model, batch_size: int, path: str | Path, **sampling: Any) -> Rows:
    """Encode the pictures of `sampled_pictures`, which takes `sampling`."""
    inputs = ((seconds, model.preprocess(picture)) for seconds, picture in sampled_pictures(path, **sampling))
    times, features = [], []
    while batch := list(islice(inputs, batch_size)):
        times += [seconds for seconds, _ in batch]
        features.append(model.encode(np.stack([row for _, row in batch])))
    if not features:
        raise VideoError(f"{source_name(path)}: A plain PyAV loop decodes no frame of it.")
    return Rows(np.array(times), np.concatenate(features))


def sampled_pictures(
    path: str | Path, *, fps: float = 3, end: float = math.inf, key_frames: bool = False, threads: int = 0
) -> Iterator[tuple[float, Image.Image]]:
    """The first frame of each `1 / fps` seconds, with its time. No other is converted to RGB.

    `key_frames` decodes those alone. With no `threads`, FFmpeg chooses how many decode.
    """
    with naming_errors(source_name(path)):
        source = VideoInput(path, VideoOptions())
        with source.container:
            codec = source.stream.codec_context
            codec.thread_type, codec.thread_count = "AUTO", threads
            codec.skip_frame = "NONKEY" if key_frames else "DEFAULT"
            first, due = None, 0
            for count, frame in enumerate(_decoded(source)):
                stamp = count * source.frame_seconds if frame.pts is None else frame.time
                first = stamp if first is None else first
                if (seconds := stamp - first) >= end:
                    return
                if (place := math.floor(seconds * fps + 1e-6)) >= due and (frame.key_frame or not key_frames):
                    due = place + 1
                    yield seconds, frame.to_image()  # type: ignore[no-untyped-call]


def _decoded(source: VideoInput) -> Iterator[VideoFrame]:
    # PyAV raises IndexError at the end of a file in which a stream began late.
    with suppress(FFmpegError, IndexError):
        for packet in source.container.demux(source.stream):
            with suppress(FFmpegError):  # damage, of which `encode` warns
                yield from source.stream.decode(packet)


def centre_square(picture: Image.Image, side: int) -> Pixels:
    return np.asarray(ImageOps.fit(picture, (side, side), Image.Resampling.BICUBIC))
