"""Restamps the packets of formats whose clock may restart or jump, so that it runs on, as in a player."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

from av import Packet

from rvit_deploy.video.options import LONG_GAP_SECONDS, MAX_GAP_SECONDS
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.streams import VideoInput

P = TypeVar("P", bound="Packet[Any]")

_MOST_REORDERED = 16
# A smaller step back is made up for by a later step forward.
_JITTER_SECONDS, _JITTER_FRAMES = 0.25, 6
# A gap that holds as many bytes as thin sound would is true time: the sound goes on, or pictures are lost.
_SOUND_BYTES_A_SECOND = 4000
# How far a muxer may put sound from the pictures of its time.
_INTERLEAVING_SECONDS = 2
_MOST_WAITING = 1024


class Clock:
    """`shift` is what is added to the video's timestamps, in its ticks. Give it after a seek."""

    def __init__(self, source: VideoInput, damage: Damage, shift: int = 0) -> None:
        self._index, self._tick, self._damage = source.stream.index, source.tick_seconds, damage
        self._frame = round(source.frame_seconds / self._tick)
        self._longest = max(LONG_GAP_SECONDS / self._tick, _MOST_REORDERED * self._frame)
        self._least = -max(_JITTER_SECONDS / self._tick, _JITTER_FRAMES * self._frame)
        self.shift = self._earlier_shift = shift
        self._latest: object = None
        # The latest video packets with their decoding times, restamped.
        self._recent = deque[tuple[int, "Packet[Any]"]](maxlen=_MOST_REORDERED)

    @property
    def is_steady(self) -> bool:
        """Whether the latest video packet is in step with the one before, so that its time can be trusted."""
        recent = self._recent
        if not recent or recent[-1][1] is not self._latest:
            return False
        return len(recent) == 1 or recent[-1][0] - recent[-2][0] <= _MOST_REORDERED * self._frame

    def restamp(self, packets: Iterator[P]) -> Iterator[P]:
        """The packets of every stream, in their order. Others wait for the next video packet."""
        ahead, waiting, recent = deque[P](), list[P](), self._recent
        while (packet := ahead.popleft() if ahead else next(packets, None)) is not None:
            if packet.stream_index != self._index:
                waiting.append(packet)
                if len(waiting) > _MOST_WAITING:
                    yield self._restamp_other(waiting.pop(0))
                continue
            self._latest = packet
            if (stamp := packet.dts) is not None:
                is_usual = not recent or self._least <= stamp + self.shift - recent[-1][0] <= self._longest
                if is_usual or self._follow_jump(packet, self._look_ahead(ahead, packets)):
                    recent.append((stamp + self.shift, packet))
            if waiting:
                yield from map(self._restamp_other, waiting)
                waiting.clear()
            yield shifted(packet, self.shift) if self.shift else packet
        yield from map(self._restamp_other, waiting)

    def _look_ahead(self, ahead: deque[P], packets: Iterator[P]) -> list[P]:
        def is_timed_video(packet: P) -> bool:
            return packet.stream_index == self._index and packet.dts is not None

        following = list(filter(is_timed_video, ahead))
        while len(following) < _MOST_REORDERED and len(ahead) < _MOST_WAITING:
            if (packet := next(packets, None)) is None:
                break
            ahead.append(packet)
            following += [packet] * is_timed_video(packet)
        return following

    def _follow_jump(self, packet: P, following: list[P]) -> bool:
        """Shift the clock if it has moved for good. False if this timestamp alone is out of line."""
        before = [stamp for stamp, _ in self._recent]
        after = [(each.dts or 0) + self.shift for each in (packet, *following)]
        step, reordering = after[0] - before[-1], 2 * _MOST_REORDERED * self._frame
        if not following or 0 < after[1] - before[-1] <= self._longest:
            return False
        if step < 0 and len(before) > 1 and after[0] > before[-2]:  # the last one was out of line
            self._recent.pop()
            return True
        if -reordering < step < 0 and not all(a <= b for run in (before, after) for a, b in pairwise(run)):
            return True
        last = self._recent[-1][1]
        between = (packet.pos or 0) - (last.pos or packet.pos or 0) - last.size
        if 0 < step * self._tick <= min(MAX_GAP_SECONDS, between / _SOUND_BYTES_A_SECOND):
            return True
        end = max(_shown(each, reordering) + (each.duration or self._frame) for _, each in self._recent)
        if any(each.pts is None for _, each in self._recent):  # MPEG's last reference frame shows last
            end = max(end, before[-1] + 2 * self._frame)
        shown = [_shown(each, reordering) for each in (packet, *following)]
        near = [stamp for stamp, decoded in zip(shown, after, strict=True) if decoded >= after[0]]
        self._earlier_shift, self.shift = self.shift, end - min(near)
        self._recent.clear()
        self._damage.bad_timestamps += 1
        return True

    def _restamp_other(self, packet: P) -> P:
        """Sound from before a jump may come after the pictures from after it."""
        shift, stamp = self.shift, packet.dts
        if stamp is None or not (shift or self._earlier_shift):
            return packet
        ratio = float(packet.time_base or self._tick) / self._tick
        off = stamp * ratio - self._recent[-1][0] if self._recent else -shift
        if abs(off + self._earlier_shift) < _INTERLEAVING_SECONDS / self._tick < abs(off + shift):
            shift = self._earlier_shift
        return shifted(packet, round(shift / ratio))


def _shown(packet: Packet[Any], reordering: int) -> int:
    decoded = packet.dts or 0
    return packet.pts if packet.pts is not None and abs(packet.pts - decoded) <= reordering else decoded


def shifted(packet: P, ticks: int) -> P:
    if packet.pts is not None:
        packet.pts += ticks
    if packet.dts is not None:
        packet.dts += ticks
    return packet
