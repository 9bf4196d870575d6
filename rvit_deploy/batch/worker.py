"""Brings feature files up to date with their videos. A run has one worker, or one in each Ray process."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OutputError, RvitError, VideoError
from rvit_deploy.features import Features, plain_array, read_pieces, write_features
from rvit_deploy.live import is_live
from rvit_deploy.options import LiveOptions, SourceOptions, as_recorded
from rvit_deploy.runtime import Progress, as_they_finish
from rvit_deploy.utils import ARRAY_SUFFIX, is_disk_fault
from rvit_deploy.video import (
    Source,
    describe_source_file,
    is_same_file,
    is_url,
    other_video,
    recorded_path,
    source_name,
)


@dataclass(frozen=True, slots=True)
class Job:
    name: str  # the source as the user gave it, without secrets
    source: Source
    output: Path


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result for one video. `name` is its source, and `output` its feature file."""

    name: str
    output: Path
    state: Literal["encoded", "imported", "skipped", "failed"]
    reason: str = ""  # why it failed, or why an output that was there did not count as finished
    frames: int = 0
    video_seconds: float = 0


def is_stream(source: Source, live: bool | None) -> bool:
    """Whether a read may block indefinitely: a camera, a pipe or a device."""
    if is_live(source, live) or not isinstance(source, str | os.PathLike):
        return True
    return not is_url(source) and os.path.exists(source) and not os.path.isfile(source)  # noqa: PTH110, PTH113


class Worker:
    """Encodes videos whose outputs are missing or stale."""

    def __init__(
        self, encoder: Encoder, options: SourceOptions, *, streaming: LiveOptions, overwrite: bool
    ) -> None:
        self._encoder, self._pipeline = encoder, encoder.pipeline
        self._options, self._streaming, self._overwrite = options, streaming, overwrite
        self._recipe = self._pipeline.recipe(self._pipeline.settings(options))

    def run(
        self, jobs: Sequence[Job], on_seconds: Callable[[float], object] = float
    ) -> Generator[Outcome, None, None]:
        """Yield each job's outcome. Raises only an error that would fail every job, such as a full disk.

        Any thread may call `on_seconds`.
        """

        attempt = partial(self._attempt, on_seconds=on_seconds)
        streams, files = list[Job](), list[Job]()
        for job in jobs:
            (streams if is_stream(job.source, self._streaming.get("live")) else files).append(job)
        for job in streams:  # in this thread, where a signal can interrupt the wait
            yield attempt(job, lambda *_: None)
        yield from as_they_finish(attempt, files, self._pipeline.decoding_threads)

    def why_other_recipe(self, recipe: dict[str, Any] | None) -> str | None:
        """How features with this recipe differ from those that this worker makes, or None."""
        theirs = as_recorded(recipe) if recipe else {}
        others = [name for name, value in self._recipe.items() if theirs.get(name) != value]
        return f"it was made with another {', '.join(others)}" if others else None

    def _attempt(self, job: Job, check_wanted: Progress, *, on_seconds: Callable[[float], object]) -> Outcome:
        reported = 0.0

        def progress(seconds: float, expected: float | None) -> None:
            nonlocal reported
            check_wanted(seconds, expected)
            on_seconds(seconds - reported)
            reported = seconds

        outcome = partial(Outcome, name=job.name, output=job.output)
        live = is_live(job.source, self._streaming.get("live"))
        try:
            stale = self._why_stale(job, live)
            if stale is None:
                return outcome(state="skipped")
            if live:
                features = Features.concatenate(
                    self._encoder.stream(job.source, **self._options, **self._streaming)
                )
            else:
                features = self._encoder.encode(job.source, progress=progress, **self._options)
            features.metadata.update(source=job.name, recipe=None if live else self._recipe)
            if not stale:
                self._why_stale(job, live)  # another run may have taken the name meanwhile
            write_features(features, job.output)
        except VideoError as error:
            return outcome(state="failed", reason=str(error))
        except (FeaturesError, OutputError) as error:
            if isinstance(error, OutputError) and is_disk_fault(error):
                raise
            return outcome(state="failed", reason=f"{job.name}: {error}")
        except (CancelledError, RvitError):
            raise
        except Exception as error:  # one strange file must not end every rerun of a library
            if os.environ.get("RVIT_DEBUG") == "1":
                raise
            return outcome(
                state="failed", reason=f"{job.name}: {error!r}. This is a bug; RVIT_DEBUG=1 shows where."
            )
        seconds = features.metadata["duration_seconds"]
        return outcome(state="encoded", reason=stale, frames=len(features), video_seconds=seconds)

    def _why_stale(self, job: Job, live: bool) -> str | None:
        """Why the output must be redone: None if it is up to date, and empty if it is absent or overwritten.

        Raises OutputError if it holds another video's features.
        """
        if self._overwrite or not os.path.isfile(job.output):  # noqa: PTH113 (never raises)
            return ""
        try:
            metadata = _verified_metadata(job.output)
        except FeaturesError:
            return "it could not be verified"
        if other := other_video(metadata, job.source) or _departed_video(
            metadata.get("source_file"), job.source
        ):
            raise OutputError(
                f"{job.output} holds the features of {other}.",
                "Encode into another folder, or use the overwrite option.",
            )
        if live or describe_source_file(job.source) is None:
            return "only a local file can be told to be unchanged"
        recipe = metadata.get("recipe")
        if not isinstance(recipe, dict):
            return "it does not record how it was made"
        if not is_same_file(metadata.get("source_file"), job.source):
            return "its video has changed or moved"
        return self.why_other_recipe(recipe)


def _departed_video(recorded: Any, source: Source) -> str | None:
    """The name of the encoded video, if it has gone or changed and `source` cannot be it, moved or edited."""
    path, ours = recorded_path(recorded), describe_source_file(source)
    if path is None or (ours and ours["size_bytes"] == recorded.get("size_bytes")):
        return None
    return None if ours and os.path.realpath(ours["path"]) == os.path.realpath(path) else source_name(path)


def _verified_metadata(path: Path) -> dict[str, Any]:
    """Raise a FeaturesError unless the whole file matches its checksums."""
    if path.suffix == ARRAY_SUFFIX:
        return plain_array.read_metadata(path)
    return deque(read_pieces(path, Features), maxlen=1)[0].metadata
