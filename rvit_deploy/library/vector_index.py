"""The LanceDB table of a library's spans. Its filters hold only integer keys, never a user's text."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.library.spans import Probe, Spans
from rvit_deploy.utils import require_extra

_TABLE = "spans"
# Up to this many spans are compared one by one, beside those that are quantised.
MOST_UNQUANTISED = 10_000
# Sentences lie far from all pictures, so their nearest partitions do not hold their best matches. A search
# reads every partition, and orders several times its results exactly. With one bit a dimension, and not
# three, a hundredth of the best spans came 800th or later.
_PARTITIONS, _REFINE, _BITS = 64, 4, 3
_MOST_SMALL_FILES = 64
_KEEP_OLD_VERSIONS = timedelta(minutes=1)  # for the searches that are reading them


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

    def nearest(self, probe: Probe, count: int, without: Collection[int]) -> list[tuple[int, int, int]]:
        """The most promising spans, each as its video's key, its first row and the row after its last."""
        with self._open() as database:
            search = database.open_table(_TABLE).search(probe.vector).distance_type("dot")
            search = search.nprobes(_PARTITIONS).limit(count * _REFINE)
            if without:
                search = search.where(f"NOT {_among(without)}", prefilter=True)
            found = search.select(["video", "first", "after", "vector", "_distance"]).to_arrow()
        vectors = found["vector"].combine_chunks().flatten().to_numpy().reshape(-1, len(probe.vector))
        best = probe.order(vectors)[:count]
        return list(
            zip(*(found[name].to_numpy()[best].tolist() for name in ("video", "first", "after")), strict=True)
        )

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

    def tidy(self) -> None:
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
