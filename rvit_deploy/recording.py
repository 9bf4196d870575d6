"""The one path from a video's samples to its rows, for files, frames and streams alike."""

import json
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from rvit_deploy.arrays import Floats
from rvit_deploy.batcher import Lane
from rvit_deploy.features import FORMAT_VERSION, GAP_STEPS, Features
from rvit_deploy.planning import Planner
from rvit_deploy.video import Sample


class Recording:
    """A sample is added, is unfinished until the backend answers, and is then ready until it is taken.

    For one thread, but `on_row` is called from whichever thread finishes a row.
    """

    def __init__(
        self, new_planner: Callable[[], Planner], lane: Lane, fps: float, on_row: Callable[[], object] | None
    ) -> None:
        self._new_planner, self._lane, self._step, self._on_row = new_planner, lane, 1 / fps, on_row
        self._planner = new_planner()
        self._last_time: float | None = None
        self._pending: deque[Future[Floats]] = deque()
        self._rows: Floats = np.empty((0, 0), np.float32)
        self._times: list[float] = []
        self._kinds: list[str] = []
        self.ready = 0

    @property
    def unfinished(self) -> int:
        return len(self._pending)

    def add(self, sample: Sample, *, within_seconds: float | None = None) -> None:
        """The sample waits for a full batch, or `within_seconds` at most. Blocks on a full queue."""
        if self._last_time is not None and sample.time_seconds - self._last_time > GAP_STEPS * self._step:
            self._planner = self._new_planner()  # what it remembers is from before the gap
        frame = self._planner.plan(sample.pixels, sample.motion)
        row = self._lane.put(frame)
        self._pending.append(row)
        self._times.append(sample.time_seconds)
        self._kinds.append(frame.kind)
        self._last_time = sample.time_seconds
        if on_row := self._on_row:
            row.add_done_callback(lambda _: on_row())
        if within_seconds is not None:
            self._lane.flush(within_seconds)
        self.collect()

    def collect(self) -> None:
        """Make ready the rows that the backend has finished."""
        while self._pending and self._pending[0].done():
            self._wait_for_row()

    def finish(self, on_ready: Callable[[], object] = bool) -> None:
        """Wait until every sample so far is ready. More may follow."""
        self._lane.flush()
        while self._pending:
            self._wait_for_row()
            on_ready()

    def cancel(self) -> None:
        while self._pending:
            self._pending.pop().cancel()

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
        # Through JSON, so that the result is the same before it is saved and after it is loaded.
        plain = json.loads(json.dumps(whole, default=lambda number: number.item()))
        return Features(features=rows, times_seconds=times, kinds=kinds, metadata=plain)

    def _wait_for_row(self) -> None:
        row = self._pending[0].result()
        self._pending.popleft()
        if self.ready == len(self._rows):
            # In place, so that a long video's features are never held twice. No view of them exists yet.
            self._rows.resize((self.ready + self.ready // 16 + 16, len(row)), refcheck=False)
        self._rows[self.ready] = row
        self.ready += 1
