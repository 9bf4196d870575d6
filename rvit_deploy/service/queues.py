"""Bounded request queues. Each kind of work has its own, so a short request never waits behind a long one."""

import asyncio
import ctypes
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import partial, wraps
from typing import Any, TypeVar

from rvit_deploy.service import metrics
from rvit_deploy.service.jobs import Job
from rvit_deploy.service.refusals import Refusal

T = TypeVar("T")
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass
class Queue:
    """A thread pool of `active` threads, with places for `queued` requests more.

    Attributes:
        paths: Its routes with a body, whose place the gate holds from before the upload to the reply's end.
        advice: For a request that takes over `max_seconds`.
        decodes: Whether to return free memory to the system after each request.
    """

    name: str
    _: KW_ONLY
    active: int
    queued: int
    paths: list[str] = field(default_factory=list)
    max_body_mb: int = 1
    max_seconds: float = 120
    advice: str = "Ask for less."
    decodes: bool = False

    def __post_init__(self) -> None:
        self.pool = ThreadPoolExecutor(self.active, thread_name_prefix=f"rvit-{self.name}")
        self._taken = 0
        self._running = metrics.active.labels(self.name)
        metrics.admitted.labels(self.name).set_function(lambda: self._taken)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Reserve a place, or refuse with 429. For the event loop's thread only."""
        if self._taken == self.active + self.queued:
            raise Refusal(429, f"All {self._taken} places for {self.name} requests are taken. Try again.")
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1

    def runs(self, route: Callable[..., T]) -> Callable[..., Awaitable[T]]:
        """Decorate a route that blocks, and has a parameter `job: Job`, so that it runs in this queue."""

        @wraps(route)
        async def queued(job: Job, **arguments: Any) -> T:
            with nullcontext() if self.paths else self.place():
                submitted = self.pool.submit(self._work, job, partial(route, job=job, **arguments))
                watcher = asyncio.create_task(_cancel_on_disconnect(job, submitted))
                try:
                    return await asyncio.wrap_future(submitted)
                finally:
                    watcher.cancel()
                    if job.abandoned.is_set():
                        job.checkpoint()

        return queued

    def _work(self, job: Job, work: Callable[[], T]) -> T:
        job.begin(self.max_seconds, self.advice)
        with self._running.track_inprogress():
            try:
                return work()
            finally:
                if self.decodes and (trim := getattr(_LIBC, "malloc_trim", None)):
                    trim(0)


async def _cancel_on_disconnect(job: Job, submitted: Future[T]) -> None:
    """Work that has begun keeps its place until its next checkpoint. Shutdown cancels it in the same way."""
    try:
        while (await job.request.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.abandoned.set()
        submitted.cancel()


def limit_free_memory() -> None:
    """Fix two thresholds that glibc raises with each large block. A 1080p frame stays under both."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
