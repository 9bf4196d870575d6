"""`Stream`: encodes a feed's samples in the caller's thread, and yields them as parts."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing

from rvit_deploy.errors import RvitError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.live.camera import CameraFeed
from rvit_deploy.live.feed import POLL_SECONDS, Feed, FileFeed
from rvit_deploy.options import LiveOptions, with_defaults
from rvit_deploy.runtime import Pipeline, RowCollector, Settings
from rvit_deploy.video import Source, Still, is_camera


def is_live(source: Source, live: bool | None) -> bool:
    return is_camera(source) if live is None else live


class Stream(Iterator[Features], AbstractContextManager["Stream"]):
    """An iterator of Features over one source, and a context manager. `Encoder.stream` makes it.

    The source opens at the first `next`. It closes at its end, on `close`, on leaving a `with` block, or when
    the stream is garbage collected. `Features.concatenate` joins the parts.

    Iterating raises VideoError if the source cannot be read, and BackendError if the backend fails or the
    encoder is closed.
    """

    def __init__(
        self, pipeline: Pipeline, source: Source, settings: Settings, options: Mapping[str, object]
    ) -> None:
        live = with_defaults(LiveOptions, options)
        delay, timeout = live["max_delay_seconds"], live["timeout_seconds"]
        self._feed: Feed
        if is_live(source, live["live"]):
            self._feed = CameraFeed(
                pipeline, source, settings, max_delay_seconds=delay, timeout_seconds=timeout
            )
        else:
            self._feed = FileFeed(pipeline, source, settings)
        # It does not refer to this object, so leaving a `for` loop closes it at once.
        collector = _Collector(pipeline, self._feed, settings, delay)
        self._events, self._stills = collector.events(), collector.stills

    def __next__(self) -> Features:
        """Wait for the next rows.

        Returns:
            One or more rows, which follow those of the previous part.

        Raises:
            VideoError: The source cannot be opened or read. Rows that were ready are returned first.
            BackendError: The backend failed, or the encoder is closed.
            StopIteration: The source ended, or the stream was stopped or closed.
        """
        return next(part for part in self._events if part is not None)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stop(self) -> None:
        """Stop reading the source. Iteration ends once the rows under way have been returned.

        It does not block. Any thread or signal handler may call it.
        """
        self._feed.stopping = True

    def close(self) -> None:
        """Close the source now, and discard the rows under way.

        Call it from the thread that iterates; other threads use `stop`. A second call does nothing.
        """
        self._events.close()


def parts_and_outages(stream: Stream) -> Iterator[Features | None]:
    """The stream's parts, and None after the last part before each lost connection."""
    return stream._events


def take_stills(stream: Stream, rows: int) -> list[Still]:
    """The stills of the next `rows` rows. With the `stills` option, call it for every part."""
    return [stream._stills.popleft() for _ in range(rows)]


class _Collector:
    def __init__(self, pipeline: Pipeline, feed: Feed, settings: Settings, max_delay_seconds: float) -> None:
        self._pipeline, self._feed, self._settings, self._delay = pipeline, feed, settings, max_delay_seconds
        self._live = isinstance(feed, CameraFeed)
        self._warnings: list[str] = []
        self.stills: deque[Still] = deque()

    def events(self) -> Generator[Features | None, None, None]:
        feed = self._feed
        self._pipeline.batcher.check_open()
        with closing(feed), ExitStack() as cleanup:
            self._pipeline.warm_up(self._settings)
            feed.start()
            while feed.is_empty and not self._is_over():
                self._wait()
            if not feed.is_empty:
                self._settings, self._warnings = self._pipeline.settle_keep(
                    self._settings, feed.without_motion
                )
                rows = cleanup.enter_context(
                    self._pipeline.row_collector(
                        self._settings,
                        lasting=True,
                        live=self._live,
                        on_row=feed.news.set,
                    )
                )
                try:
                    yield from self._follow(rows)
                except RvitError:
                    if rows.ready:
                        yield self._part(rows, rows.ready)
                    raise
                cleanup.close()
                if rows.ready:
                    yield self._part(rows, rows.ready, feed.end_seconds)
            elif feed.error is None and not feed.stopping:
                raise VideoError(f"{feed.name}: It gave no picture between start and end.")
            feed.describe()  # logs what happened after the last row
            if feed.error is not None:
                raise feed.error

    def _follow(self, rows: RowCollector) -> Iterator[Features | None]:
        feed, said_outage = self._feed, False
        # A live stream keeps little in the backend's queue, where it could no longer be dropped.
        room = math.ceil(self._settings.video.fps * (self._delay + 1)) + 1
        while True:
            over, interrupted = self._is_over(), feed.interrupted
            at_a_pause = over or (interrupted and not said_outage)
            most = max(0, room - rows.unfinished) if self._live and not at_a_pause else None
            for each in feed.queue.take(most):
                if each.sample.still:
                    self.stills.append(each.sample.still)
                rows.add(each.sample, within_seconds=each.arrived + self._delay - time.monotonic())
            if at_a_pause:
                rows.finish()
            if over:
                return
            rows.collect()
            # A file tells its duration and damage only at its end, so a row is kept to carry them.
            count = rows.ready - (not self._live and not rows.unfinished)
            if count > 0:
                yield self._part(rows, count)
            if at_a_pause:
                yield None
            said_outage = interrupted
            if feed.is_empty or (self._live and rows.unfinished >= room):
                self._wait()

    def _is_over(self) -> bool:
        # A live feed soon ends once it is stopped. Any other may be waiting for its pipe.
        return self._feed.ended or (self._feed.stopping and not self._live)

    def _wait(self) -> None:
        self._feed.news.wait(POLL_SECONDS)
        self._feed.news.clear()
        self._pipeline.batcher.check_open()

    def _part(self, rows: RowCollector, count: int, end_seconds: float | None = None) -> Features:
        about_source, warnings = self._feed.describe()
        metadata = self._pipeline.metadata(self._feed.name, self._settings, self._warnings + warnings)
        return rows.take(metadata | about_source, count=count, end_seconds=end_seconds)
