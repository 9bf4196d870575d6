"""Places live frames on a clock that never runs backward, and samples them, allowing for gaps."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rvit_deploy.utils import utc_text
from rvit_deploy.video import Decoded, Sample, Sampler

# A timestamp that goes back further, or runs this much ahead of the time that has passed, is a reset.
_BACK_SECONDS = 1.0
_AHEAD_SECONDS = 10.0
# A camera's clock drifts by seconds a day. Once it is this far from the host's, it is slewed at this rate.
_DRIFT_SECONDS, _SLEW = 1.0, 5e-4
# A picture stays on screen until the next, as a slow camera's must, but a longer silence is a gap.
_HOLD_SECONDS = 2.0


class LiveClock:
    """Seconds since the first frame, which never decrease.

    It follows the camera's timestamps while they are plausible, and otherwise the times of arrival (on
    `time.monotonic`).
    """

    def __init__(self) -> None:
        self.start_utc: str | None = None
        self._began = self._arrived = self._seconds = 0.0
        self._offset: float | None = None  # from a timestamp to our time
        self._follows = False

    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._began if self.start_utc else 0.0

    def disconnect(self) -> None:
        self._offset, self._follows = None, False

    def place(self, stamp: float | None, arrived: float, *, after_skip: bool = False) -> float:
        if self.start_utc is None:
            self.start_utc = utc_text(time.time() - (time.monotonic() - arrived))
            self._began = self._arrived = arrived
        passed = arrived - self._arrived
        seconds = self._seconds + passed if self._follows else arrived - self._began
        if stamp is not None:
            step = None if self._offset is None else stamp + self._offset - self._seconds
            if step is not None and step > -_BACK_SECONDS and (after_skip or step < passed + _AHEAD_SECONDS):
                lag = arrived - self._began - self._seconds - step
                slew = math.copysign(_SLEW * min(max(step, 0), passed), lag) * (abs(lag) > _DRIFT_SECONDS)
                seconds = self._seconds + step + slew
                self._offset = seconds - stamp
            else:
                self._offset = max(seconds, self._seconds) - stamp
        self._seconds, self._arrived, self._follows = max(seconds, self._seconds), arrived, True
        return self._seconds


@dataclass
class LiveSampler:
    """Row k is the picture on screen at `start + k / fps`. `emit` gets each, with its frame's arrival."""

    pictures: Sampler
    emit: Callable[[Sample, float], object]
    max_delay_seconds: float
    _shown_seconds: float | None = None  # None at the start, and after a gap
    _shown_arrived: float = 0.0
    _arrivals: deque[float] = field(default_factory=deque)  # of the samples that wait for motion

    @property
    def deadline(self) -> float:
        """When `release` must next be called, on `time.monotonic`."""
        return self._arrivals[0] + self.max_delay_seconds if self._arrivals else math.inf

    def add(self, decoded: Decoded, seconds: float, arrived: float) -> int:
        """Add a frame, and return how many rows were missed in the gap before it."""
        if self._shown_seconds is not None and seconds - self._shown_seconds > _HOLD_SECONDS:
            self.interrupt(1 / self.pictures.options.fps)
        missed = self.pictures.times.skip_to(seconds) if self._shown_seconds is None else 0
        self._sample_until(seconds)
        self.pictures.show(decoded)
        self._shown_seconds, self._shown_arrived = seconds, arrived
        self.release()
        return missed

    def interrupt(self, hold_seconds: float) -> None:
        """Mark a gap after the last frame, which is sampled for another `hold_seconds`."""
        if self._shown_seconds is not None:
            self._sample_until(self._shown_seconds + hold_seconds)
        self.release(everything=True)
        self._shown_seconds = None
        self.pictures.forget_motion()

    def leave_gap(self) -> None:
        """Skip one row, so that even the shortest outage shows in the times."""
        self.pictures.times.rows += bool(self.pictures.times.rows)

    def release(self, *, everything: bool = False) -> None:
        """Emit the samples whose motion is complete, or all of them once the deadline has passed."""
        for sample in self.pictures.take_ready(ended=everything or time.monotonic() >= self.deadline):
            self.emit(sample, self._arrivals.popleft())

    def _sample_until(self, seconds: float) -> None:
        self._arrivals += [self._shown_arrived] * self.pictures.sample_until(seconds)
