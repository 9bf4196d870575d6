"""Small generated videos, and the ways that the tests read them."""

from fractions import Fraction
from functools import cache
from types import SimpleNamespace

import av
import numpy as np

from rvit_deploy.video import VideoOptions, VideoReader

RATE = 25
SIZE = 64
X264 = {"preset": "veryfast", "g": "12", "bf": "2", "x264-params": "b-adapt=0:scenecut=0"}

# File name: encoder, pixel format, options.
KINDS = {
    "h264.mp4": ("libx264", "yuv420p", X264),
    "h264.mkv": ("libx264", "yuv420p", X264),
    "h264.ts": ("libx264", "yuv420p", X264),
    "h264.flv": ("libx264", "yuv420p", X264),
    "h264.avi": ("libx264", "yuv420p", X264),
    "raw.h264": ("libx264", "yuv420p", X264),
    "hevc.mp4": ("libx265", "yuv420p", {"preset": "ultrafast", "g": "12", "x265-params": "log-level=none"}),
    "vp8.webm": ("libvpx", "yuv420p", {"g": "12", "deadline": "realtime"}),
    "vp9.webm": ("libvpx-vp9", "yuv420p", {"g": "12", "deadline": "realtime"}),
    "av1.mkv": ("libsvtav1", "yuv420p", {"g": "12", "preset": "11", "svtav1-params": "lp=1"}),
    "mpeg1.mpg": ("mpeg1video", "yuv420p", {"bf": "2"}),
    "mpeg2.ts": ("mpeg2video", "yuv420p", {"bf": "2"}),
    "mpeg4.avi": ("mpeg4", "yuv420p", {"bf": "2"}),
    "wmv2.wmv": ("wmv2", "yuv420p", {}),
    "mjpeg.avi": ("mjpeg", "yuvj420p", {}),
    "prores.mov": ("prores", "yuv422p10le", {}),
    "anim.gif": ("gif", "rgb8", {}),
}


@cache
def texture(width, height, seed=0, blur=4):
    """Smooth coloured noise, which an encoder can track and a wrong geometry cannot match."""
    coarse = np.random.default_rng(seed).integers(
        40, 216, (height // blur + 2, width // blur + 2, 3), np.uint8
    )
    frame = av.VideoFrame.from_ndarray(coarse, format="rgb24")
    return frame.reformat(width, height, "gbrp", interpolation="BICUBIC").to_ndarray()


def numbered(count, width=96, height=64):
    """A sliding texture under eight bars that spell the frame's number."""
    frames = []
    for number in range(count):
        frame = np.roll(texture(width, height, blur=12), number, axis=1)
        bits = (number >> np.arange(8)) & 1
        frame[: height // 4] = 255 * bits[np.arange(width) * 8 // width, None]
        frames.append(frame)
    return frames


def number_of(pixels):
    """The number on a `numbered` frame that was read with fit="stretch"."""
    size = len(pixels)
    bars = pixels[size // 8, size // 16 :: size // 8].mean(axis=1) > 127
    return int(bars @ (1 << np.arange(8)))


def write(
    path, frames, kind=None, *, rate=RATE, times=None, matrix=None, muxer=None, options=None, **context
):
    """Encode RGB frames as the entry of KINDS that `kind`, or else the file's name, gives, or as H.264."""
    codec, pixel_format, defaults = KINDS.get(kind or path.name, KINDS["h264.mp4"])
    with av.open(str(path), "w", container_options={"fflags": "+bitexact", **(muxer or {})}) as container:
        stream = container.add_stream(codec, rate, defaults | (options or {}))
        stream.height, stream.width = frames[0].shape[:2]
        tick = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
        for name, value in (
            {"pix_fmt": pixel_format, "thread_count": 1, "time_base": tick} | context
        ).items():
            setattr(stream.codec_context, name, value)
        if matrix is not None:
            a, b, c, d = (round(value * 65536) for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for index, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            frame.pts, frame.time_base = index if times is None else round(times[index] * 1000), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read(source, *, size=SIZE, grid=None, threads=1, **options):
    source_options = VideoOptions(**{"fit": "stretch"} | options)
    with VideoReader(source, source_options, size=size, motion_grid=grid, threads=threads) as video:
        samples = list(video)
    return SimpleNamespace(
        times=[sample.time_seconds for sample in samples],
        pixels=np.stack([sample.pixels for sample in samples]),
        numbers=[number_of(sample.pixels) for sample in samples],
        motion=[sample.motion for sample in samples],
        has_motion=video.has_motion,
        end_seconds=video.end_seconds,
        warnings=video.warnings,
        details=video.details,
    )


def mean_error(a, b):
    return np.abs(np.asarray(a, np.float32) - np.asarray(b, np.float32)).mean()
