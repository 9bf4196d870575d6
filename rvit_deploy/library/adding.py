"""Adds one video to a library, under its caller's id."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, cast

from rvit_deploy.batch import (
    check_unchanged,
    differences,
    other_films,
    read_content,
    sample_of,
    stamp_of,
    why_misread,
)
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError, mention
from rvit_deploy.features import Features
from rvit_deploy.library.places import absolute
from rvit_deploy.library.records import RECORD, Record, derived_id, public_name, recording_time
from rvit_deploy.library.writer import LibraryWriter
from rvit_deploy.options import EncoderOptions, SourceOptions, among
from rvit_deploy.runtime import Progress
from rvit_deploy.video import (
    Source,
    describe_source_file,
    is_same_file,
    is_url,
    naming_errors,
    recorded_path,
    source_name,
)


@contextmanager
def given_or_opened(encoder: Encoder | None, options: Mapping[str, Any]) -> Iterator[Encoder]:
    """The caller's encoder, which stays open, or one that is made from the options."""
    arguments = among(EncoderOptions, options)
    if encoder is None:
        with Encoder(**arguments) as opened:
            yield opened
    elif not isinstance(encoder, Encoder):
        raise OptionError(f"{mention('encoder')} cannot be a {type(encoder).__name__}.", "Give an Encoder.")
    elif arguments:
        raise OptionError(
            f"{mention(min(arguments))} does not go with {mention('encoder')}.", "Leave one out."
        )
    else:
        yield encoder


@dataclass(frozen=True)
class Addition:
    """The arguments of `Library.add`, which have been checked."""

    library: LibraryWriter
    video_id: str | None
    tags: dict[str, str]
    recorded_utc: str | None
    progress: Progress | None

    def of_features(self, features: Features) -> str:
        self.library.prepare(features.fingerprint, features.metadata.get("model", "unnamed"))
        file, path, sample = features.metadata.get("source_file"), source_name(features.source), None
        if video := recorded_path(file):
            if why := why_misread(features.metadata, video if is_same_file(file, video) else None):
                raise FeaturesError(f"The features of {path} may be wrong, because {why}. Add the video.")
            with suppress(OSError):
                path, sample = video, sample_of(Path(video)) if is_same_file(file, video) else None
        return self._put([features], None, path, sample, recording_time(features))

    def of_video(self, source: Source, encoder: Encoder, given: Mapping[str, Any]) -> str:
        name, digest, sample = source_name(source), None, None
        encoder.pipeline.settings(among(SourceOptions, given))  # a bad option makes no library
        self.library.prepare(encoder.fingerprint, encoder.pipeline.manifest.source)
        options, path = self.library.options(among(SourceOptions, given)), name
        with ExitStack() as stack:
            if file := describe_source_file(source):
                content = read_content(video := absolute(Path(file["path"])), stamp_of(video))
                path, digest, sample = str(video), content.digest, content.sample
            elif not is_url(source):
                with naming_errors(name):
                    source = _rewindable(source, stack)
                    digest = _digest_of(source)
                path = name = Path(name).name or "<file object>"
            start = 0 if file or is_url(source) else cast(BinaryIO, source).tell()

            def rewound() -> Source:
                if not isinstance(source, str | os.PathLike):
                    source.seek(start)
                return source

            def film(**more: Any) -> Features:
                features = stored_twin(self.library, encoder, digest, options | more, path if file else None)
                if features is None:
                    features = encoder.encode(rewound(), progress=self.progress, **options | more)
                recipe = encoder.pipeline.recipe(encoder.pipeline.settings(options | more))
                return as_of(features, name, file, recipe=None if "live" in features.metadata else recipe)

            films = [film()]
            films += [film(video_stream=each) for each in other_films(films[0].metadata, rewound())]
            time = self.recorded_utc or recording_time(films[0], rewound())
        if file:
            check_unchanged(video, content.stamp)
        return self._put(films, digest, path, sample, time)

    def _put(
        self, films: list[Features], digest: str | None, path: str, sample: str | None, time: str | None
    ) -> str:
        first = films[0]
        content = digest or derived_id(hashlib.sha256(first.features.tobytes()).hexdigest(), path, time)
        # Without an id, callers whose tags differ must not replace each other's video, or an indexed one.
        video_id = self.video_id or derived_id(content, self.tags)
        if path[:1] in ("", "<"):  # as that of encode_frames, or of a file object with no name
            path = name = video_id
        else:
            name = public_name(path)
        record = partial(Record, id=video_id, added=True, digest=digest, path=path, name=name, sample=sample)
        shared: dict[str, Any] = {"tags": self.tags, "recorded_utc": self.recorded_utc or time}
        self.library.put([(record(track=track, **shared), each) for track, each in enumerate(films)])
        return video_id


def stored_twin(
    library: LibraryWriter,
    encoder: Encoder,
    digest: str | None,
    options: Mapping[str, Any],
    video: str | None,
) -> Features | None:
    """The features that the library already has of this content, with these options."""
    recipe = encoder.pipeline.recipe(encoder.pipeline.settings(options))
    for entry in library.catalog.by_digest(digest):
        if entry.recipe and not differences(entry.recipe, recipe):
            with suppress(FeaturesError):
                (features,) = library.pieces(entry, None)
                is_its_own = features.metadata.get(RECORD, {"digest": digest})["digest"] == digest
                if is_its_own and not why_misread(features.metadata, video):
                    return features
    return None


def as_of(features: Features, name: str, file: dict[str, Any] | None, **more: object) -> Features:
    """Features as those of another file, with no trace of the one that they were made from."""
    named = features.named(name)
    for key in (RECORD, "video_digest", "source_content"):
        named.metadata.pop(key, None)
    return replace(named, metadata=named.metadata | {"source_file": file} | more)


def _rewindable(source: Source, stack: ExitStack) -> BinaryIO:
    """A pipe is copied, since it is read for its checksum before it is encoded."""
    if isinstance(source, str | os.PathLike):
        source = stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
    try:
        if not isinstance(source.read(0), bytes | bytearray | memoryview):
            raise VideoError("The file object must be binary.")
        if getattr(source, "seekable", bool)():
            return source
        copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(source, copy)
    except ValueError as error:  # it is closed
        raise VideoError(str(error)) from None
    copy.seek(0)
    return cast(BinaryIO, copy)


def _digest_of(file: BinaryIO) -> str:
    start, digest = file.tell(), hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    file.seek(start)
    return digest.hexdigest()[:32]
