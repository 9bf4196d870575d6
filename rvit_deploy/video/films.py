"""Finds the video streams that are films of their own, as from two lenses."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from itertools import product, takewhile

import numpy as np
from av import VideoStream
from av.stream import Disposition

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Array
from rvit_deploy.video.decode.sampling import Sample
from rvit_deploy.video.decode.track import Track
from rvit_deploy.video.options import Source, VideoOptions
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.sources import HostFile, may_stall, naming_errors
from rvit_deploy.video.source.streams import VideoInput
from rvit_deploy.video.source.urls import is_camera, is_url, source_name

_AUXILIARY = re.compile(r"\b(depth|disparity|alpha|matte|gain ?map|preview|thumb(nail)?s?)\b", re.IGNORECASE)
_NAMING_TAGS = ("title", "name", "handler_name")
_LARGEST_PREVIEW, _PREVIEW_SHARE = 320, 0.25
_COMPARED_SIDE, _MOMENTS, _MOMENT_SECONDS = 24, 6, 0.2
# Two fisheyes share their dark corners, and a dashcam's two views their sky and road.
_SAME_CORRELATION, _FLAT_LEVELS = 0.97, 3


def film_streams(source: Source) -> list[int]:
    """The `video_stream` numbers of the source's films. The first is the one that is read by default.

    Stills, previews, depth maps and other renditions of a film are left out. A pipe or a camera can be
    read only once, so it is not looked at, and gives [0]. A file object keeps its position.
    """
    file = None if isinstance(source, str | os.PathLike) else HostFile(source)
    if is_camera(source) or (may_stall(source) and not is_url(source)) or (file and not file.seekable()):
        return [0]

    def opened(options: VideoOptions) -> VideoInput:
        if file:
            file.seek(0, os.SEEK_SET)
        return VideoInput(source, options)

    @cache
    def pictures(number: int, seconds: float) -> list[Array]:
        """Those of a moment, since renditions at two frame rates do not show quite the same."""
        options = VideoOptions(
            start=seconds, end=seconds + _MOMENT_SECONDS, fps=60, fit="stretch", video_stream=number
        )
        samples: list[Sample] = []
        with suppress(VideoError), ExitStack() as cleanup:
            track = Track(opened(options), cleanup, size=_COMPARED_SIDE, motion_grid=None, threads=1)
            for shown in takewhile(lambda _: not track.sampler.times.is_finished, track.frames()):
                track.sampler.show(shown.frame)
                track.sampler.sample_until(shown.end_seconds)
                samples += list(track.sampler.take_ready())[:1]
        return [each.pixels.astype(np.float32) for each in samples]

    with naming_errors(source_name(source)), ffmpeg_log.listening(), ExitStack() as cleanup:
        if file:
            cleanup.callback(file.seek, 0, os.SEEK_SET)
        video = opened(VideoOptions())
        with video.container:
            others = [each for each in video.moving_streams() if each is not video.stream]
            numbers = [video.videos.index(each) for each in others if not _is_auxiliary(each, video.stream)]
        seconds = min(video.stated_seconds or 10, 3600 if video.can_seek else 10)
        times = [seconds * step / _MOMENTS for step in range(_MOMENTS)]
        films = [video.stream_number]
        for number in numbers:
            if pictures(number, 0) and all(_differ(pictures, number, it, times) for it in films):
                films.append(number)
        return films


def _is_auxiliary(stream: VideoStream, film: VideoStream) -> bool:
    if stream.codec_context is None or stream.disposition & (Disposition.dependent | Disposition.metadata):
        return True
    names = " ".join(text for key, text in stream.metadata.items() if key.lower() in _NAMING_TAGS)
    is_grey, film_is_grey = (bool(it.format and it.format.name.startswith("gray")) for it in (stream, film))
    side, film_side = (max(each.width, each.height) for each in (stream, film))
    is_tiny = side <= min(_LARGEST_PREVIEW, _PREVIEW_SHARE * film_side)
    return bool(_AUXILIARY.search(names)) or is_grey > film_is_grey or is_tiny


def _differ(pictures: Callable[[int, float], list[Array]], one: int, other: int, times: list[float]) -> bool:
    """One unlike moment is not enough, as at a dissolve, unless the stream has no other."""
    unlike = compared = 0
    for seconds in times:
        if unlike > 1 or not pictures(one, seconds):
            break
        pairs = product(pictures(one, seconds), pictures(other, seconds))
        unlike, compared = unlike + (not any(_are_alike(*pair) for pair in pairs)), compared + 1
    return unlike >= min(2, compared)


def _are_alike(one: Array, other: Array) -> bool:
    greys = [each.mean(axis=2).ravel() for each in (one, other)]
    if min(each.std() for each in greys) < _FLAT_LEVELS:
        return bool(abs(one - other).mean() < _FLAT_LEVELS)
    return bool(abs(np.corrcoef(*greys)[0, 1]) > _SAME_CORRELATION)
