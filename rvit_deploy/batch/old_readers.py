"""Tells which features an earlier release made from a video that it read wrongly. CHANGELOG.md lists them.

It reads little more than a video's header, so that a rare fault costs no collection a second encoding.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rvit_deploy.errors import VideoError
from rvit_deploy.options import FilePath
from rvit_deploy.video import (
    READER_VERSION,
    VideoInput,
    VideoOptions,
    VideoReader,
    coded_corner,
    naming_errors,
    stated_end,
)

_LEAST_HOLD_SECONDS = 1.0  # the reader holds a last picture for longer sound only
_LEAST_OFFSET_SECONDS = 0.1  # a codec's own delay is shorter


def why_misread(metadata: Mapping[str, Any], video: FilePath | None) -> str:
    """Empty, if nothing speaks against the features. Without their video, only their metadata can."""
    fault = ""
    with suppress(AttributeError, KeyError, TypeError, VideoError), naming_errors(""):
        details = metadata["video"]
        if details.get("reader_version", 0) < READER_VERSION and "live" not in metadata:
            if "offset_seconds" not in details:  # which release 0.1 began to record
                fault = _of_first_release(metadata, video)
            fault = fault or (_of_length(metadata, video) if video else "")
    return fault and f"an earlier release misread {fault}"


def _of_first_release(metadata: Mapping[str, Any], video: FilePath | None) -> str:
    old, settings = metadata["video"], metadata["settings"]
    if any("HDR video" in warning for warning in metadata.get("warnings", ())):
        return "its HDR colours"
    if video is None:
        return ""
    number = settings.get("video_stream")
    now, source = (
        _details(video, end=1e-3, video_stream=number),
        VideoInput(video, VideoOptions(video_stream=number)),
    )
    with source.container:
        stream = source.stream
        shifts_motion = (
            settings.get("keep") == "motion" and settings.get("interleave") and any(coded_corner(stream))
        )
        hides_frames = source.format == "mov" and stream.frames > sum(
            not each.is_discard for each in stream.index_entries
        )
    faults = {
        "which of its tracks is the film": now["stream_index"] != old["stream_index"],
        "when its pictures begin": now["offset_seconds"] > _LEAST_OFFSET_SECONDS,
        "its crop": shifts_motion
        or any(now[side] != old[side] for side in ("displayed_width", "displayed_height")),
        "its picture": old["codec"] == "tiff",
    }
    if fault := next(filter(faults.get, faults), ""):
        return fault
    # An edit list hides frames too. Only reading tells a trimmed file from a broken one.
    if hides_frames and _details(video, fps=0.01, video_stream=number)["lost_frames"] > old["lost_frames"]:
        return "its timing table"
    return ""


def _details(video: FilePath, **options: Any) -> dict[str, Any]:
    with VideoReader(video, VideoOptions(**options), size=16, motion_grid=None, threads=1) as reader:
        list(reader)
    return reader.details


def _of_length(metadata: Mapping[str, Any], video: FilePath) -> str:
    """A hole in an AVI, and sound after the last picture, both left the features short."""
    settings = metadata["settings"]
    source = VideoInput(video, VideoOptions(video_stream=settings.get("video_stream")))
    with source.container as container:
        stream, stated = source.stream, source.stated_stream_end()
        began = (stream.start_time or 0) * source.tick_seconds
        end = began + (settings.get("start") or 0) + metadata["duration_seconds"]
        is_whole = end < began + (settings.get("end") or math.inf) - 1e-3
        if source.format == "avi" and stated:
            reached = end + source.frame_seconds / 2 >= stated
            if not (
                reached
                if is_whole
                else sum(each.size > 0 for each in container.demux(stream)) >= stream.frames
            ):
                return "the times after a hole"
        # Not every format states each stream's own length.
        sounds = [
            stated_end(each) if each.duration else source.stated_file_end() or 0
            for each in container.streams.audio
        ]
    is_damaged = any("damaged" in warning for warning in metadata.get("warnings", ()))
    if is_whole and not is_damaged and max(sounds, default=0) - end > _LEAST_HOLD_SECONDS:
        return "its length, since its sound outlasts its picture"
    return ""
