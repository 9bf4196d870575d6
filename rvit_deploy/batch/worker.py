"""Brings stored features up to date with their videos. A run has one worker, or one in each Ray process."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from rvit_deploy.batch.content import read_content, stamp_of
from rvit_deploy.batch.old_readers import why_misread
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OutputError, RvitError, VideoError, mention
from rvit_deploy.features import Features, read_metadata, read_pieces, write_features
from rvit_deploy.live import segment_paths
from rvit_deploy.options import SCHEDULE_OPTIONS, SourceOptions, StreamOptions, among, as_recorded, declared
from rvit_deploy.runtime import Progress, as_they_finish
from rvit_deploy.utils import ARRAY_SUFFIX, is_disk_fault, logger
from rvit_deploy.video import (
    Source,
    describe_source_file,
    film_streams,
    is_same_file,
    is_url,
    other_video,
    recorded_path,
    source_name,
)

OnSeconds: TypeAlias = Callable[[float], object]  # any thread calls it, with the seconds just encoded
_OF_THE_MACHINE = {"decoder", "motion_reader"}


@dataclass(frozen=True, slots=True)
class Job:
    name: str  # the source as the user gave it, without secrets
    source: Source
    output: Path
    live: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # beside those of its run

    @property
    def is_stream(self) -> bool:
        """Whether a read may block indefinitely: a camera, a pipe or a device."""
        if self.live or not isinstance(self.source, str | os.PathLike):
            return True
        return not is_url(self.source) and os.path.exists(self.source) and not os.path.isfile(self.source)  # noqa: PTH110, PTH113


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result for one video. `name` is its source, and `output` its feature file."""

    name: str
    output: Path
    state: Literal["encoded", "imported", "skipped", "failed"]
    reason: str = ""  # why it failed, why its output was replaced, or how one that was kept differs
    frames: int = 0
    video_seconds: float = 0


@dataclass(frozen=True)
class Stored:
    """The features that a store has for a job."""

    recipe: object = None
    fault: str = ""  # why they may not be those of the video as it is now
    same_video: bool = True  # if so, they are made again with their own recipe, which loses no row


class Store(Protocol):
    """A folder or a library. Any thread may call it."""

    def find(self, job: Job) -> Stored | None: ...
    def save(self, job: Job, features: Features) -> None: ...


