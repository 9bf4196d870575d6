"""`Watch`: runs each source in a thread, and merges their events into one iterator."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import Empty, Queue

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OutputError, VideoError
from rvit_deploy.live import POLL_SECONDS
from rvit_deploy.utils import logger
from rvit_deploy.watching.source import Event, WatchedSource, json_line
from rvit_deploy.watching.webhook import Webhook

RETRY_SECONDS = 30.0
_UNREAD_EVENTS = 1000  # then the sources wait for the caller


class Watch(Iterator[Event], AbstractContextManager["Watch"]):
    """An iterator of events, and a context manager. `watch` makes it.

    The sources open at the first `next`. All is closed at their end, on `close`, on leaving a `with` block,
    when this object is garbage collected, or when the program exits.
    """

    def __init__(self, encoder: Encoder, sources: list[WatchedSource], webhook: Webhook | None) -> None:
        self._encoder, self._webhook = encoder, webhook
        # The run does not refer to this object, so leaving a `for` loop closes it at once.
        self._run = _Run(encoder, sources, webhook)
        self._events = self._run.events()

    def __next__(self) -> Event:
        """Wait for the next event.

        Raises:
            VideoError, OutputError: A source could not be read, or a file not written. The rest of the run
                goes on, so this comes after the last event.
            BackendError: The backend failed.
            StopIteration: Every source has ended, or the run was stopped or closed.
        """
        return next(self._events)

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def undelivered(self) -> int:
        """How many events the webhook has lost so far. It is final once the run has ended."""
        return self._webhook.undelivered if self._webhook else 0

    def stop(self) -> None:
        """Stop reading the sources. Iteration ends after an `end` for each open event.

        It does not block. Any thread or signal handler may call it.
        """
        self._run.stop()

    def close(self) -> None:
        """Stop, finish the files and the webhook's queue, and free the model. Unread events are discarded.

        Call it from the thread that iterates; other threads use `stop`. A second call does nothing.
        """
        self._events.close()
        self._encoder.close()


def is_all_live(watch: Watch) -> bool:
    """Whether a signal is this run's normal end. For a file it is an interruption."""
    return all(source.live for source in watch._run.sources)


class _Run:
    def __init__(self, encoder: Encoder, sources: list[WatchedSource], webhook: Webhook | None) -> None:
        self._encoder, self.sources, self._webhook = encoder, sources, webhook
        self._unread: Queue[Event] = Queue(_UNREAD_EVENTS)
        self._in_order = threading.Lock()
        self._stopping = False
        self._unreadable: dict[WatchedSource, VideoError] = {}
        self._finished: set[WatchedSource] = set()
        self._unwritten, self._write_error = 0, OutputError()
        self._fatal: BaseException | None = None

    def stop(self) -> None:
        self._stopping = True
        for source in self.sources:
            source.stream.stop()

    def events(self) -> Generator[Event, None, None]:
        with self._encoder:
            if self._webhook:
                self._webhook.start()
            threads = self._start()
            # Later in the exit, the threads are frozen and could no longer end an event or write a segment.
            abandon = atexit.register(partial(self._abandon, threads))
            try:
                yield from self._until_ended(threads)
                self._close_webhook()
            except BaseException:
                abandon()
                raise
            finally:
                atexit.unregister(abandon)
        self._raise_failures()

    def _abandon(self, threads: list[threading.Thread]) -> None:
        self.stop()
        for _ in self._until_ended(threads):
            pass
        self._close_webhook()

    def _close_webhook(self) -> None:
        if self._webhook:
            self._webhook.close(lambda: self._stopping)

    def _start(self) -> list[threading.Thread]:
        """A thread for each live source. Files share a few, or only one beside cameras, which cannot wait."""
        turns = [deque([source]) for source in self.sources if source.live]
        files = deque(source for source in self.sources if not source.live)
        turns += [files] * min(len(files), 1 if turns else self._encoder.pipeline.threads)
        threads = [
            threading.Thread(target=self._work, args=(each,), name="rvit-watch", daemon=True)
            for each in turns
        ]
        for thread in threads:
            thread.start()
        return threads

    def _until_ended(self, threads: list[threading.Thread]) -> Iterator[Event]:
        # It polls, since a signal that another thread catches does not wake this one.
        while any(thread.is_alive() for thread in threads) or not self._unread.empty():
            with suppress(Empty):
                yield self._unread.get(timeout=POLL_SECONDS)

    def _work(self, sources: deque[WatchedSource]) -> None:
        while not self._stopping:
            try:
                source = sources.popleft()
            except IndexError:
                return
            try:
                while not self._read(source) and self._wait_to_retry(source):
                    pass
            except BaseException as error:  # a failed backend must stop the other sources too
                self._fatal = self._fatal or error
                self.stop()
            self._finished.add(source)

    def _read(self, source: WatchedSource) -> bool:
        try:
            source.run(self._publish, self._note_unwritten)
        except VideoError as error:
            self._unreadable[source] = error
            if len(self.sources) > 1:
                logger.error("%s", error)
            return False
        if source.has_rows:
            self._unreadable.pop(source, None)
        return True

    def _wait_to_retry(self, source: WatchedSource) -> bool:
        """A camera that boots more slowly than the others must not go unwatched for as long as they run."""
        if source.has_rows or not source.is_camera:
            return False
        source.renew()
        until = time.monotonic() + RETRY_SECONDS
        cameras = [each for each in self.sources if each.is_camera]
        while not self._stopping and any(self._is_up(each) for each in cameras):
            if time.monotonic() >= until:
                return True
            time.sleep(POLL_SECONDS)
        return False

    def _is_up(self, source: WatchedSource) -> bool:
        return source not in self._finished and (source.has_rows or source not in self._unreadable)

    def _publish(self, event: Event) -> None:
        with self._in_order:
            if self._webhook:
                self._webhook.post(json_line(event))
            self._unread.put(event)

    def _note_unwritten(self, error: OutputError) -> None:
        with self._in_order:
            self._unwritten, self._write_error = self._unwritten + 1, error
        logger.error("%s", error)

    def _raise_failures(self) -> None:
        if self._fatal:
            raise self._fatal
        if self._unreadable:
            first, count = (
                next(iter(self._unreadable.values())),
                f"{len(self._unreadable)} of {len(self.sources)}",
            )
            raise (
                first if len(self.sources) == 1 else VideoError(f"{count} sources failed. The first: {first}")
            )
        if self._unwritten:
            raise OutputError(f"{self._unwritten} of the run's writes failed. The last: {self._write_error}")
