"""`PushStream`: encodes frames that the caller decodes and pushes one at a time."""

import threading
import time
import weakref
from contextlib import AbstractContextManager, ExitStack

import numpy as np
from numpy.typing import ArrayLike

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.features import GAP_STEPS, Features
from rvit_deploy.runtime import DECODED_FRAME, FRAMES, Pipeline, Settings
from rvit_deploy.utils import Floats, Pixels, check_number, logger, utc_text
from rvit_deploy.video import Axis, Sample, Shape, VideoOptions, plan_layout

# Unix time in seconds fits. In milliseconds it does not, and would make every frame follow a gap.
_LATEST_SECONDS = 1e10
_GAPS_IN_A_ROW = 5
_TOO_SLOW = "Frames are pushed less often than fps, so each follows a gap and takes a full pass. Lower fps."


class PushStream(AbstractContextManager["PushStream"]):
    """Encodes one source's frames as the caller pushes them. `Encoder.open_stream` makes it.

    It is a context manager, and its methods are thread-safe. It never drops a frame to keep up: `push`
    blocks while the backend is behind.
    """

    def __init__(self, pipeline: Pipeline, settings: Settings, max_delay_seconds: float) -> None:
        self._pipeline, self._settings = pipeline, settings
        self._delay = check_number("max_delay_seconds", max_delay_seconds)
        self._picker = FramePicker(settings.video.fps)
        self._warnings: list[str] = []
        self._start_utc: str | None = None
        self._lock = threading.Lock()
        pipeline.warm_up(settings, live=True)
        cleanup = ExitStack()
        self._rows = cleanup.enter_context(pipeline.row_collector(settings, lasting=True, live=True))
        self._release = weakref.finalize(self, cleanup.close)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        self._release()

    def push(self, frame: Pixels, *, time_seconds: float, motion: ArrayLike | None = None) -> Features | None:
        """Add one frame. Frames that come faster than `fps` are thinned out.

        Args:
            frame: An `[H, W, 3]` RGB uint8 array.
            time_seconds: The frame's time, later than the previous frame's. It may be Unix time.
            motion: A 2-D map of distances moved, which covers the whole frame and is no larger than it.
                Without it, patches are kept by `change` in place of `motion`.

        Returns:
            The rows that are ready, or None if none are. With no `max_delay_seconds`, a frame that is kept
            returns its own row.

        Raises:
            OptionError: An argument is not valid, or the stream is closed. The stream is left as it was.
            BackendError: The backend failed, or the encoder is closed.
        """
        seconds = check_number("time_seconds", time_seconds, least=-_LATEST_SECONDS, most=_LATEST_SECONDS)
        with self._lock:
            if not self._release.alive:
                raise OptionError("This stream is closed. Open another with open_stream.")
            if self._picker.wants(seconds):
                # Made first, so that a frame that is refused leaves the stream as it was.
                pixels = self._pipeline.fit(frame, self._settings)
                sample = Sample(seconds, pixels, self._motion(frame, motion))
                self._start_utc = self._start_utc or utc_text(time.time() - seconds)
                self._rows.add(sample, within_seconds=self._delay)
                self._picker.keep(seconds)
                if self._picker.gaps_in_a_row == _GAPS_IN_A_ROW and _TOO_SLOW not in self._warnings:
                    logger.warning(_TOO_SLOW)
                    self._warnings.append(_TOO_SLOW)
            else:
                self._picker.pass_over(seconds)
            return self._take(wait=not self._delay)

    def flush(self) -> Features | None:
        """Wait for every row that `push` has not returned yet. It works after `close` too.

        Returns:
            Those rows, or None if there are none.

        Raises:
            BackendError: The backend failed, or the encoder closed before they were encoded.
        """
        with self._lock:
            return self._take(wait=True)

    def close(self) -> None:
        """Finish the rows under way, which `flush` then returns, and release the stream's resources.

        It logs a warning if rows are left unread. A second call does nothing.

        Raises:
            BackendError: The backend failed on those rows. The stream is closed all the same.
        """
        with self._lock:
            if not self._release.alive:
                return
            try:
                self._rows.finish()
            finally:
                self._release()
            if rows := self._rows.ready:
                logger.warning("A stream was closed before its last %d rows were read. Call flush().", rows)

    def _take(self, *, wait: bool) -> Features | None:
        if wait and self._rows.unfinished:
            self._rows.finish()
        self._rows.collect()
        if not self._rows.ready:
            return None
        metadata = self._pipeline.metadata(FRAMES, self._settings, self._warnings)
        return self._rows.take(metadata | {"start_utc": self._start_utc})

    def _motion(self, frame: Pixels, motion: ArrayLike | None) -> Floats | None:
        vision = self._pipeline.manifest.vision
        if not self._settings.needs_motion:
            return None
        if motion is not None:
            shape = Shape(frame.shape[1], frame.shape[0])
            return _per_patch(motion, shape, self._settings.video, vision.image_size, vision.grid)
        if self._start_utc is not None:  # a first frame has nothing to move from
            _, warnings = self._pipeline.settle_keep(self._settings, DECODED_FRAME)
            self._warnings += [warning for warning in warnings if warning not in self._warnings]
        # Under a map of zeros, `motion` keeps what `change` does.
        return np.zeros((vision.grid, vision.grid), np.float32)


