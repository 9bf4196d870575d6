"""A search of a library, in three steps that each cost more and see less.

The index gives the spans that may match. Their rows are grounded, which gives each of their videos about the
merit of its best moment. Then the best videos are grounded whole, until none is left that could rank. So the
index only chooses which videos to read, and every moment is exactly that of a search of all features.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, TypeAlias

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import Curve, Moment, Preset, Ranking, Similarity, compare, compare_pieces, merit
from rvit_deploy.library.filters import Filter
from rvit_deploy.library.layout import LibraryFolder
from rvit_deploy.library.records import Entry
from rvit_deploy.utils import Array, Indices, logger, read_header, usable_cores

# Among many weak matches, a span's mean tells little of its moment's rank, so many spans are read.
_LEAST_SPANS, _SPANS_A_MOMENT = 1000, 8
_LARGEST_TOP = 2000  # for more, the candidates would take more memory and time than reading everything
_VIDEOS_AT_ONCE, _MOST_THREADS = 16, 4
_SLOW_SECONDS = 10 * 3600  # of video, to read without the index
_VIDEOS_A_ROUND = 2  # not the number of threads, on which no result may depend
_ROUNDING = 1e-5
_MOST_CATCH_UPS = 20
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


@dataclass
class Retrieval:
    """`unreadable` is given each damaged entry and its error. `checkpoint` may raise, to end the search."""

    library: LibraryFolder
    preset: Preset | None
    top: int
    min_confidence: float
    unreadable: Callable[[Entry, FeaturesError], object]
    checkpoint: Callable[[], object]

    def run(self, queries: Sequence[Query], where: Filter, exact: bool) -> list[list[Match]]:
        catalog, found = self.library.catalog, [list[Match]() for _ in queries]
        shards = catalog.shards(where)
        if exact or self.top > _LARGEST_TOP:
            whole, indexed = catalog.by_keys([key for keys in shards.values() for key in keys]), {}
        else:
            whole = self._unindexed(shards.get(None, []))
            indexed = {shard: set(keys) for shard, keys in shards.items() if shard is not None}
        self._threads = min(usable_cores(), _MOST_THREADS)
        with ThreadPoolExecutor(self._threads, "rvit-search") as self._pool:
            self._ground(whole, queries, found)
            for query, matches in zip(queries, found, strict=True):
                self._ground_candidates(query, matches, indexed)
            self._catch_up(max(map(max, shards.values()), default=0), where, queries, found)
        if self.preset:
            self.preset.warn_of_rates({match.entry.fps for matches in found for match in matches})
        return found

    def _catch_up(self, key: int, where: Filter, queries: Sequence[Query], found: list[list[Match]]) -> None:
        """Ground the entries after `key`, so that a video that was replaced meanwhile is not left out."""
        for _ in range(_MOST_CATCH_UPS):
            entries = self.library.catalog.newer(key, where)
            files = {entry.file for entry in entries}
            for matches in found:
                matches[:] = [match for match in matches if match.entry.file not in files]
            if self._ground(entries, queries, found):
                return
            key = max(entry.key for entry in entries)

    def _unindexed(self, keys: list[int]) -> list[Entry]:
        entries = self.library.catalog.by_keys(keys) if keys else []
        if sum(each.end_seconds - each.start_seconds for each in entries) > _SLOW_SECONDS:
            message = "The library's index lacks %d videos, so they are read whole. Run index to add them."
            logger.warning(message, len(entries))
        return entries

    def _ground_candidates(self, query: Query, matches: list[Match], left: dict[int, set[int]]) -> None:
        """The index is asked again while all could rank, as when a few videos fill its answer."""
        count = max(_LEAST_SPANS, _SPANS_A_MOMENT * self.top)
        while any(left.values()):
            nearest, lacking = self.library.index.nearest(
                query, count, left, self._pool, by_score=self.preset is not None
            )
            self._ground(self._unindexed(lacking), [query], [matches])
            spans = defaultdict(list)
            for key, first, after in nearest:
                spans[key].append((first, after))
            entries = self.library.catalog.by_keys(spans)
            estimates = self._estimates(entries, spans, query)
            entries.sort(key=lambda entry: -estimates[entry.key])
            for some in _batches(entries, _VIDEOS_A_ROUND):
                able = [each for each in some if estimates[each.key] + _ROUNDING >= self._threshold(matches)]
                self._ground(able, [query], [matches])
                if len(able) < len(some):
                    return
            done = {*spans, *lacking}
            left = {shard: keys - done for shard, keys in left.items()}
            # Videos that tie, as copies of one scene do, would otherwise be read to the last.
            ties = min(estimates.values(), default=1) < self._threshold(matches) + _ROUNDING
            if len(nearest) < count or (ties and len(matches) == self.top):
                return

    def _estimates(
        self, entries: list[Entry], spans: Mapping[int, list[tuple[int, int]]], query: Query
    ) -> dict[int, float]:
        """By key, the best merit among each video's spans."""
        estimates = dict.fromkeys((entry.key for entry in entries), 1.0)
        if self.preset:  # it does not smooth a video as short as its window, which joining would hide
            rows = self.preset.window + 1
            entries = [each for each in entries if (each.end_seconds - each.start_seconds) * each.fps > rows]

        def estimate(some: list[Entry]) -> Iterable[tuple[int, float]]:
            self.checkpoint()
            fps = some[0].fps
            try:
                excerpts = [
                    read_excerpt(self.library.open_features(each), spans[each.key], fps) for each in some
                ]
                joined, firsts = _join_excerpts(excerpts, query.fingerprint, fps)
            except FeaturesError:  # reading these whole tells which is damaged, and how
                return []
            best = np.maximum.reduceat(Curve(compare(joined, query), self.preset).values, firsts)
            return zip((each.key for each in some), best.tolist(), strict=True)

        alike = ([each for each in entries if each.fps == fps] for fps in {each.fps for each in entries})
        for part in self._pool.map(
            estimate, [some for group in alike for some in _batches(group, _VIDEOS_AT_ONCE)]
        ):
            estimates.update(part)
        return estimates

    def _threshold(self, matches: list[Match]) -> float:
        """The merit that a moment needs, to rank."""
        if len(matches) == self.top:
            return merit(matches[-1].moment, self.preset)
        return self.min_confidence if self.min_confidence and self.preset is None else -1

    def _ground(self, entries: list[Entry], queries: Sequence[Query], found: list[list[Match]]) -> bool:
        """Returns whether the catalog still listed each of them, once it had been read."""
        all_listed = True
        for some in _batches(entries, self._threads):
            self.checkpoint()
            results = list(self._pool.map(partial(self._matches_in, queries), some))
            listed = {entry.key for entry in self.library.catalog.by_keys([each.key for each in some])}
            for entry, result in zip(some, results, strict=True):
                if entry.key not in listed:  # it has just been removed or replaced
                    all_listed = False
                    continue
                if isinstance(result, FeaturesError):
                    self.unreadable(entry, result)
                    continue
                for more, matches in zip(result, found, strict=True):
                    matches += more
                    matches.sort(key=lambda match: (-merit(match.moment, self.preset), match.entry.key))
                    del matches[self.top :]
        return all_listed

    def _matches_in(self, queries: Sequence[Query], entry: Entry) -> list[list[Match]] | FeaturesError:
        try:
            similarities = compare_pieces(self.library.pieces(entry), queries)
        except FeaturesError as error:
            return error
        found = []
        for similarity in similarities:
            ranking = Ranking(self.preset, self.top, self.min_confidence)
            ranking.add(similarity)
            found.append([Match(moment, entry, similarity) for moment in ranking.best()])
        return found


