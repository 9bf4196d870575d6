"""Demuxes one stream, continuing past damage, and detects skipped bytes and truncated files."""

import errno
import math
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple, cast

from av import FFmpegError, Packet, VideoStream
from av.error import ExitError, InvalidDataError
from av.stream import Discard, Stream

from rvit_deploy.errors import VideoError
from rvit_deploy.video.options import MAX_LONG_GAPS_SECONDS, MAX_READ_ERRORS_IN_A_ROW
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.avi_index import AviIndex
from rvit_deploy.video.source.clock import Clock
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.provenance import describe_source_file
from rvit_deploy.video.source.sources import cause_of
from rvit_deploy.video.source.streams import BROADCAST_FORMATS, VideoInput, stated_end

if TYPE_CHECKING:  # Packet is generic only in PyAV's stubs
    VideoPacket = Packet[VideoStream]
else:
    VideoPacket = Packet

# These demuxers skip to the next good block without an error. Their packets lie end to end, a header apart.
_SILENT_SKIPPERS = {"matroska", "flv"}
_HEADER_BYTES = 128
# In these the clock may restart or jump, so only the packets before a time tell where it is. Each has the
# byte at which its packets begin.
_RESTARTING = {"mpegts": 0, "mpeg": 0, "flv": 13, "hls": 0}
_LEAST_MARK_SECONDS, _MOST_REORDERED = 1, 4
# A demuxer and its parser hold back a stream's last packets until the end of the file.
_HELD_PACKETS = 3
_TIMING_SLACK_SECONDS = 0.25
_HUNG_UP = "the server closed the connection"
_MAYBE_CUT = f"The download may be incomplete: {_HUNG_UP}, and neither it nor the video states a length."
_ANOTHER_STREAM = "Another video stream begins partway through, as after a splice, and was not read."
# Any number of bytes may rightly follow the last packet in these: attachments, trimmed video, skipped sound.
_OPEN_ENDED = {"mov", "matroska", "avi"}
# In the others, this many may: closing tags, padding and an index.
_TRAILER_BYTES = {"flv": 2048, "apng": 2048, "swf": 2048, "asf": 16384}
_USUAL_TRAILER_BYTES = 1 << 20
_INDEX_BYTES_A_SECOND = {"flv": 0, "asf": 32}
_USUAL_INDEX_BYTES_A_SECOND = 1024
_LARGEST_ASF_PACKET_BYTES = 1 << 16
_SECOND_INDEX = "Found duplicated MOOV Atom"
_REMEDY = "If it is several files joined end to end, encode each one."


class _Mark(NamedTuple):
    """A key frame. `seconds` is on the restamped clock, and `shift` is the clock's there."""

    seconds: float
    byte: int
    shift: int


@lru_cache(maxsize=64)
def _known_marks(*_file_and_stream: object) -> list[_Mark]:
    return []


