"""Changes a library's feature files, catalog and index in step.

Each video takes three steps: its feature file, its entry in the catalog, and its spans in the index. Each is
atomic, and every update first completes what an earlier one left half done. A search reads the features of an
entry that is not yet in the index.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OutputError, VideoError
from rvit_deploy.features import Bank, Features
from rvit_deploy.library import layout
from rvit_deploy.library.vector_index import Spans, summarise
from rvit_deploy.utils import check_writable, clear_leftovers, utc_text
from rvit_deploy.video import recorded_path, source_name

_SPANS_A_WRITE, _SECONDS_A_WRITE = 50_000, 60
# In an imported file's metadata. Any other feature file of a library is named by its video's digest.
VIDEO_DIGEST = "video_digest"


class LibraryWriter(layout.LibraryFolder):
    """For one model's features. `accept` and `remove` must be called within `updating`."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        super().__init__(folder)
        self._manifest, self._bank = encoder.pipeline.manifest, Bank.of(encoder.pipeline.queries.stored)
        self._waiting, self._written = dict[int, Spans](), time.monotonic()

    @contextmanager
    def updating(self, on_damage: Callable[[FeaturesError], object]) -> Iterator[None]:
        """Lock and repair the library. At the end of the block, the index is brought up to date."""
        from filelock import FileLock, Timeout

        check_writable(self.folder)
        try:
            with FileLock(self.folder / layout.LOCK, blocking=False):
                self._recover(on_damage)
                yield
                self._write_spans()
                self._reconcile()
                self.index.optimize()
        except Timeout:
            raise OutputError(f"Another run of index is updating {self.folder}. Wait for it.") from None

    def accept(self, video_id: str) -> None:
        """Take in a feature file that has been written to `layout.STAGED`."""
        self._put_in_place(video_id)
        self._enter(video_id)
        self._write_spans_if_due()

    def remove(self, video_id: str) -> None:
        self.catalog.remove(video_id)
        self.features_path(video_id).unlink(missing_ok=True)

    def check_model(self, features: Features, path: Path) -> None:
        if features.fingerprint != self._manifest.fingerprint:
            model = features.metadata.get("model", "unnamed")
            raise FeaturesError(
                f"{source_name(path)} holds the features of another model ({model}) than the bundle's."
            )

    def _recover(self, on_damage: Callable[[FeaturesError], object]) -> None:
        """Make the catalog and the index agree with the feature files."""
        if not layout.is_library(self.folder):
            if video_id := min(self.stored_ids(), default=None):
                self.check_model(next(self.pieces(video_id)), self.features_path(video_id))
            layout.write_marker(self.folder, self._manifest.fingerprint, self._manifest.source)
        layout.check_marker(self.folder, self._manifest.fingerprint)
        clear_leftovers(self.folder / layout.STAGED)
        self.catalog.create()
        for video_id in self.stored_ids(layout.STAGED):
            self._put_in_place(video_id)
        stored = self.stored_ids()
        for video_id in {entry.id for entry in self.catalog.entries()} - stored:
            self.catalog.remove(video_id)
        self._reconcile()
        for video_id in sorted(stored - {entry.id for entry in self.catalog.with_index(True)}):
            try:
                self._enter(video_id)
            except FeaturesError as error:
                on_damage(FeaturesError(f"{error} Delete that file, and run index again."))
            self._write_spans_if_due()

    def _reconcile(self) -> None:
        held, wanted = self.index.keys(), {entry.key for entry in self.catalog.with_index(True)}
        self.index.remove(held - wanted)
        if wanted - held:
            self.catalog.mark(wanted - held, indexed=False)

    def _put_in_place(self, video_id: str) -> None:
        self.catalog.remove(video_id)
        self.features_path(video_id, layout.STAGED).replace(self.features_path(video_id))

    def _enter(self, video_id: str) -> None:
        """List a feature file in the catalog, if it is not there, and queue its spans for the index."""
        path, pieces = self.features_path(video_id), self.pieces(video_id)
        last = first = next(pieces)
        self.check_model(first, path)
        spans = summarise(((last := piece) for piece in chain([first], pieces)), self._bank)
        digest = first.metadata.get(VIDEO_DIGEST, video_id)
        video = recorded_path(first.metadata.get("source_file"))
        if digest and video and not self.catalog.locate(digest):  # as when the catalog is built again
            with suppress(VideoError):
                self.catalog.identify(Path(video))
        name = str(self.catalog.locate(digest) or video or first.source)
        self._waiting[self.catalog.add(video_id, digest, name, details_of(first, last, path))] = spans

    def _write_spans_if_due(self) -> None:
        waiting = sum(len(spans.first) for spans in self._waiting.values())
        if waiting >= _SPANS_A_WRITE or time.monotonic() - self._written > _SECONDS_A_WRITE:
            self._write_spans()

    def _write_spans(self) -> None:
        if self._waiting:
            self.index.add(self._waiting)
            self.catalog.mark(self._waiting, indexed=True)
        self._waiting, self._written = {}, time.monotonic()


def details_of(first: Features, last: Features, path: Path) -> dict[str, Any]:
    """The fields of an `Entry` that come from the first and last pieces of its features."""
    metadata, start = first.metadata, float(first.times_seconds[0])
    try:
        offset = float((metadata.get("video") or {}).get("offset_seconds", 0))
        began = metadata.get("start_utc")
        start_utc = utc_text(datetime.fromisoformat(began).timestamp() + start) if began else None
    except (AttributeError, TypeError, ValueError) as error:
        raise FeaturesError(f"Cannot read the times that {source_name(path)} records: {error}.") from error
    return {
        "fps": first.fps,
        "start_seconds": start + offset,
        "end_seconds": (first if "duration_seconds" in metadata else last).end_seconds + offset,
        "offset_seconds": offset,
        "start_utc": start_utc,
        "video_stream": metadata["settings"].get("video_stream"),
        "from_file": recorded_path(metadata.get("source_file")) is not None,
        "recipe": metadata.get("recipe"),
    }
