"""Carries one video's frames from the planner to the backend, and collects their features."""

import json
from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np

from rvit_deploy.arrays import Floats
from rvit_deploy.batcher import Lane
from rvit_deploy.features import FORMAT_VERSION, Features
from rvit_deploy.planning import Planner
from rvit_deploy.video import Sample


class Recording:
    def __init__(self, planner: Planner, lane: Lane) -> None:
        self._planner, self._lane = planner, lane
        self._pending: deque[Future[Floats]] = deque()
        self._rows: list[Floats] = []
        self._times: list[float] = []
        self._kinds: list[str] = []

    @property
    def added(self) -> int:
        return len(self._times)

    @property
    def finished(self) -> int:
        return len(self._rows)

    def add(self, sample: Sample) -> None:
        frame = self._planner.plan(sample.pixels, sample.motion)
        self._pending.append(self._lane.put(frame))
        self._times.append(sample.time_seconds)
        self._kinds.append(frame.kind)
        while self._pending and self._pending[0].done():
            self.wait_for_row()

    def wait_for_row(self) -> None:
        self._rows.append(self._pending[0].result())
        self._pending.popleft()

    def cancel(self) -> None:
        while self._pending:
            self._pending.pop().cancel()

    def features(self, metadata: dict[str, Any]) -> Features:
        # Through JSON, so that the result is the same before it is saved and after it is loaded.
        plain = json.dumps(
            {"format_version": FORMAT_VERSION} | metadata, default=lambda number: number.item()
        )
        return Features(
            features=np.stack(self._rows),
            times_seconds=np.array(self._times),
            kinds=np.array(self._kinds),
            metadata=json.loads(plain),
        )