class FramePicker:
    """Thins frames to about `fps`, keeping the nearest to each due time, and never creating a gap."""

    def __init__(self, fps: float) -> None:
        self._step = 1 / fps
        self._seen: float | None = None
        self._kept = self._due = 0.0
        self.gaps_in_a_row = 0

    def wants(self, seconds: float) -> bool:
        if self._seen is None:
            return True
        if seconds <= self._seen:
            cause = f"{mention('time_seconds')} is {seconds!r}, after a frame at {self._seen!r}."
            raise OptionError(cause, "Times must rise.")
        interval = seconds - self._seen
        next_is_too_late = seconds + interval - self._kept > 0.95 * GAP_STEPS * self._step
        return seconds + interval / 2 >= self._due or next_is_too_late

    def keep(self, seconds: float) -> None:
        follows_gap = self._seen is not None and seconds - self._kept > GAP_STEPS * self._step
        self.gaps_in_a_row = self.gaps_in_a_row + 1 if follows_gap else 0
        on_time = self._seen is not None and abs(seconds - self._due) < self._step / 4
        self._due = (self._due if on_time else seconds) + self._step
        self._seen = self._kept = seconds

    def pass_over(self, seconds: float) -> None:
        self._seen = seconds


def _per_patch(motion: ArrayLike, shape: Shape, options: VideoOptions, size: int, grid: int) -> Floats:
    """Pool the caller's motion map to the patch grid, with the same region and fit as its frame."""
    try:
        cells = np.asarray(motion, np.float32)
    except (TypeError, ValueError):
        cells = np.empty(0, np.float32)
    fits = cells.ndim == 2 and 0 < cells.shape[0] <= shape.height and 0 < cells.shape[1] <= shape.width
    if not (fits and np.isfinite(cells).all() and cells.min() >= 0):
        raise OptionError(
            "motion must be a 2-D array of finite distances, 0 or more, and no larger than its frame; "
            f"this one has shape {list(cells.shape)}."
        )
    layout = plan_layout(shape, size=size, fit=options.fit, view=shape.view_of(options.region))

    def shares(axis: Axis, pixels: int, count: int) -> Floats:
        firsts = np.arange(count) * pixels // count
        summed: Floats = np.add.reduceat(axis.patch_shares(size, grid, 1, pixels), firsts, axis=1)
        return summed

    down = shares(layout.y, shape.height, cells.shape[0])
    across = shares(layout.x, shape.width, cells.shape[1])
    patches: Floats = np.einsum("ic,jc->ij", np.einsum("ir,rc->ic", down, cells), across)
    return patches