class Worker:
    """Encodes the videos whose features are missing or stale. It takes what concerns it of `options`."""

    def __init__(self, encoder: Encoder, options: Mapping[str, Any], store: Store, overwrite: bool) -> None:
        self._encoder, self._store, self._overwrite = encoder, store, overwrite
        self._options, self._live_options = among(SourceOptions, options), among(StreamOptions, options)
        encoder.pipeline.settings(self._options)  # a bad option fails the run, and not each video

    def run(self, jobs: Sequence[Job], on_seconds: OnSeconds = float) -> Generator[Outcome, None, None]:
        """Yield each job's outcome. Raises only an error that would fail every job, such as a full disk."""
        attempt, files = partial(self._attempt, on_seconds), []
        for job in jobs:
            if job.is_stream:  # in this thread, where a signal can interrupt the wait
                yield attempt(job, lambda *_: None)
            else:
                files.append(job)
        yield from as_they_finish(attempt, files, self._encoder.pipeline.decoding_threads)

    def _attempt(self, on_seconds: OnSeconds, job: Job, check_wanted: Progress) -> Outcome:
        reported = 0.0

        def progress(seconds: float, expected: float | None) -> None:
            nonlocal reported
            check_wanted(seconds, expected)
            on_seconds(seconds - reported)
            reported = seconds

        outcome = partial(Outcome, name=job.name, output=job.output)
        try:
            options = {**self._options, **job.options}
            stored = None if self._overwrite else self._store.find(job)
            others = ", ".join(differences(stored.recipe, self._recipe(options))) if stored else ""
            if stored and not stored.fault:
                return outcome(state="skipped", reason=others and f"it was made with another {others}")
            stale = stored.fault if stored else ""
            if stored and stored.same_video and others and isinstance(stored.recipe, dict):
                machine = {name: options[name] for name in options.keys() & _OF_THE_MACHINE}
                options, stale = options_of(stored.recipe) | machine, f"{stale}. It keeps its own settings"
            if job.live:
                features = Features.concatenate(self._encoder.stream(job.source, **self._live_options))
            else:
                features = self._encoder.encode(job.source, progress=progress, **options)
            features.metadata.update(source=job.name, recipe=None if job.live else self._recipe(options))
            if not stored and not self._overwrite:
                self._store.find(job)  # raises if another run has taken the name meanwhile
            self._store.save(job, features)
        except VideoError as error:
            return outcome(state="failed", reason=str(error))
        except (FeaturesError, OutputError) as error:
            if isinstance(error, OutputError) and is_disk_fault(error):
                raise
            return outcome(state="failed", reason=f"{job.name}: {error}")
        except Exception as error:  # one strange file must not end every rerun of a library
            if isinstance(error, CancelledError | RvitError) or os.environ.get("RVIT_DEBUG") == "1":
                raise
            reason = f"{job.name}: {error!r}. This is a bug; RVIT_DEBUG=1 shows where."
            return outcome(state="failed", reason=reason)
        seconds = features.metadata["duration_seconds"]
        return outcome(state="encoded", reason=stale, frames=len(features), video_seconds=seconds)

    def _recipe(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return self._encoder.pipeline.recipe(self._encoder.pipeline.settings(options))


def differences(stored: object, recipe: Mapping[str, Any]) -> list[str]:
    """The parts of a recipe that a stored one states otherwise."""
    theirs = as_recorded(stored) if isinstance(stored, dict) else {}
    return [name for name, value in recipe.items() if theirs.get(name) != value] if theirs else []


def options_of(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The options that give a recipe."""
    without = {*_OF_THE_MACHINE, *(("schedule", "interleave") if recipe.get("restart_at_cuts") else ())}
    # Release 0.1 recorded the options of every schedule.
    without |= {
        name for name, schedules in SCHEDULE_OPTIONS.items() if recipe.get("schedule") not in schedules
    }
    return {
        name: recipe[name]
        for name in declared(SourceOptions).keys() - without
        if recipe.get(name) is not None
    }


def other_films(metadata: Mapping[str, Any], source: Source) -> list[int]:
    """The video streams that are films of their own, beside the one that these features took by default."""
    video = metadata.get("video") or {}
    if video.get("video_streams", 1) == 1 or metadata["settings"].get("video_stream") is not None:
        return []
    return [stream for stream in film_streams(source) if stream != video["video_stream"]]


class FolderStore:
    """Feature files that are named after their videos."""

    def __init__(self) -> None:
        self._irreplaceable: set[Path] = set()  # a pipe's or a camera's, which cannot be read again

    def find(self, job: Job) -> Stored | None:
        """Raises OutputError if the output holds another video's features."""
        if not os.path.isfile(job.output):  # noqa: PTH113 (never raises)
            return None
        try:
            metadata = read_metadata(job.output)
        except FeaturesError:
            metadata = {}
            with suppress(FeaturesError):  # its beginning may still say how it was made
                metadata = next(read_pieces(job.output, rows=1)).metadata
            same = is_same_file(metadata.get("source_file"), job.source)
            return Stored(metadata.get("recipe"), "it could not be verified", same)
        recorded, recipe = metadata.get("source_file"), metadata.get("recipe")
        file = describe_source_file(job.source)
        same = file is not None and _has_content(metadata, file)
        if other := other_video(metadata, job.source) or (not same and _other_path(recorded, file)):
            remedy = f"Encode into another folder, or use the {mention('overwrite')} option."
            raise OutputError(f"{job.output} holds the features of {other}.", remedy)
        if job.live or not file:
            self._irreplaceable.update([job.output] * job.is_stream)
            return Stored(recipe, "only a local file can be told to be unchanged", not job.is_stream)
        if not (same and is_same_file(recorded, job.source)):
            return Stored(recipe, "its video has changed or moved", same)
        if not recipe:  # as a stream's piece, or parts that were joined
            return Stored(recipe, "it may hold only a part of its video")
        return Stored(recipe, why_misread(metadata, file["path"]))

    def save(self, job: Job, features: Features) -> None:
        """With its video's checksum, since another video may have the same size and modification time."""
        file = features.metadata.get("source_file")
        with suppress(VideoError):  # it is still growing
            if file and is_same_file(file, job.source):
                content = read_content(path := Path(file["path"]), stamp_of(path))
                features.metadata["source_content"] = {"digest": content.digest, "stamp": content.stamp}
        if job.output in self._irreplaceable and not file:
            _set_aside(job.output, features)
        write_features(features, job.output)
        with suppress(VideoError):
            for stream in other_films(features.metadata, job.source) if file else ():
                logger.warning("%s has another film. Encode it with --video-stream %d.", job.name, stream)


def _has_content(metadata: dict[str, Any], file: dict[str, Any]) -> bool:
    """Whether features are of this file's content. An earlier release recorded only its size."""
    recorded, content, path = metadata.get("source_file"), metadata.get("source_content"), Path(file["path"])
    if not isinstance(recorded, dict) or recorded.get("size_bytes") != file["size_bytes"]:
        return False
    if not isinstance(content, dict) or content.get("stamp") == (stamp := stamp_of(path)):
        return True
    return bool(content.get("digest") == read_content(path, stamp).digest)


def _other_path(recorded: object, file: dict[str, Any] | None) -> str | None:
    """The name of the encoded video, unless `file` lies in its place and so is an edit of it."""
    if (path := recorded_path(recorded)) is None:
        return None
    return None if file and os.path.realpath(file["path"]) == os.path.realpath(path) else source_name(path)


def _set_aside(path: Path, new: Features) -> None:
    """Keep an earlier recording under a name of its own, unless it is the same one."""
    rows = np.load(path) if path.suffix == ARRAY_SUFFIX else Features.load(path).features
    if rows.shape != new.features.shape or "live" in new.metadata or abs(rows - new.features).max() > 1e-3:
        logger.warning("What %s held is now in %s.", path, path.rename(next(segment_paths(path))))
