"""`Stream`: encodes a feed's samples in the caller's thread, and yields them as parts."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing

from rvit_deploy.errors import RvitError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.live.camera import CameraFeed
from rvit_deploy.live.feed import Feed, FileFeed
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
        kind = CameraFeed if is_live(source, live["live"]) else FileFeed
        self._feed, self._stills = kind(pipeline, source, settings, live), deque[Still]()
        # It does not refer to this object, so leaving a `for` loop closes it at once.
        self._events = _run(self._feed, self._stills)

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


def _run(feed: Feed, stills: deque[Still]) -> Generator[Features | None, None, None]:
    feed.pipeline.batcher.check_open()
    with closing(feed):
        feed.pipeline.warm_up(feed.settings, live=feed.is_live)
        feed.start()
        while not (feed.queue.items or feed.is_over):
            feed.wait_for_news()
        if has_samples := bool(feed.queue.items):
            yield from _encode(feed, stills)
        feed.describe()  # logs what happened after the last row
        if feed.reading.done():
            feed.reading.result()
        if not (has_samples or feed.stopping):
            raise VideoError(f"{feed.name}: It gave no picture between start and end.")


def _encode(feed: Feed, stills: deque[Still]) -> Iterator[Features | None]:
    settings, keep_warnings = feed.pipeline.settle_keep(feed.settings, feed.without_motion)

    def part(count: int, end_seconds: float | None = None) -> Features:
        about_source, warnings = feed.describe()
        metadata = feed.pipeline.metadata(feed.name, settings, keep_warnings + warnings)
        return rows.take(metadata | about_source, count=count, end_seconds=end_seconds)

    with feed.pipeline.row_collector(settings, lasting=True, live=feed.is_live, on_row=feed.news.set) as rows:
        try:
            yield from _follow(feed, rows, stills, part)
        except RvitError:
            if rows.ready:
                yield part(rows.ready)
            raise
    if rows.ready:
        yield part(rows.ready, feed.end_seconds)


def _follow(
    feed: Feed, rows: RowCollector, stills: deque[Still], part: Callable[[int], Features]
) -> Iterator[Features | None]:
    delay, outage_is_known = feed.max_delay_seconds, False
    # A live stream keeps little in the backend's queue, where it could no longer be dropped.
    room = math.ceil(feed.settings.video.fps * (delay + 1)) + 1
    while True:
        over, interrupted = feed.is_over, feed.interrupted
        at_a_pause = over or (interrupted and not outage_is_known)
        most = max(0, room - rows.unfinished) if feed.is_live and not at_a_pause else None
        for each in feed.queue.take(most):
            if each.sample.still:
                stills.append(each.sample.still)
            rows.add(each.sample, within_seconds=each.arrived + delay - time.monotonic())
        if at_a_pause:
            rows.finish()
        if over:
            return
        rows.collect()
        # A file tells its duration and damage only at its end, so a row is kept to carry them.
        count = rows.ready - (not feed.is_live and not rows.unfinished)
        if count > 0:
            yield part(count)
        if at_a_pause:
            yield None
        outage_is_known = interrupted
        if not feed.queue.items or (feed.is_live and rows.unfinished >= room):
            feed.wait_for_news()
