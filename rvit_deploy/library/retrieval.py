"""A search of a library, in three steps that each cost more and see less.

The index gives the spans that may match. Their rows are grounded, which gives each of their videos about the
merit of its best moment. Then the best videos are grounded whole, until none is left that could rank. So the
index only chooses which videos to read, and every moment is exactly that of a search of all features.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.features import Features, Query, read_pieces
from rvit_deploy.grounding import Curve, Moment, Preset, Ranking, Similarity, compare, compare_pieces, merit
from rvit_deploy.library.catalog import Catalog, Entry
from rvit_deploy.library.layout import features_path
from rvit_deploy.library.vector_index import Probe, VectorIndex
from rvit_deploy.utils import Array, Indices, read_header

_LEAST_SPANS, _SPANS_A_MOMENT = 100, 8
_LARGEST_TOP = 2000  # for more, the candidates would take more memory and time than reading everything
_VIDEOS_AT_ONCE = 16
_ROUNDING = 1e-5
Excerpt: TypeAlias = tuple[Array, Indices]  # rows, and their numbers
# More than half of any grounding rule's smoothing window, so that a span's rows score as in the whole video.
_CONTEXT_SECONDS, _CONTEXT_ROWS = 2.5, 8
# A zip's first member: its compression, and the lengths of its name and of what follows that.
_LOCAL_HEADER = struct.Struct("<8xH16x2H")


@dataclass(frozen=True)
class Match:
    moment: Moment
    entry: Entry
    similarity: Similarity


@dataclass(frozen=True, kw_only=True)
class Retrieval:
    """`unreadable` is given each damaged entry and its error. `checkpoint` may raise, to end the search."""

    folder: Path
    catalog: Catalog
    index: VectorIndex
    preset: Preset | None
    top: int
    min_confidence: float
    unreadable: Callable[[Entry, FeaturesError], object]
    checkpoint: Callable[[], object]

    def run(self, queries: Sequence[Query], *, exact: bool) -> list[list[Match]]:
        """Each query's matches, best first."""
        exact |= self.top > _LARGEST_TOP
        # Listed before the index is opened, so that a video which enters the index meanwhile is in one.
        whole = self.catalog.entries() if exact else self.catalog.with_index(False)
        found: list[list[Match]] = [[] for _ in queries]
        for entry in whole:
            self._ground(entry, queries, found)
        if not exact and self.index.exists:
            for query, matches in zip(queries, found, strict=True):
                done = {entry.key for entry in whole}
                while self._round(query, matches, done):
                    pass
        return found

    def _round(self, query: Query, matches: list[Match], done: set[int]) -> bool:
        """Ground the index's candidates. True if all could rank, as when a few videos fill its answer."""
        count = max(_LEAST_SPANS, _SPANS_A_MOMENT * self.top)
        nearest = self.index.nearest(Probe(query, by_score=self.preset is not None), count, done)
        spans = defaultdict(list)
        for key, first, after in nearest:
            spans[key].append((first, after))
        entries = self.catalog.by_keys(spans)
        hopes = self._hopes(entries, spans, query)
        for entry in sorted(entries, key=lambda entry: -hopes[entry.key]):
            if hopes[entry.key] + _ROUNDING < self._to_reach(matches):
                return False
            self._ground(entry, [query], [matches])
        done.update(spans)
        # Videos that tie, as copies of one scene do, would otherwise be read to the last.
        full = (
            len(matches) == self.top and min(hopes.values(), default=1) < self._to_reach(matches) + _ROUNDING
        )
        return len(nearest) == count and not full

    def _hopes(
        self, entries: list[Entry], spans: Mapping[int, list[tuple[int, int]]], query: Query
    ) -> dict[int, float]:
        """By key, the best merit among each video's spans."""
        hopes = dict.fromkeys((entry.key for entry in entries), 1.0)
        if self.preset:  # it does not smooth a video as short as its window, which joining would hide
            window = self.preset.window + 1
            entries = [
                each for each in entries if (each.end_seconds - each.start_seconds) * each.fps > window
            ]
        for fps in {entry.fps for entry in entries}:
            alike = [entry for entry in entries if entry.fps == fps]
            for first in range(0, len(alike), _VIDEOS_AT_ONCE):
                self.checkpoint()
                some = alike[first : first + _VIDEOS_AT_ONCE]
                with suppress(FeaturesError):  # reading these whole tells which is damaged, and how
                    excerpts = [
                        read_excerpt(features_path(self.folder, each.id), spans[each.key], fps)
                        for each in some
                    ]
                    joined, firsts = join_excerpts(excerpts, query.fingerprint, fps)
                    best = np.maximum.reduceat(Curve(compare(joined, query), self.preset).values, firsts)
                    hopes.update(zip((each.key for each in some), best.tolist(), strict=True))
        return hopes

    def _to_reach(self, matches: list[Match]) -> float:
        if len(matches) == self.top:
            return merit(matches[-1].moment, self.preset)
        return self.min_confidence if self.min_confidence and self.preset is None else -1

    def _ground(self, entry: Entry, queries: Sequence[Query], found: list[list[Match]]) -> None:
        self.checkpoint()
        try:
            similarities = compare_pieces(
                read_pieces(features_path(self.folder, entry.id), Features), queries
            )
        except FeaturesError as error:
            if self.catalog.by_id(entry.id):  # or else it has just been pruned
                self.unreadable(entry, error)
            return
        for similarity, matches in zip(similarities, found, strict=True):
            if any(match.entry.id == entry.id for match in matches):  # it has just been encoded again
                continue
            ranking = Ranking(self.preset, self.top, self.min_confidence)
            ranking.add(similarity)
            matches += (Match(moment, entry, similarity) for moment in ranking.best())
            matches.sort(key=lambda match: (-merit(match.moment, self.preset), match.entry.key))
            del matches[self.top :]


