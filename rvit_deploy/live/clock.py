"""A monotonic clock for a live run, from timestamps that restart on reconnection and may jump."""

import math
import time

from rvit_deploy.utils import utc_text

# A timestamp that goes back further, or runs this much ahead of the time that has passed, is a reset.
_BACK_SECONDS = 1.0
_AHEAD_SECONDS = 10.0
# A camera's clock drifts by seconds a day. Once it is this far from the host's, it is slewed at this rate.
_DRIFT_SECONDS, _SLEW = 1.0, 5e-4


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
