"""Changes a library's feature files, catalog and index in step.

A change takes effect in one transaction of the catalog. New features are staged before it, and readers find
them there. After it they are put in place and indexed, and what they replace is deleted. The catalog lists
what is left to do, so the next writer completes the work of one that was killed.
"""

import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rvit_deploy.batch import options_of, stamp_of
from rvit_deploy.errors import FeaturesError, OutputError, VideoError
from rvit_deploy.features import Features, read_pieces
from rvit_deploy.grounding import OtherModelError
from rvit_deploy.library import layout, vector_index
from rvit_deploy.library.database import VERSION
from rvit_deploy.library.rebuilding import build_catalog, enter
from rvit_deploy.library.records import RECORD, Entry, Record, entry_of, recording_time
from rvit_deploy.options import SCHEDULE_OPTIONS
from rvit_deploy.utils import Array, check_writable, clear_leftovers, logger
from rvit_deploy.video import source_name

# A library remembers how it encodes, but not which part of a video: that would cut later videos short.
_SCHEDULE = {"schedule", *SCHEDULE_OPTIONS}
_REMEMBERED = {"fps", "fit", *_SCHEDULE}
_NEW_CATALOG = ".catalog.new"
_FEW = 8  # videos that a change indexes, its own among them
_POLL_SECONDS, _QUIET_SECONDS = 0.01, 5


