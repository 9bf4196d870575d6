"""Brings a library up to date with folders: encodes new videos, imports feature files, repairs and prunes."""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rvit_deploy.batch import (
    STANDARD_INPUT,
    Content,
    Job,
    OnSeconds,
    Outcome,
    Run,
    Stored,
    Worker,
    check_unchanged,
    find_files,
    other_films,
    stamp_of,
    why_misread,
)
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.library import layout
from rvit_deploy.library.adding import as_of, given_or_opened, stored_twin
from rvit_deploy.library.filters import checked_tags
from rvit_deploy.library.places import absolute
from rvit_deploy.library.pruning import prune
from rvit_deploy.library.records import Entry, Record, derived_id, public_name
from rvit_deploy.library.vector_index import require_index
from rvit_deploy.library.writer import LibraryWriter
from rvit_deploy.options import RunOptions, SourceOptions, among, validated
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES
from rvit_deploy.video import (
    READER_VERSION,
    describe_source_file,
    film_streams,
    is_same_file,
    is_url,
    recorded_path,
    source_name,
)

_SECONDS_A_WRITE = 60


@dataclass(frozen=True)
class _Target:
    """A film to bring up to date: its file as it was found, and what the library is to record of it."""

    path: Path
    stamp: str
    record: Record
    video_stream: int | None = None
    key: int | None = None  # of the entry that it repairs


