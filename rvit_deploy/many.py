"""Encodes several videos at a time, so that they share batches."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from rvit_deploy.errors import RvitError
from rvit_deploy.features import Features
from rvit_deploy.pipeline import Progress
from rvit_deploy.video import Source


@dataclass(frozen=True, kw_only=True)
class EncodeResult:
    """What became of one source of `Encoder.encode_many`: it has features or an error, never both."""

    source: Source = field(repr=False)  # a URL may hold a password
    features: Features | None = None
    error: RvitError | None = None


def encode_in_order(
    encode: Callable[[Source, Progress], Features], sources: Iterable[Source], threads: int
) -> Iterator[EncodeResult]:
    abandoned = threading.Event()

    def stop_if_abandoned(*_: object) -> None:
        if abandoned.is_set():
            raise CancelledError

    def attempt(source: Source) -> EncodeResult:
        try:
            return EncodeResult(source=source, features=encode(source, stop_if_abandoned))
        except RvitError as error:
            # A result that is kept would otherwise keep the decoder and its frames, through the traceback.
            error.__context__ = None
            return EncodeResult(source=source, error=error.with_traceback(None))

    decoders = min(max(threads, 2), 8)
    running: deque[Future[EncodeResult]] = deque()
    pool = ThreadPoolExecutor(decoders, thread_name_prefix="rvit-decode")
    try:
        for source in sources:
            running.append(pool.submit(attempt, source))
            while running and (len(running) == 2 * decoders or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
