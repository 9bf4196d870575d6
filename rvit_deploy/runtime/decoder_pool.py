"""Encodes several videos at a time, so that they share batches."""

import atexit
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeVar

from rvit_deploy.backends import MAX_LANES
from rvit_deploy.errors import RvitError
from rvit_deploy.features import Features
from rvit_deploy.runtime.pipeline import Progress
from rvit_deploy.utils import POLL_SECONDS, DaemonPool, result_of, usable_memory_bytes
from rvit_deploy.video import Source

Item = TypeVar("Item")
Result = TypeVar("Result")

# A video that waits on a stalled server or disk cannot be woken, and is left behind after this long.
_JOIN_SECONDS = 1.5
# Of all the memory, for each open video. One at 1080p holds about a quarter of this.
_BYTES_A_VIDEO = 512 << 20


@dataclass(frozen=True, kw_only=True)
class EncodeResult:
    """The result for one source of `Encoder.encode_many`. It has features or an error, never both.

    Attributes:
        source: As it was given.
        features: None if it failed.
        error: None if it succeeded.
    """

    source: Source = field(repr=False)  # a URL may hold a password
    features: Features | None = None
    error: RvitError | None = None


def encode_in_order(
    encode: Callable[[Source, Progress], Features], sources: Iterable[Source], threads: int
) -> Iterator[EncodeResult]:
    def attempt(source: Source, progress: Progress) -> EncodeResult:
        try:
            return EncodeResult(source=source, features=encode(source, progress))
        except RvitError as error:
            # A result that is kept would otherwise keep the decoder and its frames, through the traceback.
            error.__context__ = None
            return EncodeResult(source=source, error=error.with_traceback(None))

    running: deque[Future[EncodeResult]] = deque()
    with _decoding(attempt, threads) as submit:
        for source in sources:
            running.append(submit(source))
            while running and (len(running) == 2 * _decoders(threads) or running[0].done()):
                yield result_of(running.popleft())
        while running:
            yield result_of(running.popleft())


def as_they_finish(
    work: Callable[[Item, Progress], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Run `work` on each item in a thread pool, and yield the results in order of completion."""
    items, running = iter(items), list[Future[Result]]()
    with _decoding(work, threads) as submit:
        while running := running + list(map(submit, islice(items, 2 * _decoders(threads) - len(running)))):
            done = wait(running, POLL_SECONDS, FIRST_COMPLETED).done
            yield from (future.result() for future in running if future in done)
            running = [future for future in running if future not in done]


def _decoders(threads: int) -> int:
    return max(2, min(threads, usable_memory_bytes() // _BYTES_A_VIDEO, MAX_LANES))


@contextmanager
def _decoding(
    work: Callable[[Item, Progress], Result], threads: int
) -> Iterator[Callable[[Item], Future[Result]]]:
    """A pool of daemon threads. Leaving the block, or the program, cancels work at its next progress call."""
    pool = DaemonPool(_decoders(threads), "rvit-decode")
    abandon = partial(pool.close, _JOIN_SECONDS)

    def stop_if_abandoned(*_: object) -> None:
        if pool.is_closed:
            raise CancelledError

    atexit.register(abandon)
    try:
        yield lambda item: pool.submit(partial(work, item, stop_if_abandoned))
    finally:
        atexit.unregister(abandon)
        abandon()
