"""Cuts a stream's packets into runs that decode independently, and plans which of them the rows need.

A container's key frame flag is not enough. H.264 sets it on recovery points, whose pictures may be only
near the true ones, and a key frame may depend on parameter sets that an earlier packet brought.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TypeAlias

from av import VideoStream

from rvit_deploy.video.decode.decoding import IrregularStreamError
from rvit_deploy.video.decode.deferring import GroupJudge
from rvit_deploy.video.decode.sampling import Sampler
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.streams import VideoInput

_START_CODE = b"\0\0\1"
_MPEG_SEQUENCE_HEADER = _START_CODE + b"\xb3"
# The types of the NAL units that begin a sequence, and of those that hold parameter sets.
_NAL_TYPES = {"h264": ({5}, {7, 8}), "hevc": ({16, 17, 18, 19, 20, 21}, {33, 34})}
# Where an MP4 or Matroska header gives the size of the units' length fields.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
MPEG_CODECS = {"mpeg1video", "mpeg2video"}
# Each gives one frame for each packet.
CODECS = {*_NAL_TYPES, *MPEG_CODECS, "vp8", "vp9", "libdav1d", "mjpeg", "prores", "dnxhd"}
Packets: TypeAlias = list[VideoPacket]
# A run ends at the first key frame after this many packets, or after fewer if they are large.
_USUAL_PACKETS, _FEWEST_PACKETS, _USUAL_BYTES = 64, 24, 16 << 20
# A stream that has no key frame for longer than this is not held in memory, but decoded in full.
_MOST_PACKETS, _MOST_BYTES = 4096, 128 << 20
# Enough for 16 reordered frames, the motion window and the timeline's look ahead.
_PACKETS_PAST_END = 24
_MOST_REORDERED = 16


class KeyFrames:
    """Call `starts_afresh` with each key packet, in order."""

    def __init__(self, stream: VideoStream) -> None:
        self._codec, self._header = stream.codec_context.name, stream.codec_context.extradata or b""
        self._header_is_stale = self._header_was_needed = False
        at = _LENGTH_SIZE_AT.get(self._codec, 0)
        has_lengths = self._header[:1] == b"\1" and at < len(self._header)
        self._length_size = (self._header[at] & 3) + 1 if has_lengths else 0

    @property
    def has_lost_header(self) -> bool:
        """Whether a decoder that reads on could not go back, since an earlier key frame needs the header."""
        return self._header_is_stale and self._header_was_needed

    def starts_afresh(self, packet: VideoPacket) -> bool:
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


@dataclass
class _Cut:
    """Packets from one key frame up to a later one. `keys` index those at which decoding can begin."""

    packets: Packets = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)
    size_bytes: int = 0


@dataclass(frozen=True)
class Run:
    """The frames from one key frame up to a later one. All stamps are in the stream's ticks."""

    frames: list[tuple[int, int]]  # each one's stamp and duration, in the order shown
    sampled: set[int]  # those that a row shows, and the key frames around deferred ones
    needed: list[int]  # those, and the ones around them whose motion counts
    stretches: list[Packets]  # what to decode. Each begins at a key frame.
    size_bytes: int
    deferred: Sequence["Run"] = ()  # the rows of each group that is decoded only if the schedule asks


