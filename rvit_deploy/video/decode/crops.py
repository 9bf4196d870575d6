"""Reads the crops that a container and an H.264 header state. PyAV has them only in FFmpeg's log."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from rvit_deploy.video.source import ffmpeg_log

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer


def container_crop(stream: VideoStream) -> tuple[int, int, int, int]:
    """The pixels that a player hides at the left, right, top and bottom of each decoded frame."""
    summary = ffmpeg_log.summary_of(cast("InputContainer", stream.container))
    for section in re.split(r"(?m)^ +Stream #0:", summary)[1:]:
        crop = re.search(r"(?m)^ +Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)$", section)
        if crop and re.match(rf"{stream.index}\b", section):
            left, right, top, bottom = map(int, crop.groups())
            return left, right, top, bottom
    return 0, 0, 0, 0


def coded_corner(stream: VideoStream) -> tuple[int, int]:
    """Where a decoded frame begins on the grid of its motion vectors, which ignore the codec's crop."""
    from av import FFmpegError
    from av.bitstream import BitStreamFilterContext

    if stream.codec_context.name != "h264":
        return 0, 0
    with ffmpeg_log.hearing_everything() as lines, suppress(FFmpegError):  # decoding reports a bad header
        BitStreamFilterContext("trace_headers", stream)
    traced = re.findall(r"(\w+) +[01]+ = (\d+)", "".join(text for _, _, text in lines))
    fields = {name: int(value) for name, value in reversed(traced)}
    # The offsets count chroma samples, and the rows of one field (H.264, section 7.4.2.1.1).
    across, down = {1: (2, 2), 2: (2, 1)}.get(fields.get("chroma_format_idc", 1), (1, 1))
    down *= 2 - fields.get("frame_mbs_only_flag", 1)
    return across * fields.get("frame_crop_left_offset", 0), down * fields.get("frame_crop_top_offset", 0)
