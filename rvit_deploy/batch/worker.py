"""Brings stored features up to date with their videos. A run has one worker, or one in each Ray process."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OutputError, RvitError, VideoError, mention
from rvit_deploy.features import Features, read_metadata, write_features
from rvit_deploy.options import SourceOptions, StreamOptions, among, as_recorded
from rvit_deploy.runtime import Progress, as_they_finish
from rvit_deploy.utils import is_disk_fault
from rvit_deploy.video import (
    Source,
    describe_source_file,
    is_same_file,
    is_url,
    other_video,
    recorded_path,
    source_name,
)

OnSeconds: TypeAlias = Callable[[float], object]  # any thread calls it, with the seconds just encoded


@dataclass(frozen=True, slots=True)
class Job:
    name: str  # the source as the user gave it, without secrets
    source: Source
    output: Path
    live: bool = False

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
    reason: str = ""  # why it failed, or why an output that was there did not count as finished
    frames: int = 0
    video_seconds: float = 0


@dataclass(frozen=True)
class Stored:
    """The features that a store has for a job."""

    recipe: object = None
    fault: str = ""  # why they may not be those of the video as it is now


class Store(Protocol):
    """A folder or a library. Any thread may call it."""

    def find(self, job: Job) -> Stored | None: ...
    def save(self, job: Job, features: Features) -> None: ...


class Worker:
    """Encodes the videos whose features are missing or stale. It takes what concerns it of `options`."""

    def __init__(self, encoder: Encoder, options: Mapping[str, Any], store: Store, overwrite: bool) -> None:
        self._encoder, self._store, self._overwrite = encoder, store, overwrite
        self._options, self._live_options = among(SourceOptions, options), among(StreamOptions, options)
        self._recipe = encoder.pipeline.recipe(encoder.pipeline.settings(self._options))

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
            if (stale := self._why_stale(job)) is None:
                return outcome(state="skipped")
            if job.live:
                features = Features.concatenate(self._encoder.stream(job.source, **self._live_options))
            else:
                features = self._encoder.encode(job.source, progress=progress, **self._options)
            features.metadata.update(source=job.name, recipe=None if job.live else self._recipe)
            if not stale:
                self._why_stale(job)  # another run may have taken the name meanwhile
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

    def _why_stale(self, job: Job) -> str | None:
        """Why a job must be redone: None if it is finished, and empty if it is new or overwritten."""
        if self._overwrite or not (stored := self._store.find(job)):
            return ""
        if stored.fault or not isinstance(stored.recipe, dict):
            return stored.fault or "it does not record how it was made"
        theirs = as_recorded(stored.recipe)
        others = [name for name, value in self._recipe.items() if theirs.get(name) != value]
        return f"it was made with another {', '.join(others)}" if others else None


class FolderStore:
    """Feature files that are named after their videos."""

    def find(self, job: Job) -> Stored | None:
        """Raises OutputError if the output holds another video's features."""
        if not os.path.isfile(job.output):  # noqa: PTH113 (never raises)
            return None
        try:
            metadata = read_metadata(job.output)
        except FeaturesError:
            return Stored(fault="it could not be verified")
        recorded = metadata.get("source_file")
        if other := other_video(metadata, job.source) or _departed_video(recorded, job.source):
            remedy = f"Encode into another folder, or use {mention('overwrite')}."
            raise OutputError(f"{job.output} holds the features of {other}.", remedy)
        if job.live or describe_source_file(job.source) is None:
            return Stored(fault="only a local file can be told to be unchanged")
        if not is_same_file(recorded, job.source):
            return Stored(fault="its video has changed or moved")
        return Stored(metadata.get("recipe"))

    def save(self, job: Job, features: Features) -> None:
        write_features(features, job.output)


def _departed_video(recorded: Any, source: Source) -> str | None:
    """The name of the encoded video, if it has gone or changed and `source` cannot be it, moved or edited."""
    path, ours = recorded_path(recorded), describe_source_file(source)
    if path is None or (ours and ours["size_bytes"] == recorded.get("size_bytes")):
        return None
    return None if ours and os.path.realpath(ours["path"]) == os.path.realpath(path) else source_name(path)
