"""Cuts a span of a video file to an MP4 or an HLS segment, or one frame to a JPEG, as a player shows it.

Times count from the first decoded frame, as those of features do.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import av
import numpy as np
from av import VideoFrame, VideoStream
from av.codec.context import Flags
from av.container import OutputContainer
from av.video.frame import PictureType

from rvit_deploy.errors import VideoError
from rvit_deploy.video.clips.sound import add_sound, sound_of
from rvit_deploy.video.decode.decoding import Decoded
from rvit_deploy.video.decode.timeline import Shown
from rvit_deploy.video.decode.track import Track
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.picture.geometry import plan_layout
from rvit_deploy.video.picture.scaling import Scaler
from rvit_deploy.video.picture.showing import for_people
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.sources import Input, naming_errors
from rvit_deploy.video.source.streams import VideoInput

# A frame, with the times at which it comes and goes.
_Picture: TypeAlias = tuple[VideoFrame, tuple[float, float]]

_NO_PICTURE: _Picture = VideoFrame(), (0, 0)
_TICK = Fraction(1, 90_000)
# Matroska rounds times to milliseconds. A frame that shows for less than this within a span is outside it.
_ROUNDING_SECONDS = 6e-4
_LATE_START_SECONDS = 0.05
_BT709, _LIMITED_RANGE = 1, 1
_JPEG_QUALITY = 82
_FAST, _FINE = {"preset": "ultrafast", "crf": "26"}, {"preset": "veryfast", "crf": "18"}
# Each segment counts its packets from 0, which a demuxer would otherwise take for a loss.
_SEGMENT_OPTIONS = {"mpegts_copyts": "1", "mpegts_flags": "initial_discontinuity"}
_HELD_SECONDS = 0.1, 0.5
_BROWSER_SOUND = {"aac", "mp3", "opus", "vorbis", "flac"}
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
        frames = _frames(_open(video, seconds, video_stream, 1, cleanup), seconds, math.inf, checkpoint)
        first = next(frames)
        pictures = _shown(chain([first], frames), _sides(first.frame, longest_side), "rgb24", cleanup)
        Image.fromarray(next(pictures)[0].to_ndarray()).save(file, "JPEG", quality=_JPEG_QUALITY)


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
    _write(video, (start, end), file, preview_side, video_stream, threads, checkpoint, is_segment=False)


def write_segment(
    video: Path,
    start: float,
    end: float,
    file: BinaryIO,
    *,
    longest_side: int,
    video_stream: int | None = None,
    threads: int = 1,
    checkpoint: Callable[[], object] = bool,
) -> None:
    """One HLS segment: MPEG-TS with H.264 and AAC, whose timestamps are the features' times.

    It plays on from any segment that ends at `start`, with no gap, repeat or click.
    """
    _write(video, (start, end), file, longest_side, video_stream, threads, checkpoint, is_segment=True)


def _write(
    video: Path,
    span: tuple[float, float],
    file: BinaryIO,
    side: int | None,
    video_stream: int | None,
    threads: int,
    checkpoint: Callable[[], object],
    *,
    is_segment: bool,
) -> None:
    with naming_errors(video.name), ExitStack() as cleanup:
        track = _open(video, span[0], video_stream, threads, cleanup)
        frames, frame_seconds = _frames(track, *span, checkpoint), track.source.frame_seconds
        first = next(frames)
        muxer, options = ("mpegts", _SEGMENT_OPTIONS) if is_segment else ("mp4", {})
        output = cleanup.enter_context(av.open(file, "w", muxer, container_options=dict(options)))
        sides = _sides(first.frame, side)
        stream = _picture_stream(output, sides, frame_seconds)
        stream.codec_context.options = dict(_FAST if side else _FINE)
        stream.codec_context.thread_count = threads
        again, origin = VideoInput(video, track.source.options), track.timeline.origin_seconds or 0
        sound = add_sound(again, output, cleanup, origin, span, is_segment=is_segment)
        pictures = _shown(chain([first], frames), sides, "yuv420p", cleanup)
        timed = _of_segment(pictures, *span, frame_seconds) if is_segment else _of_clip(pictures, *span)
        packets = _picture_packets(stream, timed)
        for packet in heapq.merge(packets, sound, key=lambda each: (each.dts or 0) * each.time_base):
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
    """Whether a browser that can play the file shows our stream, on our clock, with its sound.

    Where timestamps do not begin at zero, some browsers count from the first and some do not. And a browser
    plays a file whose sound it cannot decode in silence, with no error.
    """
    with naming_errors(video.name), Input(video).container as container:
        if video_stream or abs(container.start_time or 0) > _LATE_START_SECONDS * 1e6:
            return False
        if (sound := sound_of(container)) is None:
            return True
        # One browser takes the first stream, and another the one that is marked as the default.
        codecs = (each.codec_context for each in (sound, container.streams.audio[0]))
        return all(each and each.codec.canonical_name in _BROWSER_SOUND for each in codecs)


def _open(video: Path, start: float, video_stream: int | None, threads: int, cleanup: ExitStack) -> Track:
    """A strict track gives every frame. It only counts damage, which a clip shows as a player would."""
    options = VideoOptions(start=start, video_stream=video_stream, strict=True)
    track = Track(VideoInput(video, options), cleanup, size=1, motion_grid=None, threads=threads)
    track.hurries = True
    return track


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


def _shown(
    frames: Iterable[Shown[Decoded]], sides: tuple[int, int], pixel_format: str, cleanup: ExitStack
) -> Iterator[_Picture]:
    timed = ((each.frame.frame, each.frame.shape, (each.start_seconds, each.end_seconds)) for each in frames)
    return cleanup.enter_context(closing(for_people(timed, sides, pixel_format)))


def _of_clip(pictures: Iterator[_Picture], start: float, end: float) -> Iterator[_Picture]:
    for number, (frame, (since, until)) in enumerate(pictures):
        yield frame, (since - start if number else 0, min(until, end) - start)


def _of_segment(
    pictures: Iterator[_Picture], start: float, end: float, frame_seconds: float
) -> Iterator[_Picture]:
    """The frames that begin in it. MPEG-TS has no durations, so a picture that is held is sent again."""
    longest = min(max(_HELD_SECONDS[0], 1.5 * frame_seconds), _HELD_SECONDS[1])
    for (frame, (since, until)), following in pairwise(chain(pictures, [_NO_PICTURE])):
        is_brief = until - since <= longest
        if is_brief and since + _ROUNDING_SECONDS < start and following is not _NO_PICTURE:
            continue
        if not is_brief or following is _NO_PICTURE:
            since, until = max(since, start), min(until, end)
        for span in pairwise(np.linspace(since, until, max(1, math.ceil((until - since) / longest)) + 1)):
            yield frame, span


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


def _picture_packets(stream: VideoStream, pictures: Iterator[_Picture]) -> Iterator[VideoPacket]:
    latest = -1
    for frame, (since, until) in pictures:
        latest = max(latest + 1, round(since / _TICK))
        frame.pts, frame.time_base, frame.pict_type = latest, _TICK, PictureType.NONE
        frame.duration = max(1, round(until / _TICK) - latest)
        yield from stream.encode(frame)
    yield from stream.encode(None)
