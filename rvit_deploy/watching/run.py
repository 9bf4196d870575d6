"""`Watch`: runs each source in a thread, and merges their events into one iterator."""

import atexit
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from functools import partial
from itertools import takewhile

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OutputError, VideoError
from rvit_deploy.utils import POLL_SECONDS, ClosableQueue, in_background, logger
from rvit_deploy.watching.source import Event, WatchedSource, json_line
from rvit_deploy.watching.webhook import Webhook

RETRY_SECONDS = 30.0
QUEUE_EVENTS = 1000  # then the sources wait for the caller


class Watch(Iterator[Event], AbstractContextManager["Watch"]):
    """An iterator of events, and a context manager. `watch` makes it.

    The sources open at the first `next`. All is closed at their end, on `close`, on leaving a `with` block,
    when this object is garbage collected, or when the program exits.
    """

    def __init__(self, run: "Run") -> None:
        # The run does not refer to this object, so leaving a `for` loop closes it at once.
        self._run, self._events = run, run.events()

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
        return self._run.webhook.undelivered if self._run.webhook else 0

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
        self._run.encoder.close()


def is_all_live(watch: Watch) -> bool:
    """Whether a signal is this run's normal end. For a file it is an interruption."""
    return all(source.live for source in watch._run.sources)


class Run:
    def __init__(self, encoder: Encoder, sources: list[WatchedSource], webhook: Webhook | None) -> None:
        self.encoder, self.sources, self.webhook = encoder, sources, webhook
        self._queue = ClosableQueue[Event](QUEUE_EVENTS)
        self._in_order = threading.Lock()
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        for source in self.sources:
            source.stream.stop()

    def events(self) -> Generator[Event, None, None]:
        with self.encoder:
            workers = self._start()
            # Later in the exit, the threads are frozen and could no longer end an event or write a segment.
            finish = atexit.register(partial(self._finish, workers))
            try:
                while not all(worker.done() for worker in workers) or self._queue.items:
                    yield from self._queue.take(1, POLL_SECONDS)
                self._close_webhook()
            except BaseException:
                finish()
                raise
            finally:
                atexit.unregister(finish)
        for worker in workers:
            worker.result()
        self._raise_failures()

    def _finish(self, workers: list[Future[None]]) -> None:
        """End the run early. The events that are left reach only the webhook."""
        self.stop()
        self._queue.close()
        while wait(workers, POLL_SECONDS).not_done:
            pass
        self._close_webhook()

    def _close_webhook(self) -> None:
        if self.webhook:
            self.webhook.close(lambda: self._stopping)

    def _start(self) -> list[Future[None]]:
        """A thread for each live source. Files share a few, or only one beside cameras, which cannot wait."""
        if self.webhook:
            self.webhook.start()
        turns = [iter([source]) for source in self.sources if source.live]
        files = [source for source in self.sources if not source.live]
        file_threads = min(len(files), 1 if turns else self.encoder.pipeline.threads)
        files_left = iter(files)  # which they share
        turns += [files_left] * file_threads
        return [in_background(partial(self._work, each), "rvit-watch") for each in turns]

    def _work(self, sources: Iterator[WatchedSource]) -> None:
        try:
            for source in takewhile(lambda _: not self._stopping, sources):
                while not source.run(self._publish):
                    if len(self.sources) > 1:
                        logger.error("%s", source.read_error)
                    if not self._wait_to_retry(source):
                        break
                source.finished = True
        except BaseException:  # a failed backend must stop the other sources too
            self.stop()
            raise

    def _wait_to_retry(self, source: WatchedSource) -> bool:
        """A camera that boots more slowly than the others must not go unwatched for as long as they run."""
        if source.has_rows or not source.is_camera:
            return False
        source.renew()
        until = time.monotonic() + RETRY_SECONDS
        while not self._stopping and any(each.is_camera and each.is_up for each in self.sources):
            if time.monotonic() >= until:
                return True
            time.sleep(POLL_SECONDS)
        return False

    def _publish(self, event: Event) -> None:
        with self._in_order:
            if self.webhook:
                self.webhook.post(json_line(event))
            self._queue.put(event)

    def _raise_failures(self) -> None:
        if errors := [source.read_error for source in self.sources if source.read_error]:
            summary = f"{len(errors)} of {len(self.sources)} sources failed. The first: {errors[0]}"
            raise errors[0] if len(self.sources) == 1 else VideoError(summary)
        if last := [source.write_error for source in self.sources if source.write_error]:
            count = sum(source.failed_writes for source in self.sources)
            raise OutputError(f"{count} of the run's writes failed. One of them: {last[-1]}")
