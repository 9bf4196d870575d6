"""The index: one vector of bytes for each span of like rows, in shards of a few megabytes.

Sentences lie far from all pictures, so no partition of the vectors holds a sentence's best matches, and a
search compares every span that its filter passes. A video's spans lie in one shard, which is rewritten to add
or to remove them. So a change costs the same in a library of any size, and leaves no old version.
"""

import os
import sys
import threading
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.features import USUAL_DISTANCE, Bank, Features, Query
from rvit_deploy.utils import Array, Floats, read_header, require_extra, staged_file

SHARD_BYTES = 8 << 20  # a shard takes videos until it is this large
# A span ends where a row is this far from its first, as a share of the distance between unrelated pictures.
_DRIFT = 0.3
_LONGEST_SECONDS = 6
# Grounding lowers a brief match: by about this much, over the root of its seconds.
_PENALTY, _PENALISED_SECONDS = 0.4, 3
_REFINE = 4  # this many times the spans that are asked for are also compared with blank frames
_ROWS_AT_ONCE = 256  # which stay in the processor's cache
_FIELDS = [("video", "<i8"), ("first", "<i4"), ("after", "<i4"), ("penalty", "<f4"), ("scale", "<f4")]


def summarise(key: int, pieces: Iterable[Features]) -> Array:
    """The spans of a video that comes in consecutive pieces."""
    done, parts = 0, []
    for piece in pieces:
        rows, longest, firsts = piece.features, int(_LONGEST_SECONDS * piece.fps) + 1, [0]
        while (first := firsts[-1]) < len(rows):
            far = np.vecdot(rows[first + 1 : first + longest], rows[first]) < 1 - _DRIFT * USUAL_DISTANCE
            firsts.append(first + 1 + int(far.argmax() if far.any() else len(far)))
        edges, counts = done + np.array(firsts), np.diff(firsts)
        means = np.stack([rows[first : first + count].mean(0) for first, count in zip(firsts, counts)])  # noqa: B905
        spans = np.zeros(len(means), [*_FIELDS, ("code", "i1", rows.shape[1:])])
        spans["video"], spans["first"], spans["after"] = key, edges[:-1], edges[1:]
        spans["penalty"] = _PENALTY / np.sqrt(np.minimum(counts / piece.fps, _PENALISED_SECONDS))
        spans["scale"] = abs(means).max(1) / 127
        spans["code"] = np.round(means / spans["scale"][:, None])
        parts.append(spans)
        done += len(rows)
    return np.concatenate(parts)


def require_index() -> None:
    require_extra("index", "filelock")


@dataclass
class _Summary:
    """What a process keeps of a shard: a few numbers for each span. `spreads` fill as searches need them."""

    stamp: object
    keys: set[int]
    videos: Array
    scales: Floats
    penalties: Floats
    spreads: dict[bytes, Floats] = field(default_factory=dict)


