"""Turns a video's samples into its feature rows, for files, frames and streams alike."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rvit_deploy.features.columns import FORMAT_VERSION
from rvit_deploy.features.results import GAP_STEPS, Features
from rvit_deploy.runtime.batcher import Lane
from rvit_deploy.schedules.anchors import Passes
from rvit_deploy.schedules.fixed import Schedule
from rvit_deploy.schedules.planner import PlannedFrame
from rvit_deploy.utils.arrays import Floats
from rvit_deploy.video.decode.sampling import Sample


@dataclass
class _Pending:
    own: Future[Floats] | None  # a frame with no pass starts from the row of an earlier one
    kind: str
    blend: float
    from_i_frame: bool
    next_i: Future[Floats] | None = None

    def done(self) -> bool:
        return all(future is None or future.done() for future in (self.own, self.next_i))


class _OwnPasses:
    """The passes that a schedule runs itself, which must be cancelled with the others."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._started = lane, deque[Future[Floats]]()

    def put(self, frame: PlannedFrame) -> Future[Floats]:
        while self._started and self._started[0].done():
            self._started.popleft()
        self._started.append(self._lane.put(frame))
        return self._started[-1]

    def flush(self) -> None:
        self._lane.flush()

    def cancel(self) -> None:
        while self._started:
            self._started.pop().cancel()


class RowCollector:
    """Feeds samples through a schedule to the batcher, and gathers the rows in order.

    A sample is unfinished until the backend answers, and is then ready until it is taken.
    For one thread, but `on_row` is called from whichever thread finishes a row.
    """

    def __init__(
        self,
        new_schedule: Callable[[Passes], Schedule],
        lane: Lane,
        *,
        fps: float,
        p_cost: float,
        live: bool,
        on_row: Callable[[], object] | None,
    ) -> None:
        self._new_schedule, self._lane, self._step, self._on_row = new_schedule, lane, 1 / fps, on_row
        self._p_cost, self._live = p_cost, live
        self._own_passes = _OwnPasses(lane)
        self._schedule = new_schedule(self._own_passes)
        self._last_time: float | None = None
        self._deadlines: deque[float] = deque()  # of the samples that the schedule holds
        self._pending: deque[_Pending] = deque()
        self._latest_pass: Floats = np.empty(0, np.float32)
        self._latest_i = self._latest_pass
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
            self._decide(everything=True)
            self._schedule = self._new_schedule(self._own_passes)  # the old one knows only what came before
        self._last_time = sample.time_seconds
        with self._planning():
            self._times.append(sample.time_seconds)
            self._deadlines.append(time.monotonic() + within_seconds)
            self._submit(self._schedule.add(sample.pixels, sample.motion))
        self.collect()

    def collect(self) -> None:
        """Make ready the rows that the backend has finished. Live, stop waiting for frames that are late."""
        while self._live and self._deadlines and self._deadlines[0] <= time.monotonic():
            self._decide(everything=False)
        while self._pending and self._pending[0].done():
            self._wait_for_row()

    def finish(self, on_ready: Callable[[], object] = bool) -> None:
        """Wait until every sample so far is ready. More may follow."""
        self._decide(everything=True)
        self._lane.flush()
        while self._pending:
            self._wait_for_row()
            on_ready()

    def cancel(self) -> None:
        self._deadlines.clear()
        self._own_passes.cancel()
        while self._pending:
            if own := self._pending.pop().own:
                own.cancel()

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

    @contextmanager
    def _planning(self) -> Iterator[None]:
        """On a failure, forget the samples that the schedule held: no row will ever come for them."""
        try:
            yield
        except BaseException:
            self._deadlines.clear()
            del self._times[len(self._kinds) :]
            self._schedule = self._new_schedule(self._own_passes)
            raise

    def _decide(self, *, everything: bool) -> None:
        with self._planning():
            self._submit(self._schedule.decide(everything=everything))

    def _submit(self, frames: list[PlannedFrame]) -> None:
        deadline, blending, on_row = math.inf, list[_Pending](), self._on_row
        for frame in frames:
            own = frame.row or (None if frame.kind == "S" else self._lane.put(frame))
            pending = _Pending(own, frame.kind, frame.blend, frame.from_i_frame)
            deadline = min(deadline, self._deadlines.popleft())
            self._pending.append(pending)
            self._kinds.append(frame.kind)
            if frame.blend:
                blending.append(pending)
            while frame.kind == "I" and blending:
                blending.pop().next_i = pending.own
            if pending.own and on_row:
                pending.own.add_done_callback(lambda _: on_row())
        if deadline < math.inf:
            self._lane.flush(deadline - time.monotonic())

    def _wait_for_row(self) -> None:
        pending = self._pending[0]
        earlier = self._latest_i if pending.from_i_frame else self._latest_pass
        row = pending.own.result() if pending.own else earlier
        if pending.next_i:
            row = row + np.float32(pending.blend) * (pending.next_i.result() - row)
            row /= np.linalg.norm(row)
        if pending.own:
            self._latest_pass = row
        if pending.kind == "I":
            self._latest_i = row
        self._pending.popleft()
        if self.ready == len(self._rows):
            # In place, so that a long video's features are never held twice. No view of them exists yet.
            self._rows.resize((self.ready + self.ready // 16 + 16, len(row)), refcheck=False)
        self._rows[self.ready] = row
        self.ready += 1