def _batches(entries: list[Entry], size: int) -> list[list[Entry]]:
    return [entries[first : first + size] for first in range(0, len(entries), size)]


def read_excerpt(stream: BinaryIO, spans: Iterable[tuple[int, int]], fps: float) -> Excerpt:
    """The rows of these spans and around them. No checksum is compared, so they only choose what to read."""
    context = max(int(_CONTEXT_SECONDS * fps) + 1, _CONTEXT_ROWS)
    try:
        with stream:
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
        raise FeaturesError(f"Cannot read {stream.name}: {error}.") from error
    return rows, np.flatnonzero(wanted)


def _join_excerpts(excerpts: Sequence[Excerpt], fingerprint: str, fps: float) -> tuple[Features, Indices]:
    """One video with a gap after each excerpt, which is quicker to score, and the row where each begins."""
    origins = np.cumsum([0, *(numbers[-1] + 3 for _, numbers in excerpts)])
    numbers = np.concatenate([numbers + origins[at] for at, (_, numbers) in enumerate(excerpts)])
    joined = Features(
        features=np.concatenate([rows for rows, _ in excerpts]),
        times_seconds=numbers / fps,
        kinds=np.full(len(numbers), "I"),
        metadata={"fingerprint": fingerprint, "settings": {"fps": fps}},
    )
    return joined, np.searchsorted(numbers, origins[:-1])
