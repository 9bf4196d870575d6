"""Bounded request queues, each with its own thread pool, and their metrics."""

import asyncio
import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from rvit_deploy.service.refusals import CLIENT_LEFT, Refusal

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
T = TypeVar("T")
# A cancellation check, which a task calls often. It raises if the client left or the time is up.
Checkpoint = Callable[[], None]
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("rvit_requests", "Finished requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "rvit_request_seconds",
            "From the header to the end of the reply, for requests that succeed.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.admitted = Gauge(
            "rvit_requests_admitted", "Requests that hold a place.", ["queue"], registry=registry
        )
        self.active = Gauge("rvit_requests_active", "Requests being encoded.", ["queue"], registry=registry)
        self.frames = Counter("rvit_frames", "Frames of finished videos.", ["kind"], registry=registry)
        self.video_seconds = Counter("rvit_video_seconds", "Length of finished videos.", registry=registry)


class Queue:
    """`advice` is for a request that takes too long. A queue that `decodes` returns its memory after each."""

    def __init__(
        self,
        name: str,
        metrics: Metrics,
        *,
        active: int,
        queued: int,
        max_body_bytes: int,
        max_seconds: float,
        advice: str = "Lower fps, or use start and end.",
        decodes: bool = False,
    ) -> None:
        self._advice, self._decodes = advice, decodes
        self.max_body_bytes = max_body_bytes
        self._name, self._max_seconds = name, max_seconds
        self._places = self._free = active + queued
        self._pool = ThreadPoolExecutor(active, thread_name_prefix=f"rvit-{name}")
        self._admitted, self._active = metrics.admitted.labels(name), metrics.active.labels(name)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Reserve a queue place, or refuse with 429. Held from before the upload to the end of the reply.

        For the event loop's thread only.
        """
        if not self._free:
            raise Refusal(429, f"All {self._places} places for {self._name} requests are taken. Try again.")
        self._free -= 1
        try:
            with self._admitted.track_inprogress():
                yield
        finally:
            self._free += 1

    async def run(self, request: Request, task: Callable[[Checkpoint], T]) -> T:
        """Run `task` in the thread pool. If the client disconnects, cancel it and wait for it to stop."""
        abandoned = threading.Event()
        job = self._pool.submit(self._work, task, abandoned)
        result = asyncio.wrap_future(job)
        # Shutdown may cancel this coroutine, and asyncio would then log the task's refusal as unretrieved.
        result.add_done_callback(lambda done: done.cancelled() or done.exception())
        left: asyncio.Future[Any] = asyncio.create_task(_departure(request))
        try:
            await asyncio.wait([result, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            if not result.done():
                abandoned.set()
                job.cancel()
        if not abandoned.is_set():
            return result.result()
        await asyncio.gather(result, return_exceptions=True)
        raise Refusal(CLIENT_LEFT, "The client left.")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _work(self, task: Callable[[Checkpoint], T], abandoned: threading.Event) -> T:
        deadline = time.monotonic() + self._max_seconds

        def checkpoint() -> None:
            if abandoned.is_set():
                raise Refusal(CLIENT_LEFT, "The client left.")
            if time.monotonic() > deadline:
                raise Refusal(
                    422,
                    f"It took over {self._max_seconds:g} s, the limit. {self._advice}",
                    code="too_much_work",
                )

        with self._active.track_inprogress():
            try:
                return task(checkpoint)
            finally:
                if self._decodes:
                    release_free_memory()


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def limit_free_memory() -> None:
    """Fix two thresholds that glibc raises with each large block. A 1080p frame stays under both."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def release_free_memory() -> None:
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