class RunPlanner:
    """Yields the runs of `packets`, or raises IrregularStreamError. `held_packets` then has those it took.

    `origin_seconds` is the first frame's stamp, and is given only after a seek.
    """

    def __init__(self, source: VideoInput, sampler: Sampler, origin_seconds: float | None) -> None:
        stream, options, self._reach = source.stream, sampler.options, sampler.reach
        self._key_frames, self._times, self._end = KeyFrames(stream), sampler.times, options.end or math.inf
        self._tick, self._frame_seconds = source.tick_seconds, source.frame_seconds
        self._origin, self._at_beginning = origin_seconds, origin_seconds is None
        # Without a table of offsets, an MP4 states the order of decoding as if it were that of showing.
        self._trusts_stamps = not stream.codec_context.has_b_frames
        # These export a reference frame's vectors only when they decode the next one.
        self._overruns = bool(self._reach) and stream.codec_context.name in MPEG_CODECS
        # Where there is sound, it may hold the last picture until a later row.
        self._held_seconds = (options.start + 1 / options.fps) * bool(stream.container.streams.audio)
        self._frames_to_follow = 0
        self._cuts: deque[_Cut] = deque()
        self._groups = GroupJudge.for_source(source) if sampler.defers else None
        self._follows_deferred = False

    def forget_oldest(self) -> None:
        self._cuts.popleft()

    def held_packets(self) -> list[VideoPacket]:
        """The packets from the oldest run that is not forgotten."""
        return [packet for cut in self._cuts for packet in cut.packets]

    def runs(self, packets: Iterator[VideoPacket]) -> Iterator[Run]:
        for cut, following in pairwise(chain(self._cut(packets), [_Cut()])):
            yield self._plan(cut, following)

    def _cut(self, packets: Iterator[VideoPacket]) -> Iterator[_Cut]:
        cut, past_end, origin = _Cut(), 0, None
        self._cuts.append(cut)
        for packet in packets:
            stamp, count, whole = packet.pts, len(cut.packets), None
            if packet.is_keyframe and self._key_frames.starts_afresh(packet):
                if count >= (_USUAL_PACKETS if cut.size_bytes < _USUAL_BYTES else _FEWEST_PACKETS):
                    whole, cut, count = cut, _Cut(), 0
                    self._cuts.append(cut)
                cut.keys.append(count)
            cut.packets.append(packet)
            cut.size_bytes += packet.size
            too_long = count > _MOST_PACKETS or cut.size_bytes > _MOST_BYTES
            if stamp is None or packet.is_corrupt or not cut.keys or too_long:
                raise IrregularStreamError
            if packet.is_keyframe and self._key_frames.has_lost_header:
                raise IrregularStreamError
            cut.stamps.append(stamp)
            if whole:
                yield whole
            if not packet.is_discard:
                if self._origin is not None:
                    origin = self._origin
                elif origin is None:  # no earlier than the first frame, which a later packet may yet bring
                    origin = stamp * self._tick
                past_end = past_end + 1 if stamp * self._tick - origin > self._end else 0
                if past_end > _PACKETS_PAST_END:
                    break
        if not cut.packets:
            raise IrregularStreamError
        yield cut

    def _plan(self, cut: _Cut, following: _Cut) -> Run:
        packets, stamps = cut.packets + following.packets, cut.stamps + following.stamps
        order = sorted(range(len(stamps)), key=stamps.__getitem__)
        moved = max(abs(place - index) for place, index in enumerate(order))
        self._trusts_stamps |= moved > 0
        if moved > _MOST_REORDERED or len(set(stamps)) < len(stamps) or not self._trusts_stamps:
            raise IrregularStreamError

        # In an open group, the frames just before a key frame come after it, and need the group before.
        first = -math.inf if self._at_beginning else cut.stamps[0]
        limit = following.stamps[0] if following.stamps else math.inf
        shown = [index for index in order if stamps[index] >= first and not packets[index].is_discard]
        frames = [(stamps[index], packets[index].duration or 0) for index in shown]
        count = sum(stamp < limit for stamp, _ in frames)
        sampled = self._sampled(frames[: count + self._reach + 1], whole=count + self._reach >= len(frames))

        near = set(range(self._frames_to_follow))
        for place in sampled:
            near.update(range(max(0, place - self._reach), place + self._reach + 1))
        ours = [place for place in sampled if place < count]
        self._frames_to_follow = max(self._frames_to_follow, *(p + self._reach + 1 for p in ours), 0) - count
        if self._at_beginning and count:
            near.add(0)  # for the video's shape, and to be sure that time starts there
            self._at_beginning = False
        keys = cut.keys + [len(cut.packets)] * bool(following.packets)
        needed = {frames[place][0] for place in near if place < count}
        pictures, deferred = {frames[place][0] for place in ours}, []
        if self._follows_deferred:
            pictures.add(cut.stamps[0])
        for key, next_key in self._quiet_groups(packets, keys, following):
            rows = {stamp for stamp in pictures if stamps[key] < stamp < stamps[next_key]}
            if rows:
                stretches = _stretches(packets, stamps, keys, rows, overrun=False)
                deferred.append(Run([], rows, sorted(rows), stretches, 0))
                needed, pictures = needed - rows, pictures - rows | {stamps[key], stamps[next_key]}
        self._follows_deferred = limit in pictures
        pictures = {stamp for stamp in pictures if stamp < limit}
        needed |= pictures
        stretches = _stretches(packets, stamps, keys, needed, self._overruns)
        return Run(frames[:count], pictures, sorted(needed), stretches, cut.size_bytes, deferred)

    def _quiet_groups(self, packets: Packets, keys: list[int], following: _Cut) -> list[tuple[int, int]]:
        """The places of the key frames before and after each group that may be deferred."""
        if self._groups is None:
            return []
        later = [keys[-1] + key for key in following.keys[1:2]]
        groups = [packets[first:after] for first, after in pairwise(keys + later)]
        pairs = zip(pairwise(keys), pairwise([*groups, []]), strict=False)
        return [
            (key, next_key)
            for (key, next_key), (group, next_group) in pairs
            if self._groups.is_quiet(group, packets[next_key], next_group)
        ]

    def _sampled(self, frames: list[tuple[int, int]], *, whole: bool) -> list[int]:
        """The places of the frames that rows show. The last counts only if the frames are `whole`."""
        if not frames:
            return []
        if self._origin is None:
            self._origin = frames[0][0] * self._tick
        edges = [stamp * self._tick - self._origin for stamp, _ in frames]
        if whole:
            edges.append(edges[-1] + max(frames[-1][1] * self._tick, self._frame_seconds, self._held_seconds))
        rows = map(self._times.count_before, edges)
        return [place for place, (before, after) in enumerate(pairwise(rows)) if after > before]


def _stretches(
    packets: Packets, stamps: list[int], keys: list[int], needed: set[int], overrun: bool
) -> list[Packets]:
    """Each group's packets up to its last needed one, joined where one group runs into the next.

    With `overrun`, they go on to the next reference frame.
    """
    spans: list[tuple[int, int]] = []
    for number, (key, end) in enumerate(pairwise([*keys, len(packets)])):
        wanted = [index for index in range(key, end) if stamps[index] in needed]
        if not wanted:
            continue
        is_open = any(stamps[index] < stamps[key] for index in wanted)
        start = keys[number - 1] if is_open and number else key
        if spans and spans[-1][1] >= start:
            start = spans.pop()[0]
        last, latest = wanted[-1], max(stamps[key : wanted[-1] + 1])
        if overrun:
            last = next((index for index in range(last, len(stamps)) if stamps[index] > latest), last)
        spans.append((start, last + 1))
    return [packets[start:end] for start, end in spans]
