"""Reads a library: its videos, and the hits of a search with the present paths of their files."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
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
from rvit_deploy.library.catalog import Entry
from rvit_deploy.library.layout import LibraryFolder, check_marker
from rvit_deploy.library.retrieval import Match, Retrieval
from rvit_deploy.utils import Floats, check_count
from rvit_deploy.video import describe_source_file


@dataclass(frozen=True, kw_only=True)
class Hit(Moment):
    """A moment of a library's video. Its `video` is the file's present path.

    Attributes:
        video_id: Names the video in the library, wherever its file lies.
        missing: Whether the file is gone or has changed. Then `video` is where it was last seen.
    """

    video_id: str
    missing: bool


@dataclass(frozen=True, kw_only=True)
class LibraryVideo:
    """A video of a library, or a segment of a camera's recording.

    Attributes:
        video_id, video, missing: As in a `Hit`.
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

    def matches(
        self,
        queries: Sequence[Query],
        *,
        top: int | None,
        preset: PresetName | None = None,
        min_confidence: float | None = None,
        exact: bool = False,
        unreadable: Callable[[Entry, FeaturesError], object] | None = None,
        checkpoint: Callable[[], object] = bool,
    ) -> list[list[Match]]:
        """Each query's matches, best first."""
        for query in queries:
            if not isinstance(query, Query):
                raise OptionError("A search of a library needs a Query, whose fingerprint it compares.")
            check_marker(self.folder, query.fingerprint)
        most = sys.maxsize if top is None else check_count("top", top)
        least = 0 if min_confidence is None else check_min_confidence(min_confidence, queries)
        retrieval = Retrieval(self, find_preset(preset), most, least, unreadable or self._report, checkpoint)
        return retrieval.run(queries, exact or self.exact)

    def describe(self, entry: Entry) -> LibraryVideo:
        path = self.catalog.locate(entry.digest)
        return LibraryVideo(
            video_id=entry.id,
            video=str(path or entry.name),
            missing=entry.from_file and path is None,
            playable=path is not None,
            start_seconds=entry.start_seconds,
            end_seconds=entry.end_seconds,
            start_utc=entry.start_utc,
        )

    def hit(self, match: Match) -> Hit:
        video = self.describe(match.entry)
        moment = replace(match.moment, video=video.video)
        return Hit(**asdict(moment), video_id=video.video_id, missing=video.missing)

    def answers(self, queries: Sequence[Query], rule: Ranked) -> list[Answer]:
        """As `matches`, with each moment as a `Hit`."""
        return [
            Answer(query=query, moments=list(map(self.hit, matches)), videos=[])
            for query, matches in zip(queries, self.matches(queries, **rule), strict=True)
        ]

    def with_curves(self, answers: list[Answer], rule: Ranked) -> list[Answer]:
        """The same answers for a plot, which compares each of their videos with every query."""
        queries, videos = [each.query for each in answers], []
        ids = dict.fromkeys(cast(Hit, hit).video_id for each in answers for hit in each.moments)
        for entry in filter(None, map(self.catalog.by_id, ids)):
            path = self.catalog.locate(entry.digest)
            name, place = str(path or entry.name), {"source_file": path and describe_source_file(path)}
            compared = compare_pieces(self.pieces(entry.id), queries)
            videos.append([replace(each, video=name, metadata=each.metadata | place) for each in compared])
        if not videos:
            raise FeaturesError("Nothing was found, so there is nothing to plot.")
        return answer(videos, queries, curves=True, **rule)

    def footage(self, hit: Moment) -> Footage | None:
        entry = self.catalog.by_id(cast(Hit, hit).video_id)
        return self.footage_of(entry) if entry else None

    def footage_of(self, entry: Entry) -> Footage | None:
        path = self.catalog.locate(entry.digest)
        return Footage(path, entry.video_stream, entry.offset_seconds, entry.fps) if path else None

    def row_at(self, entry: Entry, seconds: float) -> Floats:
        """The feature of the sampled frame that is nearest to a player's time."""
        nearest: list[tuple[float, Floats]] = []
        for piece in self.pieces(entry.id):
            distances = abs(piece.times_seconds + entry.offset_seconds - seconds)
            nearest.append((distances.min(), piece.features[distances.argmin()].copy()))
        return min(nearest, key=lambda each: each[0])[1]

    def _report(self, entry: Entry, error: FeaturesError) -> None:
        if self.on_error is None:
            raise error
        self.on_error(error)
