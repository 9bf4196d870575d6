"""Reads one stream's packets, going on past damage, and notices what the container skipped or never held."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from rvit_deploy.errors import VideoError
from rvit_deploy.video.damage import Damage
from rvit_deploy.video.limits import MAX_READ_ERRORS_IN_A_ROW
from rvit_deploy.video.sources import Input, cause_of
from rvit_deploy.video.streams import format_of, frame_seconds, stated_file_end, stated_stream_end

if TYPE_CHECKING:
    from av import Packet, VideoStream

# These demuxers skip to the next good block without an error. Their packets lie end to end, a header apart.
_SILENT_SKIPPERS = {"matroska", "flv"}
_HEADER_BYTES = 128


class PacketReader:
    def __init__(self, source: Input, stream: VideoStream, damage: Damage) -> None:
        from av.stream import Discard

        self._input, self._stream, self._damage = source, stream, damage
        container = source.container
        self._watch_bytes = format_of(container) in _SILENT_SKIPPERS
        self._ticks = [float(each.time_base or 0) for each in container.streams]
        self._reached = self._video_reached = -math.inf
        self._last: Packet[Any] | None = None
        self._next_byte = 0
        self._stopped = False
        self._stated_end = stated_stream_end(container, stream)
        if self._stated_end is None:
            # The sound may outlast the picture, so the file's duration is compared with all of its streams.
            self._stated_end = stated_file_end(container)
        else:
            for other in container.streams:
                if other.index != stream.index:
                    other.discard = Discard.all

    def __iter__(self) -> Iterator[Packet[VideoStream]]:
        """From where the container stands to its end."""
        from av import FFmpegError
        from av.error import ExitError, InvalidDataError

        self._last = None
        index, errors = self._stream.index, 0
        while errors < MAX_READ_ERRORS_IN_A_ROW:
            try:
                for packet in self._input.container.demux():
                    if _ends_the_file(packet):
                        break
                    errors = 0
                    self._follow(packet)
                    # An empty packet repeats the last picture, but a decoder would take it for the end.
                    if packet.stream_index == index and packet.size:
                        yield cast("Packet[VideoStream]", packet)
                        if self._stopped:
                            return
                break
            except FFmpegError as error:
                if self._input.is_remote and not isinstance(error, InvalidDataError):
                    cause = "the server stopped sending" if isinstance(error, ExitError) else cause_of(error)
                    raise VideoError(f"The download failed: {cause}.") from None
                if not errors:
                    self._damage.add_bad_packet(cause_of(error))
                errors += 1
        self._input.raise_read_error()

    def stop(self) -> None:
        """End the iteration that is under way, without reading on."""
        self._stopped = True

    def check_length(self, decoded_end: float) -> None:
        """Call at the end of the file, with the end of the last picture on the stream's own clock."""
        if self._damage.bad_packets:
            self._damage.gap_seconds += max(0.0, self._video_reached - decoded_end)
        if self._stated_end is not None:
            short = self._stated_end - max(self._reached, decoded_end)
            if short > max(0.1, 2.5 * frame_seconds(self._stream)):
                self._damage.cut_short_seconds = short

    def _follow(self, packet: Packet[Any]) -> None:
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            end = (stamp + (packet.duration or 0)) * self._ticks[packet.stream_index]
            self._reached = max(self._reached, end)
            if packet.stream_index == self._stream.index and not packet.is_discard:
                self._video_reached = end
        if not self._watch_bytes or packet.pos is None:
            return
        if self._last is None or packet.pos != self._last.pos:
            skipped = packet.pos - self._next_byte
            if self._last is not None and skipped > _HEADER_BYTES:
                skipped -= sum(data.data_size for data in self._last.iter_sidedata())
                self._damage.skipped_bytes += skipped if skipped > _HEADER_BYTES else 0
            self._next_byte = packet.pos
        self._next_byte += packet.size
        self._last = packet


def _ends_the_file(packet: Packet[Any]) -> bool:
    return packet.size == 0 and packet.pts is None and packet.dts is None and packet.pos is None
