"""Times an AVI file's packets by its index. FFmpeg counts them, and so runs early after a hole."""

from __future__ import annotations

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from av import Packet

from rvit_deploy.video.source.clock import shifted
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.streams import VideoInput

P = TypeVar("P", bound="Packet[Any]")

_CHUNK_HEADER, _ENTRY = 8, struct.Struct("<4s3I")
_MOST_ENTRIES_A_FRAME = 8


class _Entry(NamedTuple):
    byte: int  # of the chunk's header
    size: int
    stamp: int


class AviIndex:
    """Make it before reading, since FFmpeg adds what it reads to its own index, as it has timed it."""

    def __init__(self, source: VideoInput, damage: Damage) -> None:
        stream, self._damage, self._lost_bytes = source.stream, damage, 0
        self._stream_index = stream.index
        self._entries = [_Entry(each.pos, each.size, each.timestamp) for each in stream.index_entries]
        self.is_whole = bool(self._entries) and self._entries[-1].stamp >= stream.frames - 1
        if self._entries and source.path and not self.is_whole:
            with suppress(OSError):
                self._find_displaced(source.path, stream.frames)

    def restamp(self, packets: Iterator[P]) -> Iterator[P]:
        entries, shift, lost_bytes = self._entries, 0, 0
        for packet in packets:
            if packet.stream_index != self._stream_index or packet.pos is None or packet.dts is None:
                yield packet
                continue
            byte = packet.pos - _CHUNK_HEADER
            # The bytes that are lost before it are at least as many as before the last, and at most all.
            least, most = sorted((byte + lost_bytes, byte + self._lost_bytes))
            places = range(bisect_left(entries, (least,)), bisect_right(entries, (most + 1,)))
            for place in (*places[:1], *places[-1:], *places):
                entry = entries[place]
                if entry.size == packet.size and entry.stamp - packet.dts >= shift:
                    self._damage.lost_frames += entry.stamp - packet.dts - shift
                    shift, lost_bytes = entry.stamp - packet.dts, entry.byte - byte
                    break
            yield shifted(packet, shift) if shift else packet

    def _find_displaced(self, path: Path, frames: int) -> None:
        """Where bytes have been lost or added, the index is not at the place that the header gives."""
        with path.open("rb") as file:
            most = min(_MOST_ENTRIES_A_FRAME * _ENTRY.size * frames, 1 << 26) + 4096
            begin = file.seek(max(0, file.seek(0, os.SEEK_END) - most))
            tail = file.read()
        before, name, after = tail.rpartition(b"idx1")
        length = int.from_bytes(after[:4], "little")
        if not (name and 0 < length <= len(after) - 4) or length % _ENTRY.size:
            return
        rows = list(_ENTRY.iter_unpack(after[4 : 4 + length]))
        names = (b"%02ddc" % self._stream_index, b"%02ddb" % self._stream_index)
        ours = [(offset, size) for name, _, offset, size in rows if name in names]
        listed = [_Entry(offset, size, number) for number, (offset, size) in enumerate(ours) if size]
        if listed and listed[0].size == (first := self._entries[0]).size:
            base, stamp = first.byte - listed[0].byte, first.stamp - listed[0].stamp
            self._entries = [_Entry(each.byte + base, each.size, each.stamp + stamp) for each in listed]
            end = max(offset + _CHUNK_HEADER + size + size % 2 for _, _, offset, size in rows)
            self._lost_bytes, self.is_whole = base + end - begin - len(before), True