class LibraryWriter(layout.LibraryFolder):
    """Each public method waits for the library's lock, so threads and processes may all write."""

    def prepare(self, fingerprint: str, model: str) -> None:
        """Make the library, or check that it is of this model."""
        layout.check_fit_for_library(self.folder)
        with self._locked({"fingerprint": fingerprint, "model": model}):
            pass

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options that a caller gave, and for the rest those that the library remembers."""
        usual = layout.check_marker(self.folder).get("options", {})
        without = _SCHEDULE if given.keys() & _SCHEDULE else ()
        return {name: value for name, value in usual.items() if name not in without} | dict(given)

    def remember(self, recipe: Mapping[str, Any]) -> None:
        with self._locked():
            self._remember(recipe)

    def put(
        self, videos: Sequence[tuple[Record, Features]], *, index: bool = True, in_place_of: int | None = None
    ) -> None:
        """Add the films of one id, in place of all that it had. Without `index`, that is left for later.

        Nothing is done if the entry with the key `in_place_of` has been removed or replaced meanwhile.
        """
        with self._locked():
            if in_place_of and not self.catalog.by_keys([in_place_of]):
                return
            marker, entries = layout.check_marker(self.folder), []
            for record, features in videos:
                self.check_model(features, record.path)
                entries.append(replace(entry_of(record, features, features), staged=secrets.token_hex(8)))
            if "feature_size" not in marker:
                layout.write_marker(self.folder, marker | {"feature_size": features.features.shape[1]})
            try:
                for entry, (record, features) in zip(entries, videos, strict=True):
                    # An earlier release's features may name a URL with its secrets.
                    more = {RECORD: vars(record), "source": source_name(features.source)}
                    recorded = replace(features, metadata=features.metadata | more)
                    recorded.save(self.features_path(entry.staged or "", layout.STAGED))
                self.catalog.replace([record.id], entries)
            finally:
                self._settle()
            if "options" not in marker and entries[0].recipe:
                self._remember(entries[0].recipe)
            if index:
                self._index(self.catalog.waiting(_FEW))

    def update(self, record: Record, features: Features, key: int | None = None) -> None:
        """As `put`, but what was known of the video stays: its tags, its time, and its other films."""
        if old := self.catalog.by_record(record):
            tags, recorded = old.tags | record.tags, old.recorded_utc
            record = replace(old.record if old.added else record, tags=tags, recorded_utc=recorded)
        else:
            record = replace(record, recorded_utc=recording_time(features))
        films = [(record, features)]
        for each in self.catalog.tracks(record.id):
            if each.track != record.track:
                films.append((replace(each.record, tags=record.tags), next(self.pieces(each, None))))
        self.put(films, index=False, in_place_of=key or (old.key if old else None))

    def retag(self, entry: Entry | None, tags: dict[str, str]) -> None:
        if entry and entry.tags | tags != entry.tags:
            (features,) = self.pieces(entry, None)
            found = self.catalog.places.locate(entry.place)
            now = {"path": str(found[0]), "name": found[1]} if found else {}
            self.update(replace(entry.record, tags=tags, **now), features, entry.key)  # type: ignore[arg-type]

    def remove(self, video_ids: Sequence[str], *, unless_added: bool = False) -> list[Entry]:
        """Returns the first entry of each id that the library had."""
        with self._locked():
            entries = [each for each in map(self.catalog.by_id, video_ids) if each]
            entries = [each for each in entries if not (unless_added and each.added)]
            if entries:
                self.catalog.plan_sweep()
                self.catalog.replace(each.id for each in entries)
                self._settle()
            return entries

    def index_waiting(self) -> None:
        with self._locked():
            self._index(self.catalog.waiting())

    def repair(self) -> dict[str, FeaturesError]:
        """Make the catalog and the index agree with the feature files. Returns the unlisted, damaged ones."""
        with self._locked():
            damaged = {}
            for file in sorted(self.stored_files() - {entry.file for entry in self.catalog.entries()}):
                try:
                    enter(self, self.catalog, file)
                except FeaturesError as error:
                    damaged[file] = error
            shards = self.catalog.shards()
            for shard in (shards.keys() | self.index.sizes().keys()) - {None}:
                assert shard is not None
                held, wanted = self.index.keys(shard), set(shards.get(shard, ()))
                if held - wanted or not held:
                    self.index.rewrite(shard, held - wanted)
                if wanted - held:
                    self.catalog.update(wanted - held, indexed=False)
            self._index(self.catalog.waiting())
            return damaged

    def damage_of(self, entry: Entry) -> FeaturesError | None:
        """A feature file is read again only if it has changed since it was found whole."""
        stamp = self._stamp(entry)
        if not stamp or stamp != entry.stamp:
            try:
                for _ in self.pieces(entry):
                    pass
            except FeaturesError as error:
                return error
            self.catalog.update([entry.key], stamp=stamp)
        return None

    def check_model(self, features: Features, name: str) -> None:
        marker, size = layout.check_marker(self.folder), features.features.shape[1]
        if (features.fingerprint, size) != (marker["fingerprint"], marker.get("feature_size", size)):
            model = features.metadata.get("model", "unnamed")
            raise OtherModelError(f"{name} holds the features of another model ({model}) than the library's.")

    @contextmanager
    def turn(self, lock: str) -> Iterator[None]:
        vector_index.require_index()
        from filelock import FileLock, Timeout

        check_writable(self.folder)
        try:
            file = FileLock(self.folder / lock)
            try:
                held = file.acquire(_QUIET_SECONDS, poll_interval=_POLL_SECONDS)
            except Timeout:
                logger.info("Waiting for another update of %s.", self.folder)
                held = file.acquire(poll_interval=_POLL_SECONDS)
            with held:
                yield
        except OSError as error:
            if error.errno is None:
                raise
            raise OutputError(f"Cannot write {error.filename or self.folder}: {error.strerror}.") from error

    @contextmanager
    def _locked(self, new: dict[str, Any] | None = None) -> Iterator[None]:
        """With `new`, the marker of a library that may have to be made."""
        if not new:
            layout.check_marker(self.folder)
        with self.turn(layout.LOCK):
            is_new = new and not layout.is_library(self.folder)
            marker = (
                new if new and is_new else layout.check_marker(self.folder, (new or {}).get("fingerprint"))
            )
            if is_new and (file := min(self.stored_files(), default=None)):
                path = self.features_path(file)
                if next(read_pieces(path, rows=1)).fingerprint != marker["fingerprint"]:
                    raise OtherModelError(f"{path} holds the features of another model than the bundle's.")
            if marker.get("format_version") == 1:  # first, so that earlier releases keep out
                layout.write_marker(self.folder, marker)
            if rebuilt := self.catalog.database.version != VERSION:
                self._rebuild()
            if is_new:
                layout.write_marker(self.folder, marker)
            self._settle()
            if (is_new or rebuilt) and "options" not in marker:
                recipes = [entry.recipe for entry in self.catalog.entries(limit=100) if entry.recipe]
                if recipes:
                    self._remember(max(recipes, key=recipes.count))
            if rebuilt:
                self._index(self.catalog.waiting())
            yield

    def _rebuild(self) -> None:
        if files := self.stored_files():
            logger.info("Building the catalog and the index of %d videos from their features.", len(files))
        for file in self.stored_files(layout.STAGED):  # format 1 staged them under their own names
            self.features_path(file, layout.STAGED).replace(self.features_path(file))
        new, path = self.folder / _NEW_CATALOG, self.catalog.database.path
        new.unlink(missing_ok=True)
        build_catalog(layout.LibraryFolder(self.folder), new)
        with new.open("rb+") as stream:
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            shutil.rmtree(self.index.folder)  # its keys are those of the old catalog
        Path(f"{path}-journal").unlink(missing_ok=True)
        new.replace(path)

    def _remember(self, recipe: Mapping[str, Any]) -> None:
        options = {name: value for name, value in options_of(recipe).items() if name in _REMEMBERED}
        layout.write_marker(self.folder, layout.check_marker(self.folder) | {"options": options})

    def _settle(self) -> None:
        """Complete the latest change, and clear away one that never took effect."""
        for entry in self.catalog.staged():
            with suppress(FileNotFoundError):
                self.features_path(entry.staged or "", layout.STAGED).replace(self.features_path(entry.file))
            self.catalog.update([entry.key], staged=None, stamp=self._stamp(entry))
        for path in (self.folder / layout.STAGED).glob("*"):
            path.unlink()
        clear_leftovers(self.index.folder)
        if trash := self.catalog.trash():
            keys = defaultdict(list)
            for file, key, shard in trash:
                if file:
                    self.features_path(file).unlink(missing_ok=True)
                if shard is not None:
                    keys[shard].append(key)
            for shard in keys:
                self._rewrite(shard, keys[shard])
            self.catalog.empty_trash()
        self.catalog.sweep()

    def _index(self, keys: list[int]) -> None:
        """A damaged file stays out, and searches report it."""
        sizes, batch = self.index.sizes(), dict[int, Array]()
        for entry in sorted(self.catalog.by_keys(keys), key=lambda entry: entry.key):
            if entry.shard is not None:  # a writer was killed, perhaps after it had written the spans
                self._rewrite(entry.shard, [entry.key])
            if not batch:
                shard = min(sizes, key=sizes.__getitem__, default=0)
                if sizes.get(shard, 0) >= vector_index.SHARD_BYTES:
                    shard = max(sizes) + 1
            try:
                stamp, batch[entry.key] = (
                    self._stamp(entry),
                    vector_index.summarise(entry.key, self.pieces(entry)),
                )
            except FeaturesError:
                continue
            if stamp != entry.stamp:
                self.catalog.update([entry.key], stamp=stamp)
            sizes[shard] = sizes.get(shard, 0) + batch[entry.key].nbytes
            if sizes[shard] >= vector_index.SHARD_BYTES:
                self._write(shard, batch)
        if batch:
            self._write(shard, batch)

    def _write(self, shard: int, batch: dict[int, Array]) -> None:
        self.catalog.update(batch, shard=shard)  # first, so that a removal knows where to look
        self._rewrite(shard, batch, list(batch.values()))
        self.catalog.update(batch, indexed=True)
        batch.clear()

    def _rewrite(self, shard: int, without: Collection[int], more: Sequence[Array] = ()) -> None:
        if not self.index.rewrite(shard, without, more):  # it is new, or was lost or damaged
            self.catalog.database.run("UPDATE videos SET indexed = 0 WHERE indexed = 1 AND shard = ?", shard)

    def _stamp(self, entry: Entry) -> str | None:
        with suppress(VideoError):
            return stamp_of(self.features_path(entry.file))
        return None
