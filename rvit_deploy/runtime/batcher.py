"""The worker thread that owns the backend, and forms batches across groups and across videos."""

import atexit
import heapq
import math
import os
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rvit_deploy.backends import MAX_LANES, Backend, Step
from rvit_deploy.errors import BackendError, RvitError
from rvit_deploy.schedules import PlannedFrame
from rvit_deploy.utils import Array, Floats, logger

# A backend that answers later is given this many batches' worth of rows, and then no more until it answers.
_BATCHES_IN_FLIGHT = 4
# On a GPU, a file's passes wait for those of other files, at most this long for each that is open.
_GATHER_SECONDS = 0.1
# They start once this share of the files has asked, or once they are so many that more would gain little.
_GATHERED_SHARE, _GATHERED_PASSES = 0.75, 24
_CLOSED = "This encoder is closed."


@dataclass(eq=False)
class _Group:
    """An I-frame and the P-frames after it. Only the worker touches `slot`."""

    slot: int | None = None
    error: RvitError | None = None


@dataclass
class _Job:
    step: Step
    inputs: dict[str, Array]
    group: _Group | None = None
    result: Future[Floats] = field(default_factory=Future)


class Batcher:
    """A queue of frames from many videos, which one worker thread runs in batches.

    `in_order` says that P steps update their slot, so that a group's P-frames cannot share a batch.
    If it `gathers`, a batch that is not full starts once most of the open files have asked for it.
    """

    def __init__(self, backend: Backend, *, in_order: bool, gathers: bool = False) -> None:
        self._backend, self._in_order, self._gathers = backend, in_order, gathers
        self._asking: set[Lane] = set()
        self._free_slots = list(range(backend.batch_size + MAX_LANES))
        self._lanes = self._lasting_lanes = 0
        self._changed = threading.Condition()
        self._queue: deque[_Job | _Group] = deque()  # a bare group marks that group's end
        self._jobs = self._in_flight = 0
        self._round = backend.batch_size  # how many jobs the worker takes next
        self._deadline = math.inf  # when to run what is queued, although it is less than a batch
        self._closed = False
        self._worker: threading.Thread | None = None
        _batchers.add(self)

    @contextmanager
    def lane(self, *, lasting: bool = False, first_round: int | None = None) -> Iterator["Lane"]:
        """Open a Lane for one video. Leaving the block starts whatever still waits for a batch.

        When all lanes are taken this waits for one, unless all are `lasting`: those may never come free.
        If no other lane is open, work starts once `first_round` frames are in, and each round then doubles.
        """
        with self._changed:
            self.check_open()
            self._changed.wait_for(
                lambda: self._closed or self._lanes < MAX_LANES or self._lasting_lanes == MAX_LANES
            )
            self.check_open()
            if self._lanes == MAX_LANES:
                raise BackendError(
                    f"This encoder has {MAX_LANES} streams open, the limit. Close one, or open another."
                )
            if not self._lanes:
                self._round = min(first_round or self._backend.batch_size, self._backend.batch_size)
            self._lanes += 1
            self._lasting_lanes += lasting
            self._changed.notify_all()
        lane = Lane(self, self._gathers and not lasting)
        try:
            yield lane
        finally:
            with self._changed:
                lane.end_group()
                self._lanes -= 1
                self._lasting_lanes -= lasting
                lane.flush()
                self._changed.notify_all()

    def check_open(self) -> None:
        if self._closed:
            raise BackendError(_CLOSED)
        if self._worker is not None and not self._worker.is_alive():
            raise BackendError(
                "This encoder's thread did not survive a fork. Make an Encoder in each process."
            )

    def run(self, step: Step, rows: list[dict[str, Array]]) -> list[Floats]:
        """Run rows that need no slot, and wait for them."""
        results = [self.put(_Job(step, inputs)) for inputs in rows]
        self.flush()
        return [result.result() for result in results]

    def put(self, job: _Job) -> Future[Floats]:
        """Queue a job, waiting while the queue is full."""
        with self._changed:
            self.check_open()
            self._changed.wait_for(lambda: self._closed or self._jobs < 2 * self._backend.batch_size)
            self.check_open()
            if self._worker is None:
                worker = threading.Thread(target=self._work, name="rvit-backend", daemon=True)
                worker.start()
                self._worker = worker
                atexit.register(self.close)  # a daemon thread must not be inside a graph at exit
            self._queue.append(job)
            self._jobs += 1
            if self._jobs >= self._round:
                self._changed.notify_all()
        return job.result

    def end(self, group: _Group) -> None:
        with self._changed:
            self._queue.append(group)

    def flush(self, within_seconds: float = 0) -> None:
        with self._changed:
            if self._queue and (deadline := time.monotonic() + within_seconds) < self._deadline:
                self._deadline = deadline
                self._changed.notify_all()

    def gather(self, lane: "Lane") -> None:
        with self._changed:
            if self._jobs:
                self._asking.add(lane)
            files = self._lanes - self._lasting_lanes
            is_enough = len(self._asking) >= _GATHERED_SHARE * files or self._jobs >= _GATHERED_PASSES
            self.flush(0 if is_enough else _GATHER_SECONDS * self._lanes)

    def stop(self) -> None:
        """Fail the jobs that have not started, and free the backend, without waiting.

        The garbage collector calls this, perhaps in a thread that the worker itself waits for.
        """
        with self._changed:
            was_closed, self._closed = self._closed, True
            self._changed.notify_all()
        if self._worker is None and not was_closed:
            self._backend.close()

    def close(self) -> None:
        """Stop, and wait until the backend is free."""
        self.stop()
        if self._worker:
            self._worker.join()

    def _work(self) -> None:
        while self._run_round():
            pass
        with self._changed:
            waiting = [job for job in self._queue if isinstance(job, _Job)]
            self._queue.clear()
        _fail([job for job in waiting if job.result.set_running_or_notify_cancel()], BackendError(_CLOSED))
        self._backend.close()
        atexit.unregister(self.close)

    def _take(self) -> list[_Job | _Group]:
        """Wait for a batch of frames, or for the deadline. Gives nothing once closed."""
        full = self._backend.batch_size
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._in_flight < _BATCHES_IN_FLIGHT * full)
            while not self._closed and self._jobs < self._round:
                if (wait := self._deadline - time.monotonic()) <= 0:
                    break
                self._changed.wait(min(wait, threading.TIMEOUT_MAX))
            taken, size = [], self._round
            if self._jobs:
                self._round = min(2 * size, full)
            while self._queue and not self._closed and (size or isinstance(self._queue[0], _Group)):
                taken.append(self._queue.popleft())
                if isinstance(taken[-1], _Job):
                    size -= 1
                    self._jobs -= 1
            if not self._queue:
                self._deadline = math.inf
                self._asking.clear()
            self._changed.notify_all()
            return taken

    def _run_round(self) -> bool:
        taken = self._take()
        jobs = [job for job in taken if isinstance(job, _Job) and job.result.set_running_or_notify_cancel()]
        ended = [group for group in taken if isinstance(group, _Group)]
        busy = {job.group for job in jobs}
        # Freed first, so that this round's groups get consecutive slots.
        self._release([group for group in ended if group not in busy])

        batches: dict[tuple[int, Step, bool], list[_Job]] = defaultdict(list)
        depths: Counter[_Group | None] = Counter()
        for job in jobs:
            if job.step == "P":
                depths[job.group] = depths[job.group] + 1 if self._in_order else 1
            batches[depths[job.group], job.step, job.group is None].append(job)
        for key in sorted(batches):
            self._submit(key[1], batches[key])

        self._release(ended)
        return bool(taken)

    def _submit(self, step: Step, jobs: list[_Job]) -> None:
        for job in jobs:
            if job.group and job.group.error:
                job.result.set_exception(job.group.error)
            elif job.group and step == "I":
                job.group.slot = heapq.heappop(self._free_slots)
        jobs = [job for job in jobs if not job.result.done()]
        if not jobs:
            return
        slots = [job.group.slot for job in jobs if job.group and job.group.slot is not None]
        inputs = {name: [job.inputs[name] for job in jobs] for name in jobs[0].inputs}
        try:
            batch = self._backend.submit(step, inputs, slots)
        except Exception as error:  # whatever went wrong, the callers must hear of it and not wait for ever
            _fail(jobs, self._explain(error))
            return
        with self._changed:
            self._in_flight += len(jobs)
        batch.add_done_callback(partial(self._deliver, jobs))

    def _deliver(self, jobs: list[_Job], batch: Future[Floats]) -> None:
        """Runs in whichever thread completes the batch."""
        with self._changed:
            self._in_flight -= len(jobs)
            self._changed.notify_all()
        try:
            rows = batch.result()
            if len(rows) != len(jobs):
                raise ValueError(f"it gave {len(rows)} rows for {len(jobs)}")
            finite = [np.isfinite(row).all() for row in rows]
        except Exception as error:
            _fail(jobs, self._explain(error))
            return
        for job, row, is_finite in zip(jobs, rows, finite, strict=True):
            if job.group and job.group.error and job.step == "P":
                # It was submitted before an earlier step failed, so its slot held another group's state.
                _fail([job], job.group.error)
            elif is_finite:
                job.result.set_result(row.copy())
            else:
                _fail([job], BackendError(f"The {job.step} graph gave NaN in {self._backend.precision}."))

    def _release(self, groups: list[_Group]) -> None:
        for group in groups:
            if group.slot is not None:
                try:
                    self._backend.release(group.slot)
                except Exception as error:  # its rows are sound, and the next I step overwrites the slot
                    logger.warning("%s", self._explain(error))
                heapq.heappush(self._free_slots, group.slot)
                group.slot = None

    def _explain(self, error: BaseException) -> RvitError:
        if isinstance(error, RvitError):
            return error
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        wrapped = BackendError(f"The {self._backend.name} backend failed: {cause}")
        wrapped.__cause__ = error
        return wrapped


