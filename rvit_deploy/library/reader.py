"""Reads a library: its videos, and the hits of a search with the present paths of their files."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from rvit_deploy.errors import FeaturesError, OptionError
from rvit_deploy.features import Query
from rvit_deploy.grounding import (
    Answer,
    Moment,
    PresetName,
    Ranked,
    answer,
    check_min_confidence,
    compare_pieces,
    find_preset,
)
from rvit_deploy.library.catalog import Catalog
from rvit_deploy.library.database import CATALOG
from rvit_deploy.library.filters import EVERYTHING, Filter
from rvit_deploy.library.layout import LibraryFolder, check_marker
from rvit_deploy.library.rebuilding import build_catalog
from rvit_deploy.library.records import Entry
from rvit_deploy.library.retrieval import Match, Retrieval
from rvit_deploy.utils import Floats, check_count
from rvit_deploy.video import describe_source_file


@dataclass(frozen=True, kw_only=True)
class Hit(Moment):
    """A moment of a library's video. Its `video` is the file's present path.

    Attributes:
        video_id: Names the video in the library, wherever its file lies.
        missing: Whether an indexed file is gone or has changed. Then `video` is where it was last seen.
        name: `video` within the folder that was indexed, which reveals no path of this machine.
        tags: The video's tags.
        recorded_utc: When it was recorded, in ISO 8601, if that is known.
        video_stream: Which film of a file that has several. None is the first.
    """

    video_id: str
    missing: bool
    name: str
    tags: dict[str, str] = field(hash=False)
    recorded_utc: str | None
    video_stream: int | None = None


@dataclass(frozen=True, kw_only=True)
class LibraryVideo:
    """A video of a library, or a segment of a camera's recording.

    Attributes:
        video_id, video, missing, name, tags, recorded_utc, video_stream: As in a `Hit`.
        playable: Whether `video` is a file that is there. A camera or a URL has none.
        start_seconds, end_seconds: The encoded span, as a player shows it.
        start_utc: When the span begins, in ISO 8601, if the video is a camera's.
    """

    video_id: str
    video: str
    missing: bool
    playable: bool
    start_seconds: float
    end_seconds: float
    start_utc: str | None
    name: str
    tags: dict[str, str] = field(hash=False)
    recorded_utc: str | None
    video_stream: int | None


@dataclass(frozen=True)
class Footage:
    """The file that a moment is in. `offset_seconds` is what the moment's times add to its features'."""

    path: Path
    video_stream: int | None
    offset_seconds: float
    fps: float  # of its features


@dataclass
class LibraryReader(LibraryFolder):
    """The command line and the service use it directly, since they need more than `Library` shows."""

    exact: bool = False  # whether every feature is read
    on_error: Callable[[Exception], object] | None = None  # takes a damaged file's error, or it is raised
    where: Filter = EVERYTHING  # for `answers`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_current, self._lock = False, threading.Lock()
        self._upgraded: tuple[Catalog, TemporaryDirectory[str]] | None = None

    @property
    def catalog(self) -> Catalog:
        """Reading changes nothing, so a library of format 1 has one elsewhere until it is updated."""
        with self._lock:
            if self._is_current or (version := self._catalog.database.version) is None:
                return self._catalog
            if version:
                self._is_current, self._upgraded = True, None
                return self._catalog
            if not self._upgraded:
                folder = TemporaryDirectory(prefix="rvit-")
                self._upgraded = build_catalog(LibraryFolder(self.folder), Path(folder.name, CATALOG)), folder
            return self._upgraded[0]

    def matches(
        self,
        queries: Sequence[Query],
        *,
        top: int | None,
        preset: PresetName | None = None,
        min_confidence: float | None = None,
        offset: int = 0,
        where: Filter = EVERYTHING,
        exact: bool = False,
        unreadable: Callable[[Entry, FeaturesError], object] | None = None,
        checkpoint: Callable[[], object] = bool,
    ) -> list[list[Match]]:
        """Each query's matches among the videos that pass `where`, best first, less the first `offset`."""
        for query in queries:
            if not isinstance(query, Query):
                raise OptionError("A search of a library needs a Query, whose fingerprint it compares.")
            check_marker(self.folder, query.fingerprint)
        offset = check_count("offset", offset, 0)
        most = min(offset + (sys.maxsize if top is None else check_count("top", top)), sys.maxsize)
        least = 0 if min_confidence is None else check_min_confidence(min_confidence, queries)
        retrieval = Retrieval(self, find_preset(preset), most, least, unreadable or self._report, checkpoint)
        return [found[offset:] for found in retrieval.run(queries, where, exact or self.exact)]

    def describe(self, entry: Entry, where: Filter = EVERYTHING) -> LibraryVideo:
        """Of several copies, it names one in the filter's folder."""
        places = self.catalog.places
        found = places.locate(
            entry.place, places.prefixes(where.folder, where.names_only) if where.folder else {}
        )
        path, name = found or (entry.path, entry.name)
        return LibraryVideo(
            video_id=entry.id,
            video=str(path),
            missing=entry.from_file and not entry.added and not found,
            playable=bool(found),
            start_seconds=entry.start_seconds,
            end_seconds=entry.end_seconds,
            start_utc=entry.start_utc,
            name=name,
            tags=entry.tags,
            recorded_utc=entry.recorded_utc,
            video_stream=entry.video_stream,
        )

    def hit(self, match: Match, where: Filter = EVERYTHING) -> Hit:
        video = self.describe(match.entry, where)
        shared = "video", "video_id", "missing", "name", "tags", "recorded_utc", "video_stream"
        return Hit(**asdict(match.moment) | {name: getattr(video, name) for name in shared})

    def answers(self, queries: Sequence[Query], rule: Ranked) -> list[Answer]:
        """As `matches`, with each moment as a `Hit`."""
        found = self.matches(queries, **rule, where=self.where)
        return [
            Answer(query=query, moments=[self.hit(match, self.where) for match in matches], videos=[])
            for query, matches in zip(queries, found, strict=True)
        ]

    def with_curves(self, answers: list[Answer], rule: Ranked) -> list[Answer]:
        """The same answers for a plot, which compares each of their videos with every query."""
        queries, videos = [each.query for each in answers], []
        entries = filter(None, (self._entry_of(hit) for each in answers for hit in each.moments))
        for entry in {entry.key: entry for entry in entries}.values():
            path = (footage := self.footage_of(entry)) and footage.path
            name, place = str(path or entry.path), {"source_file": path and describe_source_file(path)}
            compared = compare_pieces(self.pieces(entry), queries)
            videos.append([replace(each, video=name, metadata=each.metadata | place) for each in compared])
        if not videos:
            raise FeaturesError("Nothing was found, so there is nothing to plot.")
        return answer(videos, queries, curves=True, **rule)

    def footage(self, hit: Moment) -> Footage | None:
        entry = self._entry_of(hit)
        return self.footage_of(entry) if entry else None

    def footage_of(self, entry: Entry) -> Footage | None:
        found = self.catalog.places.locate(entry.place)
        return Footage(found[0], entry.video_stream, entry.offset_seconds, entry.fps) if found else None

    def row_at(self, entry: Entry, seconds: float) -> Floats:
        """The feature of the sampled frame that is nearest to a player's time."""
        nearest: list[tuple[float, Floats]] = []
        for piece in self.pieces(entry):
            distances = abs(piece.times_seconds + entry.offset_seconds - seconds)
            nearest.append((distances.min(), piece.features[distances.argmin()].copy()))
        return min(nearest, key=lambda each: each[0])[1]

    def _entry_of(self, hit: Moment) -> Entry | None:
        return self.catalog.by_id(cast(Hit, hit).video_id, cast(Hit, hit).video_stream)

    def _report(self, entry: Entry, error: FeaturesError) -> None:
        if self.on_error is None:
            raise error
        self.on_error(error)
