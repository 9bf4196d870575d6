"""Samples, their times, and the averaging of motion over the frames around each."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rvit_deploy.utils import Floats, Pixels
from rvit_deploy.video.limits import check_rows
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.picture.stills import Still

# Source frames on each side of a sample that count toward its motion.
MOTION_REACH = 5


@dataclass(frozen=True)
class Sample:
    """`pixels` is [size, size, 3] RGB and `motion` is [grid, grid]. A held picture's samples share both."""

    time_seconds: float
    pixels: Pixels
    motion: Floats | None
    still: Still | None = None


class SampleTimes:
    """Generates the sample times start + k / fps that come before the end, each once."""

    def __init__(self, options: VideoOptions, *, tick_seconds: float = 0.0) -> None:
        self._fps, self._start, self._end = options.fps, options.start, options.end or math.inf
        # Matroska rounds to milliseconds, which would put a frame due at 2/3 s just after that time.
        self._rounding = tick_seconds / 2 if tick_seconds <= 1e-3 else 0.0
        self.rows = 0

    def is_past_end(self, seconds: float) -> bool:
        return seconds - self._rounding >= self._end

    def count_before(self, seconds: float) -> int:
        seconds -= self._rounding
        if seconds > self._end:
            seconds = self._end
        if seconds <= self._start + 1e-9:
            return 0
        # The margin keeps rounding from putting a time that equals `seconds` before it.
        return math.ceil((seconds - self._start) * self._fps - 1e-7) or 1

    def take_before(self, seconds: float) -> list[float]:
        first, due = self.rows, self.count_before(seconds)
        if due <= first:
            return []
        check_rows(due)
        self.rows = due
        return [self._start + k / self._fps for k in range(first, due)]


class MotionWindow:
    """Delays each sample until the frames after it have arrived, and averages the motion around it.

    A frame's map is computed at most once, and only if a sample needs it. With no `grid`, samples have no
    motion and are not delayed.
    """

    def __init__(self, grid: int | None) -> None:
        self._grid, self._ahead = grid, 0 if grid is None else MOTION_REACH
        self._maps: dict[int, Floats | Callable[[], Floats]] = {}
        self._waiting: deque[tuple[int, Sequence[float], Pixels, Still | None]] = deque()
        self._frame = -1

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def add_frame(self, motion: Floats | Callable[[], Floats] | None) -> None:
        """Call for every source frame, with None if it has no vectors."""
        self._frame += 1
        if motion is not None:
            self._maps[self._frame] = motion
            oldest = self._waiting[0][0] if self._waiting else self._frame
            while (first := next(iter(self._maps))) < oldest - MOTION_REACH:
                del self._maps[first]

    def add_samples(self, times: Sequence[float], pixels: Pixels, still: Still | None = None) -> None:
        """Sample the frame added last."""
        self._waiting.append((self._frame, times, pixels, still))

    def take_ready(self, *, ended: bool = False) -> Iterator[Sample]:
        while self._waiting and (ended or self._waiting[0][0] + self._ahead <= self._frame):
            frame, times, pixels, still = self._waiting.popleft()
            motion = None if self._grid is None else self._mean_around(frame, self._grid)
            for time in times:
                yield Sample(time, pixels, motion, still)

    def _mean_around(self, frame: int, grid: int) -> Floats:
        total, count = np.zeros((grid, grid), np.float32), 0
        for near in range(frame - MOTION_REACH, frame + MOTION_REACH + 1):
            if (motion := self._maps.get(near)) is not None:
                if callable(motion):
                    motion = self._maps[near] = motion()
                total += motion
                count += 1
        return total / np.float32(count or 1)
