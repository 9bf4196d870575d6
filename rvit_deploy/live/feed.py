"""A thread that reads one source, and the queue through which its samples reach the caller's thread."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from rvit_deploy.options import LiveOptions
from rvit_deploy.runtime import Pipeline, Settings, log_warnings, why_no_motion
from rvit_deploy.utils import POLL_SECONDS, ClosableQueue, DaemonPool
from rvit_deploy.video import Sample, Source, describe_source_file, source_name

# A thread that waits in FFmpeg cannot be woken. It is left to end at its timeout, or with its pipe.
JOIN_SECONDS = 1.0
_READ_AHEAD = 32


class Arrival(NamedTuple):
    """A sample, with the `time.monotonic` at which its frame arrived and at which it was queued."""

    sample: Sample
    arrived: float
    queued: float


class Feed(ABC):
    """The base of the reader threads.

    `without_motion` is set before the first sample, and `end_seconds` before `reading` is done. Stopping
    only sets a flag, so that a signal handler may do it. Every wait looks at the flag each POLL_SECONDS.
    """

    is_live: ClassVar[bool]

    def __init__(self, pipeline: Pipeline, source: Source, settings: Settings, options: LiveOptions) -> None:
        self.pipeline, self._source, self.settings = pipeline, source, settings
        self.name, self.max_delay_seconds = source_name(source), options["max_delay_seconds"]
        self.queue = ClosableQueue[Arrival](math.inf if self.is_live else _READ_AHEAD)
        self.without_motion: str | None = None
        self.end_seconds: float | None = None
        self.stopping = self.interrupted = False
        self.news = threading.Event()
        self._thread = DaemonPool(1, "rvit-feed")

    def start(self) -> None:
        news, thread = self.news, self._thread  # a callback that held `self` would make a cycle
        self.reading = thread.submit(self._read)
        self.reading.add_done_callback(lambda _: news.set())
        self.reading.add_done_callback(lambda _: thread.close())

    def close(self) -> None:
        self.stopping = True
        self.queue.close()
        self.queue.take()
        self._thread.close(JOIN_SECONDS)

    @property
    def is_over(self) -> bool:
        # A live feed soon ends once it is stopped. Any other may be waiting for its pipe.
        return self.reading.done() or (self.stopping and not self.is_live)

    def wait_for_news(self) -> None:
        self.news.wait(POLL_SECONDS)
        self.news.clear()
        self.pipeline.batcher.check_open()

    @abstractmethod
    def describe(self) -> tuple[dict[str, Any], list[str]]:
        """The source's metadata and warnings, for the next part."""

    @abstractmethod
    def _read(self) -> None:
        """Queue samples until the source ends or `stopping` is set."""


class FileFeed(Feed):
    """Reads the same samples as `encode`. It drops none: reading blocks while the queue is full."""

    is_live = False
    _metadata: Mapping[str, Any] = {}
    _warnings: Sequence[str] = ()

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        return dict(self._metadata), list(self._warnings)

    def _read(self) -> None:
        source_file = describe_source_file(self._source)
        with self.pipeline.open_video(self._source, self.settings) as video:
            self.without_motion = why_no_motion(video.has_motion, video.codec, self.settings)
            for sample in video:
                self._metadata = self._metadata or {"source_file": source_file, "video": dict(video.details)}
                self._warnings = list(video.warnings)
                now = time.monotonic()
                if self.stopping or not self.queue.put(Arrival(sample, now, now)):
                    return
                self.news.set()
        log_warnings(video.name, video.warnings)
        self._metadata = {"source_file": source_file, "video": video.details}
        self._warnings, self.end_seconds = video.warnings, video.end_seconds
