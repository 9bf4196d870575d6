"""Cuts a span of a video file to an MP4, or one frame to a JPEG, upright and in the colours the model saw.

Times count from the first decoded frame, as those of features do.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, cast

import av
import numpy as np
from av import VideoFrame, VideoStream
from av.codec.context import Flags
from av.container import OutputContainer
from av.video.reformatter import Colorspace, VideoReformatter

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Pixels
from rvit_deploy.video.clips.sound import add_sound
from rvit_deploy.video.decode.decoding import Decoded
from rvit_deploy.video.decode.timeline import Shown
from rvit_deploy.video.decode.track import Track
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.picture.geometry import plan_layout
from rvit_deploy.video.picture.scaling import Scaler
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.sources import Input, naming_errors
from rvit_deploy.video.source.streams import VideoInput

_TICK = Fraction(1, 90_000)
# Matroska rounds times to milliseconds. A frame that shows for less than this within a span is outside it.
_ROUNDING_SECONDS = 6e-4
_LATE_START_SECONDS = 0.05
_BT709, _LIMITED_RANGE = 1, 1
_JPEG_QUALITY = 82
_FAST, _FINE = {"preset": "ultrafast", "crf": "26"}, {"preset": "veryfast", "crf": "18"}
_COMPARED_SIDE, _CUT_RATIO, _LEAST_CUT_LEVELS = 32, 2.5, 4


def write_thumbnail(
    video: Path,
    seconds: float,
    file: BinaryIO,
    *,
    longest_side: int,
    video_stream: int | None = None,
    checkpoint: Callable[[], object] = bool,
) -> None:
    """The frame that shows at `seconds`. `checkpoint` is called often, and may raise."""
    from PIL import Image

    with naming_errors(video.name), ExitStack() as cleanup:
        first = next(_frames(_open(video, 0, video_stream, 1, cleanup), 0, math.inf, checkpoint))
        sides = _sides(first.frame, longest_side)
        # This track decodes only what its one sample needs, even in a file that cannot seek.
        options = VideoOptions(start=seconds, end=seconds + 1e-3, fit="pad", video_stream=video_stream)
        track = Track(VideoInput(video, options), cleanup, size=max(sides), motion_grid=None, threads=1)
        for shown in track.frames():
            checkpoint()
            track.sampler.show(shown.frame)
            if track.sampler.sample_until(shown.end_seconds):
                pixels = _middle(next(track.sampler.take_ready()).pixels, sides)
                return Image.fromarray(pixels).save(file, "JPEG", quality=_JPEG_QUALITY)
        raise VideoError(f"It has no frame at {seconds:g} s.")


def write_clip(
    video: Path,
    start: float,
    end: float,
    file: BinaryIO,
    *,
    preview_side: int | None = None,
    video_stream: int | None = None,
    threads: int = 1,
    checkpoint: Callable[[], object] = bool,
) -> None:
    """Every frame that shows from `start` until `end`, with the sound, as H.264 and AAC.

    With `preview_side`, it is no larger than that, and is encoded for speed and not for quality.
    """
    with naming_errors(video.name), ExitStack() as cleanup:
        track = _open(video, start, video_stream, threads, cleanup)
        frames = _frames(track, start, end, checkpoint)
        first = next(frames)
        output = cleanup.enter_context(av.open(file, "w", format="mp4"))
        stream = _picture_stream(output, _sides(first.frame, preview_side), track.source.frame_seconds)
        stream.codec_context.options = dict(_FAST if preview_side else _FINE)
        stream.codec_context.thread_count = threads
        began = (track.timeline.origin_seconds or 0) + start
        sound = add_sound(video, output, cleanup, began, end - start)
        pictures = _picture_packets(stream, chain([first], frames), start, end)
        for packet in heapq.merge(pictures, sound, key=lambda each: (each.dts or 0) * each.time_base):
            output.mux(packet)


def find_cuts(
    video: Path, start: float, end: float, *, video_stream: int | None, threads: int
) -> list[float]:
    """The times after `start` and up to `end` at which a frame is much less like the last than is usual."""
    times, pictures, scaler = [], [], Scaler(photo=True)
    with naming_errors(video.name), ExitStack() as cleanup:
        track = _open(video, start, video_stream, threads, cleanup)
        for shown in _frames(track, start, end + 2 * _ROUNDING_SECONDS, bool):
            layout = plan_layout(shown.frame.shape, size=_COMPARED_SIDE, fit="stretch")
            times.append(shown.start_seconds)
            pictures.append(scaler.scale(shown.frame.frame, layout, "bilinear").astype(np.int16))
    changes = [float(abs(after - before).mean()) for before, after in pairwise(pictures)]
    # The upper quartile, since a video may repeat each of its frames.
    usual = np.quantile(changes or [0], 0.75, method="lower")
    least = max(_CUT_RATIO * usual, _LEAST_CUT_LEVELS)
    return [time for time, change in zip(times[1:], changes, strict=True) if change > least]


def suits_browsers(video: Path, video_stream: int | None) -> bool:
    """Whether a browser that can play the file shows our stream, on our clock.

    Where timestamps do not begin at zero, some browsers count from the first and some do not.
    """
    with naming_errors(video.name), Input(video).container as container:
        return not video_stream and abs(container.start_time or 0) <= _LATE_START_SECONDS * 1e6


def _open(video: Path, start: float, video_stream: int | None, threads: int, cleanup: ExitStack) -> Track:
    """A strict track skips no frame. It only counts damage, which a clip shows as a player would."""
    options = VideoOptions(start=start, video_stream=video_stream, strict=True)
    return Track(VideoInput(video, options), cleanup, size=1, motion_grid=None, threads=threads)


def _frames(
    track: Track, start: float, end: float, checkpoint: Callable[[], object]
) -> Iterator[Shown[Decoded]]:
    length, found = 0.0, False
    for shown in cast("Iterator[Shown[Decoded]]", track.frames()):
        checkpoint()
        length = shown.end_seconds
        if found and shown.start_seconds + _ROUNDING_SECONDS >= end:
            return
        if length - _ROUNDING_SECONDS > start:
            found = True
            yield shown
    if not found:
        raise VideoError(f"It has no frame at {start:g} s. It ends at {length:.3f} s.")


def _sides(frame: Decoded, longest: int | None) -> tuple[int, int]:
    """Even, as 4:2:0 needs."""
    width, height = frame.shape.displayed
    zoom = min(1, longest / max(width, height)) if longest else 1
    return max(2, round(width * zoom) // 2 * 2), max(2, round(height * zoom) // 2 * 2)


def _middle(square: Pixels, sides: tuple[int, int]) -> Pixels:
    """The scaler makes squares, so a picture is padded and then cut out."""
    left, top = ((len(square) - side) // 2 for side in sides)
    return square[top : top + sides[1], left : left + sides[0]]


def _picture_stream(output: OutputContainer, sides: tuple[int, int], frame_seconds: float) -> VideoStream:
    stream = output.add_stream("libx264", rate=Fraction(1 / frame_seconds).limit_denominator(3600))
    context = stream.codec_context
    context.width, context.height = sides
    context.pix_fmt, context.color_range = "yuv420p", _LIMITED_RANGE
    context.colorspace = context.color_primaries = context.color_trc = _BT709
    context.max_b_frames = 0  # so that each packet's duration is its frame's
    context.flags |= Flags.frame_duration
    stream.time_base = context.time_base = _TICK
    return stream


def _picture_packets(
    stream: VideoStream, frames: Iterator[Shown[Decoded]], start: float, end: float
) -> Iterator[VideoPacket]:
    scaler, reformatter, latest = Scaler(photo=True), VideoReformatter(), -1
    for shown in frames:
        layout = plan_layout(shown.frame.shape, size=max(stream.width, stream.height), fit="pad")
        square = scaler.scale(shown.frame.frame, layout, "bicubic")
        rgb = VideoFrame.from_ndarray(_middle(square, (stream.width, stream.height)), "rgb24")
        frame = reformatter.reformat(
            rgb, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range="MPEG", threads=1
        )
        latest = 0 if latest < 0 else max(latest + 1, round((shown.start_seconds - start) / _TICK))
        frame.pts, frame.time_base = latest, _TICK
        frame.duration = max(1, round((min(shown.end_seconds, end) - start) / _TICK) - latest)
        yield from stream.encode(frame)
    yield from stream.encode(None)