class VectorIndex:
    """Threads may search it while another process updates it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._summaries = folder, dict[int, _Summary]()

    def sizes(self) -> dict[int, int]:
        """Each shard's, in bytes."""
        return {
            int(path.stem): path.stat().st_size for path in self.folder.glob("*.npy") if path.stem.isdecimal()
        }

    def keys(self, shard: int) -> set[int]:
        """Empty, if it is missing or damaged."""
        with suppress(FeaturesError):
            return self._open(shard)[1].keys
        return set()

    def rewrite(self, shard: int, without: Collection[int], more: Iterable[Array] = ()) -> bool:
        """All of it or nothing. Returns whether the shard's other spans could be kept."""
        parts, kept = list(more), False
        with suppress(FeaturesError):
            old = self._open(shard)[0]
            parts, kept = [old[~np.isin(old["video"], list(without))], *parts], True
        if not sum(map(len, parts)):
            self._path(shard).unlink(missing_ok=True)
            return kept
        spans = np.concatenate(parts)
        with staged_file(self._path(shard)) as stream:  # np.save would hide the cause of a failed write
            np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(spans))
            stream.write(spans.view(np.uint8).data)
        return kept

    def nearest(
        self, query: Query, count: int, keys: Mapping[int, set[int]], pool: Executor, *, by_score: bool
    ) -> tuple[list[tuple[int, int, int]], list[int]]:
        """The most promising spans of the videos with these keys, which are given by shard.

        Each is its video's key, its first row and the row after its last. With `by_score`, the cosine ranks
        and not the confidence. Also returns the keys that the index lacks.
        """
        calibration = None if by_score else query.calibration
        # A picture's calibration has no bank. It is the same for every row, so it changes no order.
        bank = calibration.bank if calibration else None
        direction = (calibration.direction if calibration and bank else query.vector).astype(np.float32)
        found, lacking, most = list[tuple[Array, Floats]](), list[int](), count * _REFINE
        lock, least = threading.Lock(), -np.inf

        def search(shard: int) -> None:
            nonlocal least
            try:
                spans, summary = self._open(shard)
            except FeaturesError:
                spans = None
            if spans is None or spans["code"].shape[1:] != direction.shape:
                return lacking.extend(keys[shard])
            lacking.extend(keys[shard] - summary.keys)
            rows = np.flatnonzero(np.isin(summary.videos, list(keys[shard])))
            merits = _products(spans["code"], rows, direction) * summary.scales[rows]
            if calibration and bank:
                spreads = _spreads(spans, summary, rows, bank)
                merits = calibration.match_of(merits, spreads) - summary.penalties[rows]
            best = _best(merits, most)
            best = best[merits[best] >= least]  # copying the others would take as long as comparing them
            with lock:
                found.append((spans[rows[best]], merits[best]))
                if len(so_far := np.concatenate([each for _, each in found])) >= most:
                    least = so_far[_best(so_far, most)].min()
            return None

        list(pool.map(search, [shard for shard in keys if keys[shard]]))
        if not (parts := [spans[merits >= least] for spans, merits in found if len(spans)]):
            return [], lacking
        spans = np.concatenate(parts)
        rows = _rows(spans)
        merits = (
            calibration.matches(rows) - spans["penalty"]
            if calibration and bank
            else np.vecdot(rows, direction)
        )
        best = spans[np.lexsort((spans["first"], spans["video"], -merits))[:count]]
        return best[["video", "first", "after"]].tolist(), lacking

    def _path(self, shard: int) -> Path:
        return self.folder / f"{shard:05}.npy"

    def _open(self, shard: int) -> tuple[Array, _Summary]:
        """It is mapped for one use only, so that no process holds on to what has been removed."""
        try:
            with self._path(shard).open("rb") as stream:
                status = os.fstat(stream.fileno())
                np.lib.format.read_magic(stream)
                shape, _, dtype = read_header(stream)
                if dtype.hasobject or dtype.descr[:-1] != _FIELDS:
                    raise ValueError("it holds no spans")
                if sys.platform == "win32":  # where a file that is mapped cannot be replaced
                    spans = np.fromfile(stream, dtype).reshape(shape)
                else:
                    spans = np.asarray(np.memmap(stream, dtype, "r", stream.tell(), shape))
        except Exception as error:  # NumPy's header parser has errors of its own
            raise FeaturesError(f"Cannot read {self._path(shard)}: {error}.") from error
        stamp = status.st_ino, status.st_ctime_ns, len(spans), spans[-1:].tobytes()
        if not (summary := self._summaries.get(shard)) or summary.stamp != stamp:
            videos, scales, penalties = (spans[name].copy() for name in ("video", "scale", "penalty"))
            summary = self._summaries[shard] = _Summary(
                stamp, set(np.unique(videos).tolist()), videos, scales, penalties
            )
        return spans, summary


def _products(codes: Array, rows: Array, direction: Floats) -> Floats:
    products, block = np.empty(len(rows), np.float32), np.empty((_ROWS_AT_ONCE, len(direction)), np.float32)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[first : first + _ROWS_AT_ONCE]
        in_a_row = some[-1] - some[0] < len(some)
        block[: len(some)] = codes[some[0] : some[-1] + 1] if in_a_row else codes[some]
        np.vecdot(block[: len(some)], direction, out=products[first : first + len(some)])
    return products


def _spreads(spans: Array, summary: _Summary, rows: Array, bank: Bank) -> Floats:
    """They depend on the bundle's calibration, which may be renewed, so the index does not store them."""
    name = bank.axes[0].tobytes()
    spreads = summary.spreads.setdefault(name, np.zeros(len(spans), np.float32))
    unknown = rows[spreads[rows] == 0]
    for first in range(0, len(unknown), _ROWS_AT_ONCE):
        some = unknown[first : first + _ROWS_AT_ONCE]
        spreads[some] = bank.measure(_rows(spans[some]))[0]
    return spreads[rows]


def _rows(spans: Array) -> Floats:
    return cast(Floats, spans["code"] * spans["scale"][:, None])


def _best(merits: Floats, count: int) -> Array:
    """With all that tie with the last, so that the choice among copies does not depend on `count`."""
    least = np.partition(merits, -count)[-count] if len(merits) > count else -np.inf
    return np.flatnonzero(merits >= least)