def read_excerpt(path: Path, spans: Iterable[tuple[int, int]], fps: float) -> Excerpt:
    """The rows of these spans and around them. No checksum is compared, so they only choose what to read."""
    context = max(int(_CONTEXT_SECONDS * fps) + 1, _CONTEXT_ROWS)
    try:
        with path.open("rb", buffering=0) as stream:
            compression, name_bytes, more_bytes = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
            if compression or stream.read(name_bytes + more_bytes)[:name_bytes] != b"features.npy":
                raise ValueError("it does not begin with uncompressed features")
            np.lib.format.read_magic(stream)
            (count, size), _, dtype = read_header(stream)
            wanted, origin, data = np.zeros(count, bool), stream.tell(), bytearray()
            for first, after in spans:
                wanted[max(first - context, 0) : after + context] = True
            runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
            for first_byte, after_byte in (runs * size * dtype.itemsize).tolist():
                stream.seek(origin + first_byte)
                data += stream.read(after_byte - first_byte)
        rows = np.frombuffer(data, dtype).reshape(-1, size)
        if not 0 < len(rows) == wanted.sum():
            raise ValueError("it lacks rows that the index lists")
    except (OSError, ValueError, struct.error) as error:
        raise FeaturesError(f"Cannot read {path}: {error}.") from error
    return rows, np.flatnonzero(wanted)


def join_excerpts(excerpts: Sequence[Excerpt], fingerprint: str, fps: float) -> tuple[Features, Indices]:
    """One video with a gap after each excerpt, which is quicker to score, and the row where each begins."""
    origins = np.cumsum([0, *(numbers[-1] + 3 for _, numbers in excerpts)])
    numbers = np.concatenate(
        [numbers + origin for (_, numbers), origin in zip(excerpts, origins, strict=False)]
    )
    joined = Features(
        features=np.concatenate([rows for rows, _ in excerpts]),
        times_seconds=numbers / fps,
        kinds=np.full(len(numbers), "I"),
        metadata={"fingerprint": fingerprint, "settings": {"fps": fps}},
    )
    return joined, np.searchsorted(numbers, origins[:-1])
