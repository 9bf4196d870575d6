"""Repairs missing, reordered or corrupt timestamps, and gives each frame its start and end time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Generic, TypeVar

from rvit_deploy.errors import VideoError
from rvit_deploy.video.options import LONG_GAP_SECONDS, MAX_GAP_SECONDS, MAX_LONG_GAPS_SECONDS
from rvit_deploy.video.source.damage import Damage

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# Reordering moves a timestamp by a few frames. A move of more than this, and of more than that many frames,
# is a gap, a reset of the clock, or damage.
_JUMP_SECONDS = 1.0
_JUMP_FRAMES = 16
# In a bare stream that states no rate, FFmpeg gives most frames a duration of one tick, under a microsecond.
_SHORTEST_SECONDS = 1e-4


# Neither is frozen, which would treble the cost of making one for every frame.
@dataclass(slots=True)
class Stamped(Generic[T_co]):
    """A frame with the time and duration that its stream gave it, if any."""

    frame: T_co
    stamp_seconds: float | None
    duration_seconds: float | None = None


@dataclass(slots=True)
class Shown(Generic[T]):
    frame: T
    start_seconds: float
    end_seconds: float


class Timeline:
    """A clock that starts at the first frame and never runs backward. It looks two frames ahead."""

    catches_up = True  # after a small step back. Otherwise the frames play in turn from there on.

    def __init__(self, frame_seconds: float, damage: Damage, slideshow_end: float | None = None) -> None:
        """`slideshow_end` is for frames whose durations are only guesses. It is on the stream's clock."""
        self._frame_seconds, self._damage, self._slideshow_end = frame_seconds, damage, slideshow_end
        self._jump = max(_JUMP_SECONDS, _JUMP_FRAMES * frame_seconds)
        self._long_gaps_seconds = 0.0
        self.origin_seconds: float | None = None
        self.longest_gap_seconds = 0.0

    def place(self, frames: Iterable[Stamped[T]]) -> Iterator[Shown[T]]:
        """Give each frame its start and end. Set `origin_seconds` first if `frames` begin after a seek."""
        held: Stamped[T] | None = None
        start, interval = 0.0, float(MAX_GAP_SECONDS)
        for current, following in pairwise(chain(frames, [None])):
            assert current is not None
            if held is not None:
                step = self.lasting(held.duration_seconds)
                next_stamp = following.stamp_seconds if following else None
                end = self._next_time(start, step, current.stamp_seconds, next_stamp)
                self._count_gap(start, end, step)
                yield Shown(held.frame, start, end)
                start, interval = end, end - start
            elif current.stamp_seconds is not None:
                if self.origin_seconds is None:
                    self.origin_seconds = current.stamp_seconds
                start = current.stamp_seconds - self.origin_seconds
            held = current
        if held is not None:
            step = self.lasting(held.duration_seconds)
            # A slideshow's last picture stays until the stated end, but no longer than the one before it.
            if self._slideshow_end is not None:
                step = max(step, min(interval, self._slideshow_end - (self.origin_seconds or 0) - start))
            self._count_gap(start, start + step, step)
            yield Shown(held.frame, start, start + step)

    def lasting(self, stated_seconds: float | None) -> float:
        """How long a frame with this stated duration shows, if no timestamp says otherwise."""
        seconds = stated_seconds or 0
        return seconds if _SHORTEST_SECONDS <= seconds <= MAX_GAP_SECONDS else self._frame_seconds

    def _next_time(
        self, previous: float, step: float, stamp: float | None, next_stamp: float | None
    ) -> float:
        expected = previous + step
        if stamp is None:
            return expected
        if self.origin_seconds is None:
            self.origin_seconds = stamp - expected
        time = stamp - self.origin_seconds
        following = None if next_stamp is None else next_stamp - self.origin_seconds

        if self._is_stray(previous, time, following):
            self._damage.bad_timestamps += 1
        elif time > previous:
            return time
        elif time < previous - self._jump:
            self._damage.bad_timestamps += 1
            self.origin_seconds = stamp - expected
            return expected
        if following is not None and following > previous:
            return min(expected, (previous + following) / 2)
        if self.catches_up and following is not None and previous - self._jump <= time < following:
            return previous + step / 2  # to catch up with the timestamps, by which a seek goes
        return expected

    def _is_stray(self, previous: float, time: float, following: float | None) -> bool:
        """Whether one timestamp jumps away from neighbours that agree with each other."""
        if following is None:
            return time > previous + MAX_GAP_SECONDS
        if time > previous + self._jump:
            return following < time - self._jump
        return time < previous - self._jump <= following

    def _count_gap(self, start: float, end: float, step: float) -> None:
        gap = end - start
        self.longest_gap_seconds = max(self.longest_gap_seconds, gap)
        if gap > 1.5 * step:
            self._damage.gap_seconds += gap - step
        if gap > MAX_GAP_SECONDS:
            raise VideoError(
                f"Its timestamps jump by {gap:,.0f} s at {start:.2f} s. The limit is {MAX_GAP_SECONDS:,} s."
            )
        if gap > LONG_GAP_SECONDS:
            self._long_gaps_seconds += gap
        if self._long_gaps_seconds > MAX_LONG_GAPS_SECONDS:
            raise VideoError(f"Gaps in its timestamps add up to over {MAX_LONG_GAPS_SECONDS:,} s, the limit.")