@dataclass
class IndexRun(Run):
    """A run into a library. It is its worker's store, in which a job's output is a record's file."""

    prune: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    encoder: Encoder | None = None

    def __post_init__(self) -> None:
        require_index()
        layout.check_fit_for_library(self.output)
        self.options, self.tags = validated(RunOptions, self.options), checked_tags(self.tags)
        found = find_files(self.videos, VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES, unlisted=self.errors.append)
        sources = [each.source for each in found]
        if remote := next((each for each in sources if each == STANDARD_INPUT or is_url(each)), None):
            raise OptionError(f"{source_name(remote)} is no file. Encode it, and then index its features.")
        own = os.path.realpath(self.output / layout.FEATURES) + os.sep
        names = {Path(each.source): str(each.name) for each in reversed(found)}
        paths = (path for path in map(Path, sources) if not os.path.realpath(path).startswith(own))
        self._files = {path: names[path] for path in paths}
        self.total, self._library = len(self._files), LibraryWriter(self.output)
        self._targets: dict[str, _Target] = {}  # by file
        self._copied: set[str] = set()
        self._known: set[str] = set()  # the ids of the videos that earlier runs saw at this run's paths

    def open_encoder(self) -> AbstractContextManager[Encoder]:
        return given_or_opened(self.encoder, self.options)

    def outcomes(self, on_seconds: OnSeconds) -> Generator[Outcome, None, None]:
        if self.prune and self.errors:
            raise OptionError(f"{self.errors[0]} Its videos would count as gone, so nothing is pruned.")
        if self.prune and (unreadable := next(filter(_may_hide_videos, self._files), None)):
            raise OptionError(
                f"{source_name(unreadable)} is not there, or cannot be read. A video that has moved there "
                "would count as gone, so nothing is pruned. Correct it, or leave it out."
            )
        library, given, written = self._library, among(SourceOptions, self.options), time.monotonic()
        with self.open_encoder() as self._encoder:
            pipeline = self._encoder.pipeline
            pipeline.settings(given)  # a bad option makes no library
            library.prepare(self._encoder.fingerprint, pipeline.manifest.source)
            with library.turn(layout.RUN_LOCK):
                unlisted, self._options = library.repair(), library.options(given)
                if self.overwrite and given:
                    library.remember(pipeline.recipe(pipeline.settings(self._options)))
                with closing(self._work(on_seconds)) as outcomes:
                    for outcome in outcomes:
                        yield outcome
                        if time.monotonic() - written > _SECONDS_A_WRITE:
                            library.index_waiting()
                            written = time.monotonic()
                library.index_waiting()
                for file, error in unlisted.items():
                    if file not in self._targets and not library.catalog.by_id(file):
                        self.errors.append(FeaturesError(f"{error} Delete that file, and run index again."))
                self.notes = prune(library, self._encoder, removes_gone=self.prune)

    def find(self, job: Job) -> Stored | None:
        target = self._targets[job.output.stem]
        entry = self._library.catalog.by_record(target.record)
        return Stored(entry.recipe, self._fault(entry, target.path)) if entry else None

    def save(self, job: Job, features: Features) -> None:
        target = self._targets[job.output.stem]
        check_unchanged(target.path, target.stamp)
        self._library.update(target.record, features, target.key)

    def _work(self, on_seconds: OnSeconds) -> Generator[Outcome, None, None]:
        by_path = self._library.catalog.by_path
        self._known = {entry.id for path in self._files if self.tags for entry in by_path(path)}
        yield from map(self._import, filter(_holds_features, self._files))
        targets = []
        for path in (path for path in self._files if not _holds_features(path)):
            try:
                targets.append(self._target(path))
            except (FeaturesError, VideoError) as error:
                yield self._failure(path, error)
        worker = Worker(self._encoder, self._options, self, self.overwrite)
        yield from self._encode(worker, targets, on_seconds)
        # A summary counts the files that were named, and other work only if it was done.
        for more, its_worker in ((self._other_films, worker), (self._to_repair, None)):
            its_worker = its_worker or Worker(self._encoder, self._options, self, overwrite=False)
            for outcome in self._encode(its_worker, list(more()), on_seconds):
                if outcome.state != "skipped":
                    self.total += 1
                    yield outcome

    def _target(self, path: Path) -> _Target:
        catalog, stream = self._library.catalog, self._options.get("video_stream")
        content = catalog.places.identify(path, self._files[path])
        record = self._record(content.digest, path, self._files[path], content)
        entry = catalog.by_id(record.id)
        if stream is not None and stream not in (entry and entry.video_stream, *film_streams(path)[:1]):
            record, entry = replace(record, id=derived_id(record.id, stream)), None
        if entry and entry.digest != content.digest:
            raise FeaturesError(f"{source_name(path)} has the id of another video, {entry.id}. Use add.")
        if entry and not self.overwrite and self._is_anothers(entry, path):
            catalog.database.run(
                "DELETE FROM files WHERE path = ? AND place = ?", bytes(absolute(path)), entry.digest
            )
            raise FeaturesError(
                f"{source_name(path)} is a copy of {source_name(entry.path)}, which has other tags. To keep "
                "both, add each under an id of its own. If it has moved, index it once without tags."
            )
        return _Target(path, content.stamp, record)

    def _is_anothers(self, entry: Entry, path: Path) -> bool:
        """Whether this run's tags would go to a video from elsewhere, as when two customers have one file."""
        if entry.tags | self.tags == entry.tags:
            return False
        first = self._library.catalog.places.locate(entry.place)
        is_a_copy = first is not None and not first[0].samefile(path)
        changes_a_tag = any(entry.tags.get(key, value) != value for key, value in self.tags.items())
        return entry.id not in self._known or (is_a_copy and changes_a_tag)

    def _record(self, video_id: str, path: Path, name: str, content: Content) -> Record:
        file = str(absolute(path))
        return Record(
            id=video_id, digest=content.digest, path=file, name=name, sample=content.sample, tags=self.tags
        )

    def _encode(self, worker: Worker, targets: list[_Target], on_seconds: OnSeconds) -> Iterator[Outcome]:
        """Copies wait for the first of them. If that fails, the next is tried."""
        while targets:
            firsts = {each.record.file: each for each in reversed(targets)}
            self._targets |= firsts
            jobs = [self._job(each) for each in targets if firsts[each.record.file] is each]
            failed = set()
            with closing(worker.run(jobs, on_seconds)) as outcomes:
                for outcome in outcomes:
                    if outcome.state == "failed":
                        failed.add(outcome.output.stem)
                    elif outcome.output.stem in self._copied:
                        outcome = replace(outcome, state="imported")
                    elif outcome.state == "skipped":
                        self._library.retag(
                            self._library.catalog.by_record(firsts[outcome.output.stem].record), self.tags
                        )
                    yield outcome
            copies = [each for each in targets if firsts[each.record.file] is not each]
            targets = [each for each in copies if each.record.file in failed]
            for each in copies:
                if each.record.file not in failed:
                    yield self._outcome(each.path, each.record, state="skipped")

    def _job(self, target: _Target) -> Job:
        """Content that was added under another id is copied, and its job then skips it."""
        record, name = target.record, source_name(target.path)
        more = {} if target.video_stream is None else {"video_stream": target.video_stream}
        if (
            not self.overwrite
            and self._library.catalog.by_digest(record.digest)
            and not self._library.catalog.by_record(record)
        ):
            twin = stored_twin(self._library, self._encoder, record.digest, self._options | more, record.path)
            if twin:
                self._library.update(record, as_of(twin, name, describe_source_file(target.path)))
                self._copied.add(record.file)
        return Job(name, target.path, self._library.features_path(record.file), options=more)

    def _other_films(self) -> Iterator[_Target]:
        """Each further film of a file, such as a second lens, is a video of its own."""
        for entry in [] if "video_stream" in self._options else self._library.catalog.entries():
            if entry.video_streams > 1 and entry.id == entry.digest and not entry.added:
                target = self._targets.get(entry.file) or self._located(entry)
                with suppress(FeaturesError, VideoError):
                    metadata = next(self._library.pieces(entry, 1)).metadata
                    for stream in other_films(metadata, target.path) if target else ():
                        assert target
                        record = replace(entry.record, id=derived_id(entry.id, stream))
                        if entry.file in self._targets or not self._library.catalog.by_record(record):
                            yield replace(target, record=record, video_stream=stream)

    def _to_repair(self) -> Iterator[_Target]:
        """The videos that this run does not name, if their features are damaged or wrong."""
        for entry in self._library.catalog.entries():
            if entry.file in self._targets:
                continue
            damage = self._library.damage_of(entry)
            if not damage and entry.reader_version >= READER_VERSION:
                continue
            if (target := self._located(entry)) and entry.recipe and self._fault(entry, target.path):
                yield target
            elif damage and not entry.added and not self._library.features_path(entry.file).exists():
                self._library.remove([entry.id], unless_added=True)
            elif damage:
                self.errors.append(
                    FeaturesError(
                        f"{damage} It is {entry.id!r}, of {entry.path}. Add that again, or remove it."
                    )
                )

    def _located(self, entry: Entry) -> _Target | None:
        with suppress(VideoError):
            if entry.digest and (found := self._library.catalog.places.locate(entry.place)):
                return _Target(found[0], stamp_of(found[0]), entry.record, entry.video_stream, entry.key)
        return None

    def _fault(self, entry: Entry, video: Path) -> str:
        """Why an entry does not count as finished."""
        if self._library.damage_of(entry):
            return "it was damaged"
        if entry.reader_version >= READER_VERSION:
            return ""
        if not (why := why_misread(next(self._library.pieces(entry, 1)).metadata, video)):
            self._library.catalog.vouch_for(entry)
        return why

    def _import(self, path: Path) -> Outcome:
        """Copy a feature file in. If it covers a whole video that is still there, it becomes that video's."""
        name, catalog = source_name(path), self._library.catalog
        try:
            digest = catalog.places.identify(path, self._files[path]).digest
            entry = catalog.imported_as(digest) or catalog.by_id(digest)
            if not self._is_finished(entry):
                features = Features.load(path)
                self._library.check_model(features, name)
                record = self._imported_record(features, path, digest, entry)
                catalog.note_import(digest, record.id)
                if not self._is_finished(entry := self._library.catalog.by_record(record)):
                    if features.source[:1] in ("", "<"):  # as that of encode_frames
                        features.metadata["source"] = name
                    if not record.sample and (why := why_misread(features.metadata, None)):
                        raise FeaturesError(f"{name} is wrong, because {why}. Encode its video again.")
                    self._library.update(record, features)
                    return self._outcome(path, record, state="imported")
            assert entry
            self._library.retag(entry, self.tags)
        except (FeaturesError, VideoError) as error:
            return self._failure(path, error)
        return self._outcome(path, entry, state="skipped")

    def _is_finished(self, entry: Entry | None) -> bool:
        return entry is not None and not self.overwrite and not self._library.damage_of(entry)

    def _imported_record(self, features: Features, path: Path, digest: str, old: Entry | None) -> Record:
        metadata, file = features.metadata, str(absolute(path))
        whole = not any(metadata["settings"].get(each) for each in ("start", "end", "region", "video_stream"))
        whole &= bool(metadata.get("recipe"))  # which a segment lacks
        if video := self._video_of(metadata, path):
            # `encode` names an output after its video, within the folder that it was given.
            name = str(Path(self._files[path]).with_name(video.name).as_posix())
            content = self._library.catalog.places.identify(video, name)
            video_id = old.id if old else content.digest if whole else digest
            return replace(self._record(video_id, video, name, content), imported=file)
        if old:
            return replace(old.record, tags=self.tags)
        source = recorded_path(metadata.get("source_file")) or source_name(features.source)
        source, name = (file, self._files[path]) if source[:1] in ("", "<") else (source, public_name(source))
        return Record(id=digest, path=source, name=name, imported=file, tags=self.tags)

    def _video_of(self, metadata: dict[str, Any], features: Path) -> Path | None:
        """The video that was encoded, if it is unchanged: where it was, or beside its feature file."""
        recorded = metadata.get("source_file")
        if not (path := recorded_path(recorded)):
            return None
        beside = describe_source_file(features.with_suffix(""))
        if not is_same_file(recorded, path):
            path = beside["path"] if beside and beside | {"path": path} == recorded else None
        with suppress(VideoError):
            if path:
                digest = self._library.catalog.places.identify(Path(path)).digest
                return (
                    Path(path)
                    if (metadata.get("source_content") or {}).get("digest", digest) == digest
                    else None
                )
        return None

    def _outcome(self, path: Path, record: Record, **more: Any) -> Outcome:
        return Outcome(name=source_name(path), output=self._library.features_path(record.file), **more)

    def _failure(self, path: Path, error: Exception) -> Outcome:
        return Outcome(name=source_name(path), output=self.output, state="failed", reason=str(error))


def _holds_features(path: Path) -> bool:
    return path.suffix.lower() in SEARCHABLE_SUFFIXES


def _may_hide_videos(path: Path) -> bool:
    """As a mistyped folder does, or one on a disk that is not mounted. A broken link hides none."""
    return not os.access(path, os.R_OK) if os.path.exists(path) else not os.path.islink(path)  # noqa: PTH110, PTH114
