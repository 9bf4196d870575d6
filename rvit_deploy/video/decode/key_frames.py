"""Tells the packets at which a fresh decoder gives exactly the pictures of one that has read all before.

A container's key frame flag is not enough. H.264 sets it on recovery points, whose pictures may be only
near the true ones, and a key frame may depend on parameter sets that an earlier packet brought.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import Packet, VideoStream

_START_CODE = b"\0\0\1"
_MPEG_SEQUENCE_HEADER = _START_CODE + b"\xb3"
# The types of the NAL units that begin a sequence, and of those that hold parameter sets.
_NAL_TYPES = {"h264": ({5}, {7, 8}), "hevc": ({16, 17, 18, 19, 20, 21}, {33, 34})}
# Where an MP4 or Matroska header gives the size of the units' length fields.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
MPEG_CODECS = {"mpeg1video", "mpeg2video"}
# Each gives one frame for each packet.
CODECS = {*_NAL_TYPES, *MPEG_CODECS, "vp8", "vp9", "libdav1d", "mjpeg", "prores", "dnxhd"}


class KeyFrames:
    """Call `starts_afresh` with each key packet, in order."""

    def __init__(self, stream: VideoStream) -> None:
        self._codec, self._header = stream.codec_context.name, stream.codec_context.extradata or b""
        self._header_is_stale = self._header_was_needed = False
        at = _LENGTH_SIZE_AT.get(self._codec, 0)
        self._length_size = (
            (self._header[at] & 3) + 1 if self._header[:1] == b"\1" and self._header[at:] else 0
        )

    @property
    def has_lost_header(self) -> bool:
        """Whether a decoder that reads on could not go back, since an earlier key frame needs the header."""
        return self._header_is_stale and self._header_was_needed

    def starts_afresh(self, packet: Packet[VideoStream]) -> bool:
        if self._codec in MPEG_CODECS:
            return _MPEG_SEQUENCE_HEADER in bytes(memoryview(packet)[:256])
        if self._codec not in _NAL_TYPES:
            return True
        starts, parameter_sets = _NAL_TYPES[self._codec]
        self._header_is_stale |= packet.has_sidedata("new_extradata")
        kinds = set()
        for unit in filter(None, self._units(bytes(packet))):
            kinds.add(kind := unit[0] & 31 if self._codec == "h264" else unit[0] >> 1 & 63)
            if kind in parameter_sets:
                self._header_is_stale |= unit.rstrip(b"\0") not in self._header
        self._header_was_needed |= not (parameter_sets <= kinds or self._header_is_stale)
        return bool(kinds & starts) and (parameter_sets <= kinds or not self._header_is_stale)

    def _units(self, data: bytes) -> Iterator[bytes]:
        if not self._length_size:
            yield from data.split(_START_CODE)[1:]
            return
        end = 0
        while (start := end + self._length_size) < len(data):
            end = start + int.from_bytes(data[end:start])
            yield data[start:end]
