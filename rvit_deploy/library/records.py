"""What a library knows of a video. Its feature file records all of it, so the catalog can be built again."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PureWindowsPath
from typing import Any

from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.library.filters import checked_id, checked_tags, utc_of
from rvit_deploy.utils import utc_text
from rvit_deploy.video import (
    Source,
    VideoInput,
    VideoOptions,
    is_same_file,
    is_url,
    naming_errors,
    recorded_path,
    source_name,
)

RECORD = "library"  # its key in the metadata
DIGEST = "[0-9a-f]{32}"
_CREATION_TAGS = ("com.apple.quicktime.creationdate", "creation_time")
_EARLIEST_UTC = "1971"  # a camera whose clock was never set writes 1904 or 1970


@dataclass(frozen=True, kw_only=True)
class Record:
    """
    Attributes:
        track: Counts the films of a file that was added under one id.
        added: Whether `add` made it. Then it shares no path with another video, and is never pruned.
        digest: That of its video file, if one has been seen.
        path: Where its video was last seen, or the source that its features name.
        name: The same within the folder that was indexed. It reveals no path of this machine.
        sample: As in `Content`, if `path` is a file.
        imported: The feature file that it was copied from.
    """

    id: str
    track: int = 0
    added: bool = False
    digest: str | None = None
    path: str
    name: str
    sample: str | None = None
    imported: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    recorded_utc: str | None = None

    @property
    def file(self) -> str:
        """The name of its feature file, less the suffix."""
        return stem_of(self.id) + (f".{self.track}" if self.track else "")

    @property
    def place(self) -> str | None:
        """What the catalog lists its video's files under."""
        return f"+{stem_of(self.id)}" if self.added else self.digest


@dataclass(frozen=True, kw_only=True)
class Entry(Record):
    """One feature file in the catalog.

    Attributes:
        key: Names it in the vector index. No key is used twice.
        shard: The file of the index that may hold its spans. It does once `indexed` is set.
        staged: The name that its file has until it is put in place.
        stamp: Its file's, when that was last found whole.
        start_seconds, end_seconds: The encoded span, as a player shows it.
        offset_seconds: What a player shows at the first decoded frame.
        video_stream: The one that was asked for. None is the first film.
        video_streams: How many its video has.
        from_file: Whether a video file was encoded, and not a camera or a URL.
        reader_version: 0 for a release that recorded none.
    """

    key: int = 0
    shard: int | None = None
    indexed: bool = False
    staged: str | None = None
    stamp: str | None = None
    fps: float
    start_seconds: float
    end_seconds: float
    offset_seconds: float
    start_utc: str | None
    video_stream: int | None
    video_streams: int
    from_file: bool
    reader_version: int
    recipe: dict[str, Any] | None

    @property
    def record(self) -> Record:
        return Record(**{name: getattr(self, name) for name in Record.__dataclass_fields__})


def stem_of(video_id: str) -> str:
    """An id as a file's name. A digest stays as it is, and any other text gets a longer one."""
    if re.fullmatch(DIGEST, video_id):
        return video_id
    return hashlib.sha256(video_id.encode(errors="surrogatepass")).hexdigest()


def derived_id(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def entry_of(record: Record, first: Features, last: Features) -> Entry:
    """From the first and the last piece of its features."""
    metadata, start = first.metadata, float(first.times_seconds[0])
    try:
        video = metadata.get("video") or {}
        offset = float(video.get("offset_seconds", 0))
        return Entry(
            **vars(record),
            fps=first.fps,
            start_seconds=start + offset,
            end_seconds=(first if "duration_seconds" in metadata else last).end_seconds + offset,
            offset_seconds=offset,
            start_utc=_camera_time(first),
            video_stream=metadata["settings"].get("video_stream"),
            video_streams=int(video.get("video_streams", 1)),
            from_file=recorded_path(metadata.get("source_file")) is not None,
            reader_version=int(video.get("reader_version", 0)),
            recipe=metadata.get("recipe") and dict(metadata["recipe"]),
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise FeaturesError(f"Cannot read what the features of {record.path} record: {error}.") from error


def record_in(features: Features, file: str) -> Record:
    """That of one of the library's own files. One of format 1 has none, and is named by a digest."""
    metadata = features.metadata
    try:
        if RECORD in metadata:
            record = Record(**metadata[RECORD])
            checked_id(record.id), checked_tags(record.tags)
        else:
            path = recorded_path(metadata.get("source_file")) or source_name(features.source)
            digest = metadata.get("video_digest", file)
            time = recording_time(features)
            record = Record(id=file, digest=digest, path=path, name=public_name(path), recorded_utc=time)
        if record.file != file:
            raise ValueError("it has been renamed")
    except (TypeError, ValueError) as error:
        raise FeaturesError(f"The feature file {file} is not one of this library: {error}.") from error
    return record


def public_name(source: str) -> str:
    """A source's name, without the folders of this machine."""
    if is_url(source):
        return source_name(source)
    path = PureWindowsPath(source)  # which takes either slash
    return path.name if path.anchor or ".." in path.parts else source


def recording_time(features: Features, source: Source | None = None) -> str | None:
    """Its camera's clock, else its container's creation time, else its file's modification time."""
    if time := _camera_time(features):
        return time
    file = features.metadata.get("source_file")
    if source is None and (path := recorded_path(file)) and is_same_file(file, path):
        source = path
    if source is not None and (time := _creation_time(source)):
        return time
    with suppress(KeyError, OSError, OverflowError, TypeError, ValueError):
        if file:
            return utc_text(file["modified_ns"] / 1e9)
        if isinstance(name := getattr(source, "name", None), str):  # an open file
            status = os.fstat(source.fileno())  # type: ignore[union-attr]
            return utc_text(status.st_mtime) if os.path.samestat(status, os.stat(name)) else None  # noqa: PTH116
    return None


def _camera_time(features: Features) -> str | None:
    if not (began := features.metadata.get("start_utc")):
        return None
    try:
        return utc_text(datetime.fromisoformat(began).timestamp() + float(features.times_seconds[0]))
    except (OverflowError, TypeError, ValueError) as error:
        raise FeaturesError(f"Cannot read the times that {features.source} records: {error}.") from error


def _creation_time(source: Source) -> str | None:
    with suppress(VideoError), naming_errors(""):
        video = VideoInput(source, VideoOptions())
        with video.container as container:
            stated = {
                key.lower(): value for key, value in (video.stream.metadata | container.metadata).items()
            }
        for tag in _CREATION_TAGS:
            with suppress(OptionError):
                if (time := utc_of(tag, stated.get(tag))) and time > _EARLIEST_UTC:
                    return time
    return None
