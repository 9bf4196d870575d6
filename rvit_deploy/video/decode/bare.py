"""Finds a time in a bare H.264 or HEVC stream, which has no timestamps, by counting its packets."""

import re
from collections.abc import Callable, Iterator
from itertools import chain

from rvit_deploy.video.decode.decoding import Decoded
from rvit_deploy.video.decode.runs import KeyFrames
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.streams import VideoInput

FORMATS = {"h264", "hevc"}
_MOST_HELD_BYTES = 128 << 20
# HEVC's RASL pictures follow a key frame and show before it. A decoder that begins there drops them.
_RASL = re.compile(rb"\x00\x00\x01[\x10\x12]")


def can_skip(source: VideoInput, first: Decoded) -> bool:
    """Whether each packet is a frame. The fields of an interlaced one may come apart."""
    return source.format in FORMATS and first.frame.key_frame and not first.frame.interlaced_frame


def skip_to(
    source: VideoInput, packets: Iterator[VideoPacket], target: float, lasting: Callable[[float], float]
) -> tuple[float, Iterator[VideoPacket]]:
    """The packets from a key frame before `target`, and the time of the first frame that they give."""
    key_frames, held, held_bytes = KeyFrames(source.stream), list[VideoPacket](), 0
    seconds = began = 0.0
    keys, is_leading = 0, False  # of the key frames, the last two are held
    later_began, later = 0.0, 0
    for packet in packets:
        if packet.is_keyframe and key_frames.starts_afresh(packet):
            del held[: later if keys else None]
            began, later_began, later, held_bytes = later_began, seconds, len(held), 0
            keys, is_leading = keys + 1, source.format == "hevc"
        else:
            is_leading = is_leading and bool(_RASL.search(memoryview(packet)))
        held.append(packet)
        held_bytes += packet.size
        step = lasting((packet.duration or 0) * source.tick_seconds)
        is_dropped = is_leading and not packet.is_keyframe
        if keys and not (is_dropped and keys == 1):
            seconds, later_began = seconds + step, later_began + step * is_dropped
        if seconds > target or held_bytes > _MOST_HELD_BYTES:
            break
    return began, chain(held, packets)
