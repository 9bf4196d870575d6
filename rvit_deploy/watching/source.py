"""Watches one camera or file: from its stream's rows to events, snapshots and segments."""

import json
import re
import secrets
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from rvit_deploy.batch import STANDARD_INPUT, Found
from rvit_deploy.errors import OutputError, VideoError
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import Detector, Occurrence, Reason, Rule
from rvit_deploy.live import Stream, into_segments, parts_and_outages, segment_paths, take_stills
from rvit_deploy.utils import logger, staged_file, utc_text
from rvit_deploy.video import Source, Still, is_url

_NAME_BYTES = 150  # leaves room for the rest of a file's name
# What some system forbids in a name, and a first dot, which would hide a segment from `search`.
_UNFIT_FOR_A_NAME = re.compile(r'[\0-\x1f<>:"\\|?*]|^\.')


@dataclass(frozen=True, kw_only=True)
class Event:
    """The start or the end of one occurrence of a query.

    Attributes:
        event: `start` or `end`. Every start is followed by one end.
        query: The sentence, or the picture's file name.
        video: A file's path, or a camera's name. By default that is its host and a tag for its URL's path.
        start_seconds, end_seconds: For a file, as a player shows them. For a camera, from the run's first
            frame. A start has no `end_seconds` yet.
        confidence: From 0 to 1: the highest so far.
        start_utc, end_utc: The same times in ISO 8601, if the source is live.
        reason: Why it ended: `gone`, `outage`, `max_seconds`, or `stopped` at the end of the source or run.
        id: Random, and the same in a start and its end.
        snapshot: The path of the best frame so far, if snapshots are kept.
    """

    event: Literal["start", "end"]
    query: str
    video: str
    start_seconds: float
    end_seconds: float | None
    confidence: float
    start_utc: str | None
    end_utc: str | None
    reason: Reason | None
    id: str
    snapshot: str | None


def json_line(event: Event) -> str:
    return json.dumps(asdict(event))


@dataclass
class WatchedSource:
    """`video` names the source in events and segments, and `found.name` begins the names of its files."""

    video: str
    found: Found
    live: bool
    open_stream: Callable[[Source], Stream]
    queries: list[Query]
    rule: Rule
    snapshots: Path | None
    output: Path | None
    segment_seconds: float

    def __post_init__(self) -> None:
        self.renew()
        self.is_camera = self.live and is_url(self.found.source)
        self.has_rows = self.finished = False
        self.read_error: VideoError | None = None
        self.write_error: OutputError | None = None
        self.failed_writes = 0
        name = self.found.name.name.encode(errors="ignore")[:_NAME_BYTES].decode(errors="ignore")
        self._file_name = self.found.name.parent / (_UNFIT_FOR_A_NAME.sub("_", name) or "video")
        self._ids: dict[int, str] = {}  # of each query's open occurrence
        self._metadata: dict[str, Any] = {}  # of the latest part

    def renew(self) -> None:
        """Make the stream for the next `run`, which checks its options."""
        source = self.found.source
        self.stream = self.open_stream(sys.stdin.buffer if source == STANDARD_INPUT else source)

    @property
    def is_up(self) -> bool:
        return not self.finished and not self.read_error

    def run(self, publish: Callable[[Event], object]) -> bool:
        """Read until the stream ends. False if it ended with a `read_error`."""
        try:
            with self.stream, closing(self._parts(publish)) as parts:
                if self.output:
                    self._save_segments(parts, self.output)
                for _ in parts:
                    pass
        except VideoError as error:
            self.read_error = error
            return False
        return True

    def _save_segments(self, parts: Iterator[Features | None], folder: Path) -> None:
        paths = segment_paths(folder / f"{self._file_name}.npz")
        for segment, path in zip(into_segments(parts, self.segment_seconds), paths, strict=False):
            with self._writing():
                replace(segment, metadata=segment.metadata | {"source": self.video}).save(path)

    def _parts(self, publish: Callable[[Event], object]) -> Generator[Features | None, None, None]:
        """The stream's parts and outages, each after its events have been published."""
        detector = Detector[Still](self.queries, self.rule)

        def report(occurrences: Iterable[Occurrence[Still]]) -> None:
            for occurrence in occurrences:
                publish(self._event(occurrence))

        try:
            for part in parts_and_outages(self.stream):
                if part is None:
                    report(detector.end_all("outage"))
                else:
                    self.has_rows, self.read_error, self._metadata = True, None, part.metadata
                    stills = take_stills(self.stream, len(part)) if self.snapshots else None
                    report(detector.add(part, stills))
                yield part
        except VideoError:
            report(detector.end_all("outage"))
            raise
        finally:
            report(detector.end_all("stopped"))

    def _event(self, occurrence: Occurrence[Still]) -> Event:
        start, end = occurrence.start_seconds, occurrence.end_seconds
        offset_seconds = float(self._metadata["video"].get("offset_seconds", 0))
        if end is None:
            self._ids[occurrence.query] = secrets.token_hex(8)
        event = Event(
            event="start" if end is None else "end",
            query=self.queries[occurrence.query].text,
            video=self.video,
            start_seconds=round(start + offset_seconds, 6),
            end_seconds=None if end is None else round(end + offset_seconds, 6),
            confidence=occurrence.confidence,
            start_utc=self._utc(start),
            end_utc=self._utc(end),
            reason=occurrence.reason,
            id=self._ids[occurrence.query],
            snapshot=None,
        )
        if self.snapshots and occurrence.frame:
            when = f"{event.start_seconds:09.2f}s"
            if event.start_utc:
                when = f"{datetime.fromisoformat(event.start_utc):%Y%m%dT%H%M%SZ}"
            path = self.snapshots / f"{self._file_name}.{when}.{event.id}.jpg"
            with self._writing():
                with staged_file(path) as file:
                    occurrence.frame.write_jpeg(file)
                event = replace(event, snapshot=str(path))
        return event

    def _utc(self, seconds: float | None) -> str | None:
        began = self._metadata.get("start_utc")  # a live source's first frame
        if not began or seconds is None:
            return None
        return utc_text(datetime.fromisoformat(began).timestamp() + seconds)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write stops no alert."""
        try:
            yield
        except OutputError as error:
            self.failed_writes, self.write_error = self.failed_writes + 1, error
            logger.error("%s", error)
