"""Finds a time in a bare H.264 or HEVC stream, which has no timestamps, by counting its packets."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from rvit_deploy.video.decode.decoding import Decoded
from rvit_deploy.video.decode.runs import KeyFrames
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.streams import VideoInput

FORMATS = {"h264", "hevc"}
_MOST_HELD_BYTES = 128 << 20
# HEVC's RASL pictures follow a key frame and show before it. A decoder that begins there drops them.
_RASL = re.compile(rb"\x00\x00\x01[\x10\x12]")


@dataclass
class _Group:
    seconds: float = 0.0  # when its key frame shows
    has_key: bool = False
    packets: list[VideoPacket] = field(default_factory=list)
    leading: int = 0
    size_bytes: int = 0


def can_skip(source: VideoInput, first: Decoded) -> bool:
    """Whether each packet is a frame. The fields of an interlaced one may come apart."""
    return source.format in FORMATS and first.frame.key_frame and not first.frame.interlaced_frame


def skip_to(
    source: VideoInput, packets: Iterator[VideoPacket], target: float, lasting: Callable[[float], float]
) -> tuple[float, Iterator[VideoPacket]]:
    """The packets from a key frame before `target`, and the time of the first frame that they give."""
    key_frames, is_hevc = KeyFrames(source.stream), source.format == "hevc"
    # The last two, since a key frame's leading pictures need the group before.
    groups, seconds = deque([_Group()], maxlen=2), 0.0
    for packet in packets:
        if packet.is_keyframe and key_frames.starts_afresh(packet):
            groups.append(_Group(seconds, has_key=True))
        group = groups[-1]
        group.packets.append(packet)
        group.size_bytes += packet.size
        step = lasting((packet.duration or 0) * source.tick_seconds) * group.has_key
        if is_hevc and len(group.packets) == 2 + group.leading and _RASL.search(memoryview(packet)):
            step *= groups[0].has_key
            group.leading, group.seconds = group.leading + 1, group.seconds + step
        seconds += step
        if seconds > target or group.size_bytes > _MOST_HELD_BYTES:
            break
    if not groups[0].has_key and len(groups) > 1:
        groups.popleft()
    del groups[0].packets[1 : 1 + groups[0].leading]
    return groups[0].seconds, chain(*(each.packets for each in groups), packets)
