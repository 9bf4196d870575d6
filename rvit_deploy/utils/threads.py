"""Daemon threads, which never hold up the interpreter's exit; the queue between two; and stopping them."""

import math
import os
import select
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# A signal that another thread catches does not wake the main one, which alone can handle it.
POLL_SECONDS = 0.1
_UNREAD_SECONDS = 2


class ClosableQueue(Generic[T]):
    """Closing it wakes every thread that waits on it. What it holds can still be taken.

    To look at `items`, or to drop some, hold `changed`.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.items, self.changed = deque[T](), threading.Condition()
        self._limit, self.is_closed = limit, False

    def put(self, item: T, *, wait: bool = True) -> bool:
        """False if it is closed or, without `wait`, full."""
        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or not wait or len(self.items) < self._limit)
            if self.is_closed or len(self.items) >= self._limit:
                return False
            self.items.append(item)
            self.changed.notify_all()
            return True

    def take(self, most: int | None = None, wait_seconds: float | None = 0) -> list[T]:
        """The oldest items, or none if none comes in time. None waits until one does, or it is closed."""
        with self.changed:
            self.changed.wait_for(lambda: self.items or self.is_closed, wait_seconds)
            self.changed.notify_all()
            return [self.items.popleft() for _ in range(len(self.items))[:most]]

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()


def in_background(call: Callable[[], T], name: str) -> Future[T]:
    future = Future[T]()
    threading.Thread(target=_settle, args=(future, call), name=name, daemon=True).start()
    return future


class DaemonPool:
    """Runs calls on up to `size` threads. One thread submits them."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._jobs = ClosableQueue[tuple[Future[Any], Callable[[], Any]]]()
        self._threads: list[threading.Thread] = []

    @property
    def is_closed(self) -> bool:
        return self._jobs.is_closed

    def submit(self, call: Callable[[], T]) -> Future[T]:
        if not self._jobs.put((future := Future[T](), call)):
            future.cancel()
        if len(self._threads) < self._size:
            self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
            self._threads[-1].start()
        return future

    def close(self, wait_seconds: float | None = None) -> None:
        """Cancel the calls that have not begun, and wait for the others."""
        began = time.monotonic()
        self._jobs.close()
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(wait_seconds and max(0, began + wait_seconds - time.monotonic()))

    def _serve(self) -> None:
        while taken := self._jobs.take(1, None):
            job = taken.pop()
            if self.is_closed:
                job[0].cancel()
            _settle(*job)
            del job  # or an idle thread would keep a result


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    """Give `future` the call's result or exception, unless it was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, call  # the error's traceback holds this frame


def result_of(future: Future[T]) -> T:
    """Wait for the result in a way that Ctrl-C can interrupt."""
    try:
        while not future.done():
            wait([future], POLL_SECONDS)
        return future.result()
    finally:
        del future  # an error's traceback holds this frame


class Signals(list[int]):
    """The signals received. `lost_output` if standard output was then not read, and was discarded."""

    lost_output = False


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[Signals]:
    """Call `stop` on either signal, and yield the signals received. Only the main thread gets any.

    For the program only: if its output stays full after a signal, the rest is discarded.
    """
    received, done = Signals(), threading.Event()

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop()

    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    if in_main and sys.platform != "win32":  # it only interrupts writes, and does no harm if it comes late
        before[signal.SIGURG] = signal.signal(signal.SIGURG, lambda *_: None)
    watcher = in_background(partial(_free_writers, received, done), "rvit-signals")
    try:
        yield received
    finally:
        done.set()
        watcher.result()
        for number, handler in before.items():
            signal.signal(number, handler)


def _free_writers(received: Signals, done: threading.Event) -> None:
    """A write to a full pipe is begun again after a signal's handler, so the pipe is swapped for a sink."""
    writable = dict.fromkeys((1, 2), time.monotonic())  # when each last was
    while sys.platform != "win32" and not done.wait(POLL_SECONDS):
        for output, last in writable.items():
            with suppress(OSError):  # it is closed
                if not received or select.select([], [output], [], 0)[1]:
                    writable[output] = time.monotonic()
                elif time.monotonic() - last > _UNREAD_SECONDS:
                    with Path(os.devnull).open("wb") as sink:
                        os.dup2(sink.fileno(), output)
                    received.lost_output |= output == 1
                    for thread in threading.enumerate():
                        if thread.ident:
                            signal.pthread_kill(thread.ident, signal.SIGURG)
