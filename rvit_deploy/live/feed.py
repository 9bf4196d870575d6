"""A thread that reads one source, and the queue through which its samples reach the caller's thread."""

import math
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from rvit_deploy.runtime import Pipeline, Settings, log_warnings, why_no_motion
from rvit_deploy.utils import ClosableQueue
from rvit_deploy.video import Sample, Source, describe_source_file, source_name

# Stopping only sets a flag, so that a signal handler may do it. Every wait looks at the flag this often.
POLL_SECONDS = 0.1
# A thread that waits in FFmpeg cannot be woken. It is left to end at its timeout, or with its pipe.
JOIN_SECONDS = 1.0
_READ_AHEAD = 32


@dataclass(frozen=True)
class Arrival:
    """A sample, with the `time.monotonic` at which its frame arrived and at which it was queued."""

    sample: Sample
    arrived: float
    queued: float


class Feed(ABC):
    """The base of the reader threads.

    `without_motion` is set before the first sample, and `error` and `end_seconds` before `ended`.
    """

    def __init__(
        self, pipeline: Pipeline, source: Source, settings: Settings, limit: float = math.inf
    ) -> None:
        self.queue = ClosableQueue[Arrival](limit)
        self._pipeline, self._source, self._settings = pipeline, source, settings
        self.name = source_name(source)
        self.without_motion: str | None = None
        self.error: BaseException | None = None
        self.end_seconds: float | None = None
        self.stopping = self.ended = self.interrupted = False
        self.news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rvit-feed", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self.stopping = True
        self.queue.close()
        self.queue.take()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(JOIN_SECONDS)

    @property
    def is_empty(self) -> bool:
        return not self.queue.items

    @abstractmethod
    def describe(self) -> tuple[dict[str, Any], list[str]]:
        """The source's metadata and warnings, for the next part."""

    @abstractmethod
    def _read(self) -> None:
        """Queue samples until the source ends or `stopping` is set."""

    def _run(self) -> None:
        try:
            self._read()
        except BaseException as error:  # raised again in the caller's thread
            self.error = error
        self.ended = True
        self.news.set()


class FileFeed(Feed):
    """Reads the same samples as `encode`. It drops none: reading blocks while the queue is full."""

    def __init__(self, pipeline: Pipeline, source: Source, settings: Settings) -> None:
        super().__init__(pipeline, source, settings, _READ_AHEAD)
        self._metadata: dict[str, Any] = {}
        self._warnings: list[str] = []

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        return self._metadata, list(self._warnings)

    def _read(self) -> None:
        source_file = describe_source_file(self._source)
        with self._pipeline.open_video(self._source, self._settings) as video:
            self.without_motion = why_no_motion(video.has_motion, video.codec, self._settings)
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
