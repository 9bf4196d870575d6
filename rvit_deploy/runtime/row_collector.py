"""Turns a video's samples into its feature rows, for files, frames and streams alike."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np

from rvit_deploy.features import FORMAT_VERSION, GAP_STEPS, Features
from rvit_deploy.runtime.batcher import Lane
from rvit_deploy.schedules import QualitySchedule, Row, Setup, make_schedule
from rvit_deploy.utils import Floats
from rvit_deploy.video import Sample


class RowCollector:
    """Feeds samples through a schedule to the batcher, and gathers the rows in order.

    A sample is unfinished until the backend answers, and is then ready until it is taken.
    For one thread, but `on_row` is called from whichever thread finishes a row.
    """

    def __init__(
        self, setup: Setup, lane: Lane, *, p_cost: float, on_row: Callable[[], object] | None
    ) -> None:
        self._setup, self._lane, self._p_cost, self._on_row = setup, lane, p_cost, on_row
        self._step, self._schedule = 1 / setup.options["fps"], make_schedule(setup, lane)
        self._last_time: float | None = None
        self._deadlines: deque[float] = deque()  # of the samples that the schedule holds
        self._pending: deque[Future[Floats]] = deque()
        self._rows: Floats = np.empty((0, 0), np.float32)
        self._times: list[float] = []
        self._kinds: list[str] = []
        self.ready = 0

    @property
    def unfinished(self) -> int:
        return len(self._deadlines) + len(self._pending)

    def add(self, sample: Sample, *, within_seconds: float = math.inf) -> None:
        """The sample waits for a full batch, or `within_seconds` at most. Blocks on a full queue."""
        if self._last_time is not None and sample.time_seconds - self._last_time > GAP_STEPS * self._step:
            self._finish_schedule()
            self._schedule = make_schedule(self._setup, self._lane)  # the old one knows only the past
        self._last_time = sample.time_seconds
        with self._planning():
            self._times.append(sample.time_seconds)
            self._deadlines.append(time.monotonic() + within_seconds)
            self._submit(self._plan(sample))
        self.collect()

    def collect(self) -> None:
        """Make ready the rows that the backend has finished."""
        while self._pending and self._pending[0].done():
            self._wait_for_row()

    def finish(self, on_ready: Callable[[], object] = bool) -> None:
        """Wait until every sample so far is ready. More may follow."""
        self._finish_schedule()
        self._lane.flush()
        while self._pending:
            self._wait_for_row()
            on_ready()

    def cancel(self) -> None:
        self._drop_held()
        self._lane.cancel()
        self._pending.clear()

    def take(
        self, metadata: dict[str, Any], *, count: int | None = None, end_seconds: float | None = None
    ) -> Features:
        """The first `count` ready rows, or all. They end one step after the last, or at `end_seconds`."""
        count = self.ready if count is None else count
        rows, self._rows = self._rows, self._rows[count : self.ready].copy()
        rows.resize((count, rows.shape[1]), refcheck=False)
        times, kinds = np.array(self._times[:count]), np.array(self._kinds[:count])
        del self._times[:count], self._kinds[:count]
        self.ready -= count
        if end_seconds is None:
            end_seconds = times[-1] + self._step
        whole = {"format_version": FORMAT_VERSION, **metadata, "duration_seconds": end_seconds - times[0]}
        whole["cost"] = np.mean((kinds == "I") + self._p_cost * (kinds == "P"))
        # Through JSON, so that the result is the same before it is saved and after it is loaded.
        plain = json.loads(json.dumps(whole, default=lambda number: number.item()))
        return Features(features=rows, times_seconds=times, kinds=kinds, metadata=plain)

    def _plan(self, sample: Sample) -> list[Row]:
        schedule, rows = self._schedule, []
        if not isinstance(schedule, QualitySchedule):  # the only one for which a reader defers frames
            return schedule.add(sample.pixels, sample.motion)
        for seconds, pixels in sample.key_frames:
            rows += schedule.add_key_frame(pixels, (sample.time_seconds - seconds) / self._step)
        return rows + (schedule.add_deferred(sample.decode) if sample.decode else schedule.add(sample.pixels))

    @contextmanager
    def _planning(self) -> Iterator[None]:
        """On a failure, forget the samples that the schedule held: no row will ever come for them."""
        try:
            yield
        except BaseException:
            self._drop_held()
            del self._times[len(self._kinds) :]
            self._schedule = make_schedule(self._setup, self._lane)
            raise

    def _drop_held(self) -> None:
        self._deadlines.clear()
        if isinstance(self._schedule, QualitySchedule):
            self._schedule.close()

    def _finish_schedule(self) -> None:
        with self._planning():
            self._submit(self._schedule.finish())

    def _submit(self, rows: list[Row]) -> None:
        deadline, on_row = math.inf, self._on_row
        for kind, feature in rows:
            deadline = min(deadline, self._deadlines.popleft())
            self._pending.append(feature)
            self._kinds.append(kind)
            if on_row:
                feature.add_done_callback(lambda _: on_row())
        if deadline < math.inf:
            self._lane.flush(deadline - time.monotonic())

    def _wait_for_row(self) -> None:
        row = self._pending[0].result()
        self._pending.popleft()
        if self.ready == len(self._rows):
            # In place, so that a long video's features are never held twice. No view of them exists yet.
            self._rows.resize((self.ready + self.ready // 16 + 16, len(row)), refcheck=False)
        self._rows[self.ready] = row
        self.ready += 1
