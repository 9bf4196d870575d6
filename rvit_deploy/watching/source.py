"""Watches one camera or file: from its stream's rows to events, snapshots and segments."""

import json
import re
import secrets
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from rvit_deploy.batch import Found
from rvit_deploy.errors import OutputError, VideoError
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import Detector, Occurrence, Reason, Rule
from rvit_deploy.live import Stream, into_segments, parts_and_outages, segment_paths, take_stills
from rvit_deploy.utils import staged_file, utc_text
from rvit_deploy.video import Still, is_url

_NAME_BYTES = 150  # leaves room for the rest of a file's name
# What some system forbids in a name, and a first dot, which would hide a segment from `search`.
_UNFIT_FOR_A_NAME = re.compile(r'[\0-\x1f<>:"\\|?*]|^\.')


@dataclass(frozen=True, kw_only=True)
class Event:
    """The start or the end of one occurrence of a query.

    Attributes:
        event: `start` or `end`. Every start is followed by one end.
        query: The sentence, or the picture's file name.
        video: The source, without a URL's secrets.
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


@dataclass(frozen=True, kw_only=True)
class Task:
    """What every source of a run shares."""

    queries: list[Query]
    rule: Rule
    snapshots: Path | None
    output: Path | None
    segment_seconds: float


class WatchedSource:
    """`video` names the source in events and segments, and `found.name` begins the names of its files."""

    def __init__(
        self, new_stream: Callable[[], Stream], task: Task, *, video: str, found: Found, live: bool
    ) -> None:
        self._new_stream, self.live, self._task, self._video = new_stream, live, task, video
        self.stream = new_stream()  # which checks its options
        self.is_camera, self.has_rows = live and is_url(found.source), False
        name = found.name.name.encode(errors="ignore")[:_NAME_BYTES].decode(errors="ignore")
        self._file_name = found.name.parent / (_UNFIT_FOR_A_NAME.sub("_", name) or "video")
        self._offset_seconds = 0.0
        self._began: float | None = None  # the Unix time of a live source's first frame
        self._ids: dict[int, str] = {}  # of each query's open occurrence

    def renew(self) -> None:
        """Prepare for another `run`, after one that failed."""
        self.stream = self._new_stream()

    def run(self, on_event: Callable[[Event], object], on_error: Callable[[OutputError], object]) -> None:
        """Read until the stream ends. A failed write goes to `on_error`, and stops no alert."""
        task = self._task
        with self.stream, closing(self._parts(lambda each: on_event(self._event(each, on_error)))) as parts:
            if task.output is None:
                for _ in parts:
                    pass
                return
            paths = segment_paths(task.output / f"{self._file_name}.npz")
            for segment, path in zip(into_segments(parts, task.segment_seconds), paths, strict=False):
                try:
                    replace(segment, metadata=segment.metadata | {"source": self._video}).save(path)
                except OutputError as error:
                    on_error(error)

    def _parts(self, report: Callable[[Occurrence[Still]], object]) -> Generator[Features | None, None, None]:
        """The stream's parts and outages, each after its events have been reported."""
        detector = Detector[Still](self._task.queries, self._task.rule)

        def end_all(reason: Reason) -> None:
            for occurrence in detector.end_all(reason):
                report(occurrence)

        try:
            for part in parts_and_outages(self.stream):
                if part is None:
                    end_all("outage")
                else:
                    self.has_rows = True
                    self._read_clock(part)
                    stills = take_stills(self.stream, len(part)) if self._task.snapshots else None
                    for occurrence in detector.add(part, stills):
                        report(occurrence)
                yield part
        except VideoError:
            end_all("outage")
            raise
        finally:
            end_all("stopped")

    def _read_clock(self, part: Features) -> None:
        self._offset_seconds = float(part.metadata["video"].get("offset_seconds", 0))
        if began := part.metadata.get("start_utc"):
            self._began = datetime.fromisoformat(began).timestamp()

    def _event(self, occurrence: Occurrence[Still], on_error: Callable[[OutputError], object]) -> Event:
        start, end = occurrence.start_seconds, occurrence.end_seconds
        if end is None:
            self._ids[occurrence.query] = secrets.token_hex(8)
        event = Event(
            event="start" if end is None else "end",
            query=self._task.queries[occurrence.query].text,
            video=self._video,
            start_seconds=round(start + self._offset_seconds, 6),
            end_seconds=None if end is None else round(end + self._offset_seconds, 6),
            confidence=occurrence.confidence,
            start_utc=self._utc(start),
            end_utc=self._utc(end),
            reason=occurrence.reason,
            id=self._ids[occurrence.query],
            snapshot=None,
        )
        if self._task.snapshots and occurrence.frame:
            when = f"{event.start_seconds:09.2f}s"
            if self._began is not None:
                when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._began + start))
            path = self._task.snapshots / f"{self._file_name}.{when}.{event.id}.jpg"
            try:
                with staged_file(path) as file:
                    occurrence.frame.write_jpeg(file)
                return replace(event, snapshot=str(path))
            except OutputError as error:
                on_error(error)
        return event

    def _utc(self, seconds: float | None) -> str | None:
        return None if self._began is None or seconds is None else utc_text(self._began + seconds)
