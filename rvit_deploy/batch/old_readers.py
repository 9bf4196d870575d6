"""Tells which features an earlier release made from a video that it read wrongly. CHANGELOG.md lists them.

Only a video's header and its first frame are read, so a rare fault costs no collection a second encoding.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rvit_deploy.errors import VideoError
from rvit_deploy.video import READER_VERSION, VideoInput, VideoOptions, VideoReader, naming_errors

_LEAST_HOLD_SECONDS = 1.0  # the reader holds a last picture for longer sound only
_LEAST_OFFSET_SECONDS = 0.1  # a codec's own delay is shorter


def why_misread(metadata: Mapping[str, Any], video: str | os.PathLike[str] | None) -> str:
    """Empty, if nothing speaks against the features. Without their video, only their metadata can."""
    fault = ""
    with suppress(AttributeError, KeyError, TypeError, VideoError), naming_errors(""):
        details = metadata["video"]
        if details.get("reader_version", 0) < READER_VERSION and "live" not in metadata:
            if "offset_seconds" not in details:  # which release 0.1 began to record
                fault = _of_first_release(metadata, video)
            fault = fault or (_of_length(metadata, video) if video else "")
    return fault and f"an earlier release misread {fault}"


def _of_first_release(metadata: Mapping[str, Any], video: str | os.PathLike[str] | None) -> str:
    old, settings = metadata["video"], metadata["settings"]
    if any("HDR video" in warning for warning in metadata.get("warnings", ())):
        return "its HDR colours"
    if video is None:
        return ""
    options = VideoOptions(end=1e-3, video_stream=settings.get("video_stream"))
    with VideoReader(video, options, size=16, motion_grid=None, threads=1) as reader:
        list(reader)
    now = reader.details
    if now["stream_index"] != old["stream_index"]:
        return "which of its tracks is the film"
    if now["offset_seconds"] > _LEAST_OFFSET_SECONDS:
        return "when its pictures begin"
    if any(now[side] != old[side] for side in ("displayed_width", "displayed_height")):
        return "its crop"
    return "its picture" if old["codec"] == "tiff" else ""


def _of_length(metadata: Mapping[str, Any], video: str | os.PathLike[str]) -> str:
    """A hole in an AVI, a broken timing table and sound after the pictures all left the features short."""
    old, settings = metadata["video"], metadata["settings"]
    source = VideoInput(video, VideoOptions(video_stream=settings.get("video_stream")))
    with source.container as container:
        stream, is_first = source.stream, "offset_seconds" not in old
        began = float((stream.start_time or 0) * source.tick_seconds)
        stated, whole = source.stated_stream_end(), source.stated_file_end()
        sounds = [
            ((each.start_time or 0) + each.duration) * each.time_base
            for each in container.streams.audio
            if each.duration and each.time_base
        ]
        sound = float(max(sounds, default=(whole or 0) if container.streams.audio else 0))
        asked = settings.get("end") or math.inf
        end = began + (settings.get("start") or 0) + metadata["duration_seconds"]
        if source.format == "avi" and stated:
            frames = (
                sum(each.size > 0 for each in container.demux(stream)) if asked < math.inf else stream.frames
            )
            if frames < stream.frames or end < min(stated, began + asked) - source.frame_seconds / 2:
                return "the times after a hole"
        if (
            is_first
            and source.format == "mov"
            and stated
            and end < min(stated, began + asked) - 1 / settings["fps"]
        ):
            return "its timing table"
    is_damaged = any("damaged" in warning for warning in metadata.get("warnings", ()))
    if not is_damaged and sound - end > _LEAST_HOLD_SECONDS and end < began + asked - 1e-3:
        return "its length, since its sound outlasts its picture"
    return ""
