"""Samples live frames, allowing for gaps, and with a deadline on the wait for later frames' motion."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rvit_deploy.video import Decoded, Sample, Sampler, VideoOptions

# A picture stays on screen until the next, as a slow camera's must, but a longer silence is a gap.
_HOLD_SECONDS = 2.0
# Timestamps that were rounded to milliseconds can put a frame just after the time that it is meant for.
_ROUNDING_SECONDS = 0.0005


class _OnScreen(NamedTuple):
    seconds: float
    arrived: float


class LiveSampler:
    """Row k is the picture on screen at `start + k / fps`. `emit` gets each, with its frame's arrival."""

    def __init__(
        self,
        options: VideoOptions,
        emit: Callable[[Sample, float], object],
        *,
        size: int,
        motion_grid: int | None,
        max_delay_seconds: float,
    ) -> None:
        self._options, self._emit = options, emit
        self._max_delay = max_delay_seconds
        self._end = math.inf if options.end is None else options.end
        self.pictures = Sampler(options, size=size, motion_grid=motion_grid)
        self._shown: _OnScreen | None = None
        self._arrivals: deque[float] = deque()  # of the samples that wait for motion
        self._row = 0

    @property
    def finished(self) -> bool:
        return self._row >= self._rows_before(math.inf) if self._end < math.inf else False

    @property
    def deadline(self) -> float:
        """When `release` must next be called, on `time.monotonic`."""
        return self._arrivals[0] + self._max_delay if self._arrivals else math.inf

    def add(self, decoded: Decoded, seconds: float, arrived: float) -> int:
        """Add a frame, and return how many rows were missed in the gap before it."""
        if self._shown and seconds - self._shown.seconds > _HOLD_SECONDS:
            self.interrupt(1 / self._options.fps)
        missed = 0
        if self._shown:
            self._sample_until(seconds)
        else:
            missed = max(0, self._rows_before(seconds) - self._row)
            self._row += missed
        self.pictures.show(decoded)
        self._shown = _OnScreen(seconds, arrived)
        self.release()
        return missed

    def interrupt(self, hold_seconds: float) -> None:
        """Mark a gap after the last frame, which is sampled for another `hold_seconds`."""
        if self._shown:
            self._sample_until(self._shown.seconds + hold_seconds)
        self.release(everything=True)
        self._shown = None
        self.pictures.forget_motion()

    def leave_gap(self) -> None:
        """Skip one row, so that even the shortest outage shows in the times."""
        self._row += bool(self._row)

    def release(self, *, everything: bool = False) -> None:
        """Emit the samples whose motion is complete, or all of them once the deadline has passed."""
        for sample in self.pictures.window.take_ready(ended=everything or time.monotonic() >= self.deadline):
            self._emit(sample, self._arrivals.popleft())

    def _rows_before(self, seconds: float) -> int:
        span = min(seconds - _ROUNDING_SECONDS, self._end) - self._options.start
        return max(math.ceil(span * self._options.fps - 1e-7), 0)

    def _sample_until(self, seconds: float) -> None:
        assert self._shown
        if rows := range(self._row, self._rows_before(seconds)):
            self._row = rows.stop
            self.pictures.sample([self._options.start + row / self._options.fps for row in rows])
            self._arrivals.extend([self._shown.arrived] * len(rows))