def _after_fork() -> None:
    """A thread that the child lacks may hold a lock for ever."""
    for batcher in _batchers:
        batcher._changed = threading.Condition()


_batchers: weakref.WeakSet[Batcher] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _fail(jobs: list[_Job], error: RvitError) -> None:
    for job in jobs:
        if job.group:
            job.group.error = error
        job.result.set_exception(error)


class Lane:
    """One video's handle on the batcher. It takes planned frames, in order, from one thread."""

    def __init__(self, batcher: Batcher, gathers: bool) -> None:
        self._batcher, self._gathers = batcher, gathers
        self._group: _Group | None = None
        self._started: deque[Future[Floats]] = deque()

    def put(self, frame: PlannedFrame) -> Future[Floats]:
        assert frame.kind != "S"
        if frame.kind == "I":
            self.end_group()
            self._group = _Group() if frame.starts_group else None
        while self._started and self._started[0].done():
            self._started.popleft()
        self._started.append(self._batcher.put(_Job(frame.kind, frame.inputs, self._group)))
        return self._started[-1]

    def cancel(self) -> None:
        """Give up the passes that have not begun: the last first, since each may need those before it."""
        while self._started:
            self._started.pop().cancel()

    def flush(self, within_seconds: float = 0) -> None:
        """Start what is queued by then, although it is less than a batch."""
        if self._gathers:
            self._batcher.gather(self)
        else:
            self._batcher.flush(within_seconds)

    def end_group(self) -> None:
        if self._group:
            self._batcher.end(self._group)
            self._group = None
