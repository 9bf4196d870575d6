"""Brings a library up to date: encodes new videos, imports feature files, prunes, and fills the index.

Each video takes three steps: its feature file, its entry in the catalog, and its spans in the index. Each is
atomic, and every run first completes what an earlier one left half done. A search reads the features of an
entry that is not yet in the index.
"""

import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from rvit_deploy.batch import STANDARD_INPUT, Job, Outcome, Paths, Run, Worker, find_files
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, OutputError, VideoError
from rvit_deploy.features import Bank, Features, read_pieces
from rvit_deploy.library import layout
from rvit_deploy.library.catalog import Catalog, Content, Entry, check_unchanged
from rvit_deploy.library.vector_index import Spans, VectorIndex, require_index, summarise
from rvit_deploy.options import EncoderOptions, RunOptions, SourceOptions, among, validated
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES, check_writable, clear_leftovers, utc_text
from rvit_deploy.video import describe_source_file, is_same_file, is_url, recorded_path, source_name

_SPANS_A_WRITE, _SECONDS_A_WRITE = 50_000, 60
# In an imported file's metadata. Any other feature file of a library is named by its video's digest.
_VIDEO_DIGEST = "video_digest"


class IndexRun(Run):
    """A run into a library."""

    def __init__(
        self, sources: Paths, folder: Path, keywords: Mapping[str, object], *, overwrite: bool, prune: bool
    ) -> None:
        require_index()
        layout.check_fit_for_library(folder)
        self._folder, self._catalog = folder, Catalog(folder)
        self._index = VectorIndex(folder / layout.INDEX)
        self._options, self._overwrite, self._may_prune = validated(RunOptions, keywords), overwrite, prune
        self.errors, self.pruned, self.gone = list[Exception](), 0, 0
        found = find_files(sources, VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES, unlisted=self.errors.append)
        for each in found:
            if each.source == STANDARD_INPUT or is_url(each.source):
                raise OptionError(
                    f"{source_name(each.source)} is no file. Encode it, and then index its features."
                )
        inside = os.path.join(os.path.realpath(folder / layout.FEATURES), "")  # noqa: PTH118
        paths = dict.fromkeys(Path(each.source) for each in found)
        self.files = [path for path in paths if not os.path.realpath(path).startswith(inside)]
        self.total = len(self.files)
        self._waiting, self._written = dict[int, Spans](), time.monotonic()

    def outcomes(self, on_seconds: Callable[[float], object]) -> Generator[Outcome, None, None]:
        overwrite, prune = self._overwrite, self._may_prune
        if prune and self.errors:
            raise OptionError(f"{self.errors[0]} Its videos would count as gone, so nothing is pruned.")
        if prune and (unread := next(filter(_may_hide_videos, self.files), None)):
            raise OptionError(
                f"{source_name(unread)} is not there, or cannot be read. A video that has moved there would "
                "count as gone, so nothing is pruned. Correct it, or leave it out."
            )
        with Encoder(**among(EncoderOptions, self._options)) as encoder:
            worker = Worker(encoder, among(SourceOptions, self._options), streaming={}, overwrite=True)
            bundle, self._fingerprint = encoder.pipeline.bundle, encoder.fingerprint
            self._bank = Bank.of(encoder.pipeline.queries.stored)
            with self._locked():
                self._recover(bundle.manifest.source)
                tables = [path for path in self.files if path.suffix.lower() in SEARCHABLE_SUFFIXES]
                videos = [path for path in self.files if path.suffix.lower() not in SEARCHABLE_SUFFIXES]
                yield from (self._import(path, overwrite) for path in tables)
                yield from self._encode(videos, worker, overwrite, on_seconds)
                self._write()
                self._prune(prune)
                self._reconcile()
                self._index.tidy()

    def summary(self) -> list[str]:
        lines = [f"{self.pruned} pruned"] if self.pruned else []
        return lines + ([f"{self.gone} gone, and kept until pruned"] if self.gone else [])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        check_writable(self._folder)
        try:
            with FileLock(self._folder / layout.LOCK, blocking=False):
                yield
        except Timeout:
            raise OutputError(f"Another run of index is updating {self._folder}. Wait for it.") from None

    def _recover(self, model: str) -> None:
        """Make the catalog and the index agree with the feature files."""
        if not layout.is_library(self._folder):
            for video_id in sorted(layout.stored_ids(self._folder))[:1]:
                path = layout.features_path(self._folder, video_id)
                self._check_model(next(read_pieces(path, Features)), path)
            layout.write_marker(self._folder, self._fingerprint, model)
        layout.check_marker(self._folder, self._fingerprint)
        clear_leftovers(self._folder)
        clear_leftovers(self._folder / layout.STAGED)
        self._catalog.create()
        for video_id in layout.stored_ids(self._folder, layout.STAGED):
            self._put_in_place(video_id)
        stored, listed = layout.stored_ids(self._folder), {entry.id for entry in self._catalog.entries()}
        for video_id in listed - stored:
            self._catalog.remove(video_id)
        self._reconcile()
        for entry in self._catalog.with_index(False):
            with self._noting_damage():
                self._waiting[entry.key] = self._read(entry.id)[1]
            self._write_if_due()
        for video_id in sorted(stored - listed):
            with self._noting_damage():
                self._enter(video_id)
            self._write_if_due()

    def _reconcile(self) -> None:
        held, wanted = self._index.keys(), {entry.key for entry in self._catalog.with_index(True)}
        self._index.remove(held - wanted)
        if wanted - held:
            self._catalog.mark(wanted - held, indexed=False)

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except FeaturesError as error:
            self.errors.append(FeaturesError(f"{error} Delete that file, and run index again."))

    def _import(self, path: Path, overwrite: bool) -> Outcome:
        """Copy a feature file in. If it covers a whole video that is still there, it becomes that video's."""
        name = source_name(path)
        try:
            digest = self._catalog.identify(path).digest
            if (entry := self._catalog.imported_as(digest) or self._catalog.by_id(digest)) and not overwrite:
                return self._outcome(path, entry.id, state="skipped")
            features = Features.load(path)
            self._check_model(features, path)
            _details(features, features.end_seconds, path)
        except (FeaturesError, VideoError) as error:
            return Outcome(name=name, output=self._folder, state="failed", reason=str(error))
        settings, video = features.metadata["settings"], self._video_of(features.metadata, path)
        whole = not any(settings.get(option) for option in ("start", "end", "region", "video_stream"))
        whole &= bool(features.metadata.get("recipe"))  # which a segment lacks
        video_id = entry.id if entry else video.digest if video and whole else digest
        self._catalog.note_import(digest, video_id)
        if self._catalog.by_id(video_id) and not overwrite:
            return self._outcome(path, video_id, state="skipped")
        if features.source[:1] in ("", "<"):  # as that of encode_frames
            features.metadata["source"] = name
        features.metadata[_VIDEO_DIGEST] = video.digest if video else entry and entry.digest
        features.save(layout.staged_path(self._folder, video_id))
        self._put_in_place(video_id)
        self._enter(video_id)
        self._write_if_due()
        return self._outcome(path, video_id, state="imported")

    def _encode(
        self, paths: list[Path], worker: Worker, overwrite: bool, on_seconds: Callable[[float], object]
    ) -> Iterator[Outcome]:
        jobs, reasons, contents = list[Job](), dict[str, str](), dict[str, tuple[Path, Content]]()
        for path in paths:
            try:
                content = self._catalog.identify(path)
            except VideoError as error:
                yield Outcome(name=source_name(path), output=self._folder, state="failed", reason=str(error))
                continue
            entry = self._catalog.by_id(content.digest)
            reason = worker.why_other_recipe(entry.recipe) if entry and not overwrite else ""
            if reason is None or content.digest in contents:
                yield self._outcome(path, content.digest, state="skipped")
            else:
                reasons[content.digest], contents[content.digest] = reason, (path, content)
                jobs.append(Job(source_name(path), path, layout.staged_path(self._folder, content.digest)))
        with closing(worker.run(jobs, on_seconds)) as outcomes:
            for outcome in outcomes:
                path, content = contents[outcome.output.stem]
                if outcome.state == "encoded":
                    outcome = self._accept(replace(outcome, reason=reasons[content.digest]), path, content)
                yield replace(outcome, output=layout.features_path(self._folder, content.digest))
                self._write_if_due()

    def _accept(self, outcome: Outcome, path: Path, content: Content) -> Outcome:
        try:
            check_unchanged(path, content.stamp)
        except VideoError as error:
            outcome.output.unlink()
            return replace(outcome, state="failed", reason=str(error))
        self._put_in_place(content.digest)
        self._enter(content.digest)
        return outcome

    def _put_in_place(self, video_id: str) -> None:
        self._catalog.remove(video_id)
        layout.staged_path(self._folder, video_id).replace(layout.features_path(self._folder, video_id))

    def _enter(self, video_id: str) -> None:
        """List a feature file of the library in the catalog, and queue its spans for the index."""
        first, spans, end_seconds = self._read(video_id)
        metadata = first.metadata
        digest, path = metadata.get(_VIDEO_DIGEST, video_id), recorded_path(metadata.get("source_file"))
        if digest and path and not self._catalog.locate(digest):  # as when the catalog is built again
            with suppress(VideoError):
                self._catalog.identify(Path(path))
        details = _details(first, end_seconds, layout.features_path(self._folder, video_id))
        name = str(self._catalog.locate(digest) or path or first.source)
        self._waiting[self._catalog.add(video_id, digest, name, details).key] = spans

    def _read(self, video_id: str) -> tuple[Features, Spans, float]:
        """A feature file's first piece, its spans, and where it ends."""
        path = layout.features_path(self._folder, video_id)
        pieces = read_pieces(path, Features)
        last = first = next(pieces)
        self._check_model(first, path)
        spans = summarise(((last := piece) for piece in chain([first], pieces)), self._bank)
        return first, spans, (first if "duration_seconds" in first.metadata else last).end_seconds

    def _video_of(self, metadata: dict[str, Any], features: Path) -> Content | None:
        """The video that was encoded, if it is unchanged: where it was, or beside its feature file."""
        recorded = metadata.get("source_file")
        if path := recorded_path(recorded):
            with suppress(VideoError):
                if is_same_file(recorded, path):
                    return self._catalog.identify(Path(path))
                beside = describe_source_file(features.with_suffix(""))
                if beside and beside | {"path": path} == recorded:
                    return self._catalog.identify(Path(beside["path"]))
        return None

    def _check_model(self, features: Features, path: Path) -> None:
        if features.fingerprint != self._fingerprint:
            model = features.metadata.get("model", "unnamed")
            raise FeaturesError(
                f"{source_name(path)} holds the features of another model ({model}) than the bundle's."
            )

    def _outcome(self, path: Path, video_id: str, **more: Any) -> Outcome:
        return Outcome(name=source_name(path), output=layout.features_path(self._folder, video_id), **more)

    def _write_if_due(self) -> None:
        waiting = sum(len(spans.first) for spans in self._waiting.values())
        if waiting >= _SPANS_A_WRITE or time.monotonic() - self._written > _SECONDS_A_WRITE:
            self._write()

    def _write(self) -> None:
        if self._waiting:
            self._index.add(self._waiting)
            self._catalog.mark(self._waiting, indexed=True)
        self._waiting, self._written = {}, time.monotonic()

    def _prune(self, prune: bool) -> None:
        for entry in filter(self._is_gone, self._catalog.entries()):
            if prune:
                self._catalog.remove(entry.id)
                layout.features_path(self._folder, entry.id).unlink()
            self.pruned, self.gone = self.pruned + prune, self.gone + (not prune)

    def _is_gone(self, entry: Entry) -> bool:
        """With no video file, as a camera's, an entry lasts as long as the feature file that was imported."""
        return not any(self._catalog.locate(each, or_unreadable=True) for each in (entry.digest, entry.id))


def _may_hide_videos(path: Path) -> bool:
    """As a mistyped folder does, or one on a disk that is not mounted. A broken link hides none."""
    return not os.access(path, os.R_OK) if os.path.exists(path) else not os.path.islink(path)  # noqa: PTH110, PTH114


def _details(first: Features, end_seconds: float, path: Path) -> dict[str, Any]:
    """The fields of an `Entry` that come from its features."""
    metadata, start = first.metadata, float(first.times_seconds[0])
    try:
        offset, began = (
            float((metadata.get("video") or {}).get("offset_seconds", 0)),
            metadata.get("start_utc"),
        )
        start_utc = utc_text(datetime.fromisoformat(began).timestamp() + start) if began else None
    except (AttributeError, TypeError, ValueError) as error:
        raise FeaturesError(
            f"Cannot read the times in the metadata of {source_name(path)}: {error}."
        ) from error
    return {
        "fps": first.fps,
        "start_seconds": start + offset,
        "end_seconds": end_seconds + offset,
        "offset_seconds": offset,
        "start_utc": start_utc,
        "video_stream": metadata["settings"].get("video_stream"),
        "from_file": recorded_path(metadata.get("source_file")) is not None,
        "recipe": metadata.get("recipe"),
    }
