"""The LanceDB table of a library's spans of like rows. Its filters hold integer keys, and no user's text.

A row's match to a text divides a product by the root of the row's spread (see `Calibration`), which no dot
product gives. But near the level of a good hit, that is like taking away a multiple of the spread. So a
span's vector is its mean row with that multiple as one more dimension, and a query's is its direction and -1.
"""

import os
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.features import USUAL_DISTANCE, Bank, Features, Query, unrelated_distance
from rvit_deploy.utils import Array, Floats, Indices, require_extra

# A span ends where a row is this far from its first, as a share of the distance between unrelated pictures.
_DRIFT = 0.3
_LONGEST_SECONDS = 6
_LEVEL = 3
# Grounding lowers a brief match: by about this much, over the root of its seconds.
_PENALTY, _PENALISED_SECONDS = 0.4, 3
# Makes the added dimension vary about as much as the others, so that it adds little to quantisation's error.
_SCALE = 4
_ALIGNMENT = 8  # RaBitQ packs a vector's bits into bytes
_TABLE = "spans"
# Up to this many spans are compared one by one, beside those that are quantised.
MOST_UNQUANTISED = 10_000
# Sentences lie far from all pictures, so their nearest partitions do not hold their best matches. A search
# reads every partition, and orders several times its results exactly. With one bit a dimension, and not
# three, a hundredth of the best spans came 800th or later.
_PARTITIONS, _REFINE, _BITS = 64, 4, 3
_MOST_SMALL_FILES = 64
_KEEP_OLD_VERSIONS = timedelta(minutes=1)  # for the searches that are reading them


@dataclass(frozen=True)
class Spans:
    first: Indices
    after: Indices
    vectors: Array


def summarise(pieces: Iterable[Features], bank: Bank | None) -> Spans:
    """The spans of a video that comes in consecutive pieces."""
    least_cosine = 1 - _DRIFT * (unrelated_distance(bank.pictures) if bank else USUAL_DISTANCE)
    edges, vectors = [0], []
    for piece in pieces:
        rows, longest, firsts = piece.features, int(_LONGEST_SECONDS * piece.fps) + 1, [0]
        while (first := firsts[-1]) < len(rows):
            far = np.vecdot(rows[first + 1 : first + longest], rows[first]) < least_cosine
            firsts.append(first + 1 + int(far.argmax() if far.any() else len(far)))
        counts = np.diff(firsts)
        means = np.stack([rows[first : first + count].mean(0) for first, count in zip(firsts, counts)])  # noqa: B905
        extended = _extended(means)
        if bank:
            levels = _LEVEL + _PENALTY / np.sqrt(np.minimum(counts / piece.fps, _PENALISED_SECONDS))
            extended[:, -1] = _SCALE * levels * bank.measure(means)[0]
        vectors.append(extended.astype(np.float16))
        edges += (edges[-1] + np.cumsum(counts)).tolist()
    return Spans(np.array(edges[:-1]), np.array(edges[1:]), np.concatenate(vectors))


def _extended(rows: Floats) -> Floats:
    return np.pad(rows.astype(np.float32), ((0, 0), (0, _ALIGNMENT - rows.shape[1] % _ALIGNMENT)))


def require_index() -> None:
    require_extra("index", "lancedb", "filelock")


class VectorIndex:
    """Threads may search it while another process updates it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._database: Any = None

    @property
    def exists(self) -> bool:
        """A table has no version until its first write has finished."""
        return any((self._folder / f"{_TABLE}.lance" / "_versions").glob("*.manifest"))

    def nearest(
        self, query: Query, count: int, without: Collection[int], *, by_score: bool
    ) -> list[tuple[int, int, int]]:
        """The most promising spans, each as its video's key, its first row and the row after its last.

        With `by_score`, the cosine ranks and not the confidence.
        """
        calibration = None if by_score else query.calibration
        # A picture's calibration has no bank. It is the same for every row, so it changes no order.
        bank = calibration.bank if calibration else None
        direction = calibration.direction if calibration and bank else query.vector
        vector = _extended(direction[None] / np.linalg.norm(direction).clip(1e-6))[0]
        vector[-1] = -1 / _SCALE if bank else 0
        with self._open() as database:
            search = database.open_table(_TABLE).search(vector).distance_type("dot")
            search = search.nprobes(_PARTITIONS).limit(count * _REFINE)
            if without:
                search = search.where(f"NOT {_among(without)}", prefilter=True)
            found = search.select(["video", "first", "after", "vector", "_distance"]).to_arrow()
        values = found["vector"].combine_chunks().flatten().to_numpy()
        spans = values.reshape(-1, len(vector)).astype(np.float32)
        merits = np.vecdot(spans, vector)
        if calibration and bank:
            rows = spans[:, : len(direction)]
            measured = bank.measure(rows)
            merits = calibration.matches(rows, measured) - spans[:, -1] / _SCALE / measured[0]
        best = np.argsort(-merits, kind="stable")[:count]
        columns = (found[name].to_numpy()[best].tolist() for name in ("video", "first", "after"))
        return list(zip(*columns, strict=True))

    def keys(self) -> set[int]:
        if not self.exists:
            return set()
        with self._open() as database:
            found = database.open_table(_TABLE).search().select(["video"]).limit(None).to_arrow()
        return set(found["video"].unique().to_pylist())

    def add(self, videos: dict[int, Spans]) -> None:
        """All of them, or none."""
        import pyarrow as pa

        vectors = np.concatenate([spans.vectors for spans in videos.values()])
        columns = {
            "video": np.repeat(list(videos), [len(spans.first) for spans in videos.values()]),
            "first": np.concatenate([spans.first for spans in videos.values()]),
            "after": np.concatenate([spans.after for spans in videos.values()]),
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        }
        with self._open() as database:
            if self.exists:
                database.open_table(_TABLE).add(pa.table(columns))
            else:
                database.create_table(_TABLE, pa.table(columns), mode="overwrite")

    def remove(self, keys: Collection[int]) -> None:
        if keys:
            with self._open() as database:
                database.open_table(_TABLE).delete(_among(keys))

    def optimize(self) -> None:
        """Quantise the new spans and merge small files, once there are enough of either to slow a search."""
        if not self.exists:
            return
        with self._open() as database:
            from lancedb.index import IvfRq

            table = database.open_table(_TABLE)
            names = [index.name for index in table.list_indices()]
            waiting = table.index_stats(names[0]).num_unindexed_rows if names else table.count_rows()
            if waiting > MOST_UNQUANTISED and not names:
                partitions = min(_PARTITIONS, waiting // 256 + 1)
                kind = IvfRq(
                    distance_type="dot", num_partitions=partitions, num_bits=_BITS, max_iterations=10
                )
                table.create_index("vector", config=kind)
            elif waiting > MOST_UNQUANTISED or table.stats()["fragment_stats"]["num_fragments"] > (
                _MOST_SMALL_FILES + table.count_rows() // MOST_UNQUANTISED
            ):
                table.optimize(cleanup_older_than=_KEEP_OLD_VERSIONS)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """The connection is kept, since it caches the quantised vectors."""
        require_index()
        os.environ.setdefault("LANCEDB_LOG", "error")
        import lancedb

        try:
            with self._lock:
                if self._database is None:
                    self._database = lancedb.connect(self._folder.absolute())
            yield self._database
        except (OSError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise FeaturesError(
                f"Cannot use {self._folder}: {cause}\n"
                "If it is damaged, delete it. Running index builds it again."
            ) from error


def _among(keys: Collection[int]) -> str:
    return f"video IN ({', '.join(f'{key:d}' for key in keys)})"
