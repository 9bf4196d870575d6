"""Brings a library up to date with folders: encodes new videos, imports feature files, and prunes."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rvit_deploy.batch import STANDARD_INPUT, Job, OnSeconds, Outcome, Run, Stored, Worker, find_files
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.library import layout
from rvit_deploy.library.content import Content, check_unchanged
from rvit_deploy.library.vector_index import require_index
from rvit_deploy.library.writer import VIDEO_DIGEST, LibraryWriter, details_of
from rvit_deploy.options import RunOptions, validated
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES
from rvit_deploy.video import describe_source_file, is_same_file, is_url, recorded_path, source_name


@dataclass
class IndexRun(Run):
    """A run into a library. It is its worker's store, in which a job's output is named by a digest."""

    prune: bool = False

    def __post_init__(self) -> None:
        require_index()
        layout.check_fit_for_library(self.output)
        self.options = validated(RunOptions, self.options)
        found = find_files(self.videos, VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES, unlisted=self.errors.append)
        sources = [each.source for each in found]
        if remote := next((each for each in sources if each == STANDARD_INPUT or is_url(each)), None):
            raise OptionError(f"{source_name(remote)} is no file. Encode it, and then index its features.")
        inside = os.path.join(os.path.realpath(self.output / layout.FEATURES), "")  # noqa: PTH118
        paths = dict.fromkeys(map(Path, sources))
        self._files = [path for path in paths if not os.path.realpath(path).startswith(inside)]
        self.total = len(self._files)
        self._stamps: dict[str, tuple[Path, str]] = {}  # by digest: the file to encode, and how it was found

    def outcomes(self, on_seconds: OnSeconds) -> Generator[Outcome, None, None]:
        if self.prune and self.errors:
            raise OptionError(f"{self.errors[0]} Its videos would count as gone, so nothing is pruned.")
        if self.prune and (unreadable := next(filter(_may_hide_videos, self._files), None)):
            raise OptionError(
                f"{source_name(unreadable)} is not there, or cannot be read. A video that has moved there "
                "would count as gone, so nothing is pruned. Correct it, or leave it out."
            )
        with self.open_encoder() as encoder:
            worker = Worker(encoder, self.options, self, self.overwrite)
            self._library = LibraryWriter(self.output, encoder)
            with self._library.updating(self.errors.append):
                yield from map(self._import, filter(_holds_features, self._files))
                yield from self._encode(worker, on_seconds)
                self._prune()

    def find(self, job: Job) -> Stored | None:
        entry = self._library.catalog.by_id(job.output.stem)
        return Stored(entry.recipe) if entry else None

    def save(self, job: Job, features: Features) -> None:
        check_unchanged(*self._stamps[job.output.stem])
        features.save(self._library.features_path(job.output.stem, layout.STAGED))

    def _encode(self, worker: Worker, on_seconds: OnSeconds) -> Iterator[Outcome]:
        jobs = []
        for path in (path for path in self._files if not _holds_features(path)):
            try:
                content = self._library.catalog.identify(path)
            except VideoError as error:
                yield Outcome(name=source_name(path), output=self.output, state="failed", reason=str(error))
                continue
            if content.digest in self._stamps:  # a copy
                yield self._outcome(path, content.digest, state="skipped")
            else:
                self._stamps[content.digest] = path, content.stamp
                jobs.append(Job(source_name(path), path, self._library.features_path(content.digest)))
        with closing(worker.run(jobs, on_seconds)) as outcomes:
            for outcome in outcomes:
                if outcome.state == "encoded":
                    self._library.accept(outcome.output.stem)
                yield outcome

    def _import(self, path: Path) -> Outcome:
        """Copy a feature file in. If it covers a whole video that is still there, it becomes that video's."""
        name, catalog = source_name(path), self._library.catalog
        try:
            digest = catalog.identify(path).digest
            if (entry := catalog.imported_as(digest) or catalog.by_id(digest)) and not self.overwrite:
                return self._outcome(path, entry.id, state="skipped")
            features = Features.load(path)
            self._library.check_model(features, path)
            details_of(features, features, path)
        except (FeaturesError, VideoError) as error:
            return Outcome(name=name, output=self.output, state="failed", reason=str(error))
        settings, video = features.metadata["settings"], self._video_of(features.metadata, path)
        whole = not any(settings.get(option) for option in ("start", "end", "region", "video_stream"))
        whole &= bool(features.metadata.get("recipe"))  # which a segment lacks
        video_id = entry.id if entry else video.digest if video and whole else digest
        catalog.note_import(digest, video_id)
        if catalog.by_id(video_id) and not self.overwrite:
            return self._outcome(path, video_id, state="skipped")
        if features.source[:1] in ("", "<"):  # as that of encode_frames
            features.metadata["source"] = name
        features.metadata[VIDEO_DIGEST] = video.digest if video else entry and entry.digest
        features.save(self._library.features_path(video_id, layout.STAGED))
        self._library.accept(video_id)
        return self._outcome(path, video_id, state="imported")

    def _video_of(self, metadata: dict[str, Any], features: Path) -> Content | None:
        """The video that was encoded, if it is unchanged: where it was, or beside its feature file."""
        recorded = metadata.get("source_file")
        if path := recorded_path(recorded):
            with suppress(VideoError):
                if is_same_file(recorded, path):
                    return self._library.catalog.identify(Path(path))
                beside = describe_source_file(features.with_suffix(""))
                if beside and beside | {"path": path} == recorded:
                    return self._library.catalog.identify(Path(beside["path"]))
        return None

    def _outcome(self, path: Path, video_id: str, **more: Any) -> Outcome:
        return Outcome(name=source_name(path), output=self._library.features_path(video_id), **more)

    def _prune(self) -> None:
        """With no video file, as a camera's, an entry lasts as long as the feature file that was imported."""
        catalog, gone = self._library.catalog, 0
        for entry in catalog.entries():
            if not any(catalog.locate(digest, or_unreadable=True) for digest in (entry.digest, entry.id)):
                if self.prune:
                    self._library.remove(entry.id)
                gone += 1
                self.notes = [f"{gone} pruned" if self.prune else f"{gone} gone, and kept until pruned"]


def _holds_features(path: Path) -> bool:
    return path.suffix.lower() in SEARCHABLE_SUFFIXES


def _may_hide_videos(path: Path) -> bool:
    """As a mistyped folder does, or one on a disk that is not mounted. A broken link hides none."""
    return not os.access(path, os.R_OK) if os.path.exists(path) else not os.path.islink(path)  # noqa: PTH110, PTH114