class PacketReader:
    def __init__(self, source: VideoInput, damage: Damage, also: Stream | None = None) -> None:
        """Streams other than the video's and `also` may be skipped."""
        self._input, self._stream, self._damage = source, source.stream, damage
        streams = source.container.streams
        self._ticks = [float(each.time_base or 0) for each in streams]
        self._reached = self._video_reached = -math.inf
        self._sound_streams = {each.index for each in streams.audio}
        self.sound_end = -math.inf  # on the stream's own clock, once all is read
        self._last: VideoPacket | None = None
        self._next_byte = self._furthest_byte = 0
        self._began = self._discarded_later = self._hung_up = False
        self.stopping = False  # set it to end the iteration that is under way, without reading on
        self._yet_to_begin = {each.index for each in streams.video} - {self._stream.index}
        self._packets_since_another_began = math.inf
        self._sought: Iterator[VideoPacket] | None = None
        self._clock = Clock(source, damage) if source.format in _RESTARTING and source.tick_seconds else None
        self._avi_index = AviIndex(source, damage) if source.format == "avi" else None
        self._stated_end = source.stated_stream_end()
        self._trusts_header = self._stated_end is not None
        if self._trusts_header:
            for other in streams:
                if other not in (self._stream, also):
                    other.discard = Discard.all
            self.sound_end = max(map(stated_end, streams.audio), default=0)
        else:
            # The sound may outlast the picture, so the file's duration is compared with all of its streams.
            self._stated_end = source.stated_file_end()

    def __iter__(self) -> Iterator[VideoPacket]:
        """The stream's packets, from the container's current position to its end."""
        self._last, index = None, self._stream.index
        for packet in self.of_all_streams():
            self._follow(packet)
            # An empty packet repeats the last picture, but a decoder would take it for the end.
            if packet.stream_index == index and packet.size:
                yield packet
                if self.stopping:
                    return

    def of_all_streams(self) -> Iterator[VideoPacket]:
        sought, self._sought = self._sought, None
        timer = self._clock or self._avi_index
        return sought or (timer.restamp(self._read()) if timer else self._read())

    def seek(self, seconds: float) -> None:
        """Go to a key frame at or before this time of the packets' clock. It may raise FFmpeg's error."""
        source = self._input
        if not self._clock:
            source.container.seek(round(seconds / source.tick_seconds), stream=self._stream)
            return
        file = source.path and describe_source_file(source.path)
        known = _known_marks(*file.values(), self._stream.index) if file else []
        marks = known[:] or [_Mark(-math.inf, _RESTARTING[source.format], 0)]
        with ffmpeg_log.listening():  # a parser complains of the pictures that it joins halfway
            if marks[-1].seconds <= seconds:
                self._add_marks(marks, seconds)
                known[:] = marks if len(marks) > len(known) else known
            self._clock, self._sought = self._resume(marks[: bisect(marks, (seconds,))], self._damage)

    def _add_marks(self, marks: list[_Mark], seconds: float) -> None:
        """Read on, without decoding, to the first key frame after `seconds`."""
        others = {each: each.discard for each in self._input.container.streams if each is not self._stream}
        for each in others:
            each.discard = Discard.all
        tick, damage, self._damage = self._input.tick_seconds, self._damage, Damage()
        try:
            clock, packets = self._resume(marks, self._damage)
            for packet, byte in self._key_frames(packets):
                if packet.has_sidedata("new_extradata") and len(marks) > 1:  # later frames need this header
                    return
                if byte > marks[-1].byte and packet.dts is not None and clock.is_steady:
                    at = (
                        packet.dts + _MOST_REORDERED * (packet.duration or 0)
                        if packet.pts is None
                        else packet.pts
                    ) * tick
                    if at >= marks[-1].seconds + _LEAST_MARK_SECONDS:
                        marks.append(_Mark(at, byte, clock.shift))
                    if at > seconds:
                        return
        finally:
            self._damage = damage
            for each, discard in others.items():
                each.discard = discard

    def _resume(self, marks: list[_Mark], damage: Damage) -> tuple[Clock, Iterator[VideoPacket]]:
        """The packets from the last mark. Parsing begins at the one before, to be in step by then."""
        self._input.container.seek(marks[-2:][0].byte, unsupported_byte_offset=True)
        clock, packets = Clock(self._input, damage, marks[-1].shift), self._read()
        if len(marks) > 1:
            keys = (packet for packet, byte in self._key_frames(packets) if byte >= marks[-1].byte)
            packets = chain(islice(keys, 1), packets)
        restamped = clock.restamp(packets)
        return clock, chain(list(islice(restamped, 1)), restamped)

    def _key_frames(self, packets: Iterator[VideoPacket]) -> Iterator[tuple[VideoPacket, int]]:
        """Each with its place in the file. In MPEG-PS, only the first frame of a pack has one."""
        index, byte = self._stream.index, 0
        for packet in packets:
            if packet.stream_index == index:
                byte = packet.pos or byte
                if packet.is_keyframe:
                    yield packet, byte

    def _read(self) -> Iterator[VideoPacket]:
        errors = 0
        while errors < MAX_READ_ERRORS_IN_A_ROW:
            try:
                for packet in demux(self._input):
                    errors = 0
                    yield packet
                break
            except FFmpegError as error:
                if self._input.is_remote and not isinstance(error, InvalidDataError):
                    # A reply that states no length may end by hanging up, which FFmpeg takes for a failure.
                    self._hung_up = error.errno == errno.EIO and self._input.container.size is None
                    # Without ranges, an MP4 whose index came last fails at once. The caller explains that.
                    stranded = self._input.format == "mov" and self._reached == -math.inf
                    if self._hung_up or (stranded and error.errno == errno.EIO):
                        break
                    cause = f"{_HUNG_UP} early" if error.errno == errno.EIO else cause_of(error)
                    cause = "the server stopped sending" if isinstance(error, ExitError) else cause
                    raise VideoError(f"The download failed: {cause}.") from None
                if not errors:
                    self._damage.add_bad_packet(cause_of(error))
                errors += 1
        self._input.raise_read_error()

    def check_length(self, decoded_end: float) -> None:
        """At the end of the file, record any truncation. `decoded_end` is on the stream's own clock."""
        undecoded = self._video_reached - decoded_end
        if self._damage.bad_packets and 0 < undecoded <= MAX_LONG_GAPS_SECONDS:  # more is a garbled timestamp
            self._damage.gap_seconds += undecoded
        margin = max(0.1, 2.5 * self._input.frame_seconds)
        if self._avi_index and not self._avi_index.is_whole and self._input.path:  # a hole shows only here
            margin = 0.75 * self._input.frame_seconds
        if self._clock and self._clock.shift:  # the duration is the difference of two unrelated clocks
            self._stated_end = None
        short = -math.inf if self._stated_end is None else self._stated_end - max(self._reached, decoded_end)
        if short > margin:
            if self._hung_up:
                raise VideoError(f"The download failed: {_HUNG_UP}, {short:,.2f} s before the video's end.")
            self._damage.cut_short_seconds = short
        elif self._hung_up and (short < -margin or self._input.is_fragmented()):
            self._damage.doubts += (_MAYBE_CUT,)
        self._check_for_unread_video()
        if hidden := self._frames_lost_to_timing():
            self._damage.lost_frames += hidden
            self._damage.gap_seconds += max(0.0, (self._stated_end or 0) - decoded_end - max(short, 0))

    def _frames_lost_to_timing(self) -> int:
        """The frames that an MP4's timing table puts past the end of their own track.

        FFmpeg drops them just as it drops those that an edit list trims. But a trimmed track is whole
        without its edit list, and this one is still shorter than its table.
        """
        stream = self._stream
        if self._input.format != "mov" or not (stream.average_rate and stream.time_base):
            return 0
        tabled = stream.frames / stream.average_rate - _TIMING_SLACK_SECONDS
        if tabled <= (stream.duration or math.inf) * stream.time_base:
            return 0
        hidden = stream.frames - sum(not entry.is_discard for entry in stream.index_entries)
        if hidden <= 0:
            return 0
        unedited = None
        with suppress(OSError):  # it has been moved
            unedited = self._input.again({"ignore_editlist": "1"})
        if unedited:
            with unedited:
                is_broken = tabled > (unedited.streams[stream.index].duration or math.inf) * stream.time_base
        else:  # no trim is shorter than the average frame
            is_broken = 1 / stream.average_rate > (stream.duration or math.inf) * stream.time_base
        return hidden if is_broken else 0

    def _check_for_unread_video(self) -> None:
        source, size = self._input, self._input.container.size or 0
        superseded = self._packets_since_another_began <= _HELD_PACKETS
        if source.format in BROADCAST_FORMATS and (superseded or source.has_unlisted_video()):
            self._damage.doubts += (_ANOTHER_STREAM,)
        has_second_index = any(text.startswith(_SECOND_INDEX) for _, _, text in source.opening_lines)
        unread = size - self._furthest_byte
        # Fragments are read on past a second index, but those that repeat earlier times are discarded.
        if has_second_index and (self._discarded_later or not source.is_fragmented()):
            cause = "It has a second index, and not all of the video after that was read."
            self._damage.doubts += (f"{cause} {_REMEDY}",)
        elif self._furthest_byte and source.format not in _OPEN_ENDED and unread > _trailer_bytes(source):
            cause = f"Its last {unread:,} bytes, {unread / size:.0%} of the file, were not read."
            self._damage.doubts += (f"{cause} {_REMEDY}",)

    def _follow_hidden(self, packet: VideoPacket) -> None:
        """Count a frame that is dropped for a time to show it which is nowhere near the time to decode it."""
        stream = self._stream
        self._discarded_later |= self._began
        if packet.pts is not None and packet.dts is not None and stream.average_rate and stream.time_base:
            whole_seconds = stream.frames / stream.average_rate
            self._damage.lost_frames += 0 < whole_seconds < abs(packet.pts - packet.dts) * stream.time_base

    def _follow(self, packet: VideoPacket) -> None:
        """Call with the packets of every stream."""
        if packet.stream_index == self._stream.index:
            self._packets_since_another_began += 1
            self._began |= not packet.is_discard
            if packet.is_discard:
                self._follow_hidden(packet)
        elif packet.stream_index in self._yet_to_begin:
            self._yet_to_begin.remove(packet.stream_index)
            self._packets_since_another_began = 0
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            end = (stamp + (packet.duration or 0)) * self._ticks[packet.stream_index]
            self._reached = max(self._reached, end)
            if packet.stream_index == self._stream.index and not packet.is_discard:
                self._video_reached = end
            elif packet.stream_index in self._sound_streams and not self._trusts_header:
                self.sound_end = end
        if packet.pos is None:
            return
        self._furthest_byte = max(self._furthest_byte, packet.pos + packet.size)
        if self._input.format not in _SILENT_SKIPPERS:
            return
        if self._last is None or packet.pos != self._last.pos:
            skipped = packet.pos - self._next_byte
            if self._last is not None and skipped > _HEADER_BYTES:
                skipped -= sum(data.data_size for data in self._last.iter_sidedata())
                self._damage.skipped_bytes += skipped if skipped > _HEADER_BYTES else 0
            self._next_byte = packet.pos
        self._next_byte += packet.size
        self._last = packet


def _trailer_bytes(source: VideoInput) -> float:
    name, seconds = source.format, (source.container.duration or 0) / 1e6
    # FFmpeg gives an ASF file's duration only if its size is about that which its header states.
    padding = 2 * _LARGEST_ASF_PACKET_BYTES if name == "asf" and seconds else 0
    index = seconds * _INDEX_BYTES_A_SECOND.get(name, _USUAL_INDEX_BYTES_A_SECOND)
    return _TRAILER_BYTES.get(name, _USUAL_TRAILER_BYTES) + padding + index


def demux(source: VideoInput) -> Iterator[VideoPacket]:
    """The packets of every stream."""
    for packet in source.container.demux():
        # This is PyAV's flush packet. After it, PyAV may raise IndexError for a late stream.
        if packet.size == 0 and packet.pts is None and packet.dts is None and packet.pos is None:
            return
        yield cast(VideoPacket, packet)
