"""Searches videos, feature files and folders of either, and counts each video once."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from numpy.typing import ArrayLike

from rvit_deploy.batch import Found, find_files
from rvit_deploy.errors import FeaturesError, OptionError, VideoError, mention
from rvit_deploy.features import Features, Query, read_pieces
from rvit_deploy.grounding import (
    Answer,
    Moment,
    OtherModelError,
    PresetName,
    Ranked,
    Similarity,
    answer,
    compare_pieces,
    search_features,
)
from rvit_deploy.library import Footage, LibraryReader, is_library
from rvit_deploy.utils import ARRAY_SUFFIX, SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES, logger
from rvit_deploy.video import has_changed, is_same_file, is_url, recorded_path, source_name


def search(
    videos: Iterable[Features] | str | os.PathLike[str],
    query: Query | ArrayLike,
    *,
    preset: PresetName | None = None,
    top: int | None = None,
    min_confidence: float | None = None,
) -> list[Moment]:
    """Find the moments of several videos that match a query.

    Args:
        videos: Features, which may be lazy; or the path of a feature file, a folder of them or a library.
        query: From `Encoder.encode_text` or `encode_image`. With Features, a bare vector will do.
        preset: `charades`, `activitynet` or `mad`: the paper's rule for that data set, ranked by `score`.
        top: The most moments to return.
        min_confidence: Drop the moments whose confidence is lower.

    Returns:
        The moments of all the videos, best first.

    Raises:
        OptionError: An argument is not valid, or `min_confidence` is given for a query with no calibration.
        FeaturesError: A file cannot be read, or its features are of another model than the query.
        VideoError: The folder holds no feature file, or cannot be listed.
    """
    if not isinstance(videos, str | os.PathLike):
        return search_features(videos, query, preset=preset, top=top, min_confidence=min_confidence)
    if not isinstance(query, Query):
        raise OptionError("A search of files needs a Query, whose fingerprint is compared with theirs.")
    found: Files | LibraryReader
    found = (
        LibraryReader(Path(videos), exact=top is None)
        if is_library(videos)
        else Files(find_files(videos, SEARCHABLE_SUFFIXES))
    )
    return found.answers([query], Ranked(top=top, preset=preset, min_confidence=min_confidence))[0].moments


def open_collection(
    sources: Sequence[str],
    options: Mapping[str, object],
    *,
    exact: bool,
    on_error: Callable[[Exception], object],
    plotted: bool,
) -> "Files | LibraryReader":
    """A library, or videos and feature files, each once. A video is left out if its features are listed."""
    encoded = list(filter(is_library, sources))
    if encoded and len(sources) > 1:
        raise OptionError(f"{encoded[0]} is a library. Search it alone, or index the others into it.")
    listed = [] if encoded else find_files(sources, VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES, unlisted=on_error)
    by_path = {os.path.abspath(each.source): each for each in listed}  # noqa: PTH100 (it folds `..`)
    found = [
        each
        for path, each in by_path.items()
        if not any(path + suffix in by_path for suffix in SEARCHABLE_SUFFIXES)
    ]
    for source in encoded or [
        each.source for each in found if each.name.suffix.lower() in SEARCHABLE_SUFFIXES
    ]:
        for name in filter(options.get, ("end", "region", "start")):
            raise OptionError(f"{mention(name)} is for videos, and {source_name(source)} is already encoded.")
    if encoded:
        return LibraryReader(Path(encoded[0]), exact=exact, on_error=on_error)
    return Files(found, on_error=on_error, plotted=plotted)


@dataclass
class Files:
    """Videos and feature files, which are searched as a `LibraryReader` is.

    Attributes:
        on_error: Is given the error of a file that cannot be read. Without it, that is raised.
        plotted: Whether answers keep their best videos' curves.
        encode: Makes a video's features. Without it, every file is read as features.
        counting: Wraps the files, as a progress bar does.
    """

    found: list[Found]
    on_error: Callable[[Exception], object] | None = None
    plotted: bool = False
    encode: Callable[[Found], Features] | None = None
    counting: Callable[[list[Found]], Iterable[Found]] = iter
    searched: dict[str, set[Footage | None]] = field(default_factory=dict)  # the files behind each name

    def answers(self, queries: Sequence[Query], rule: Ranked) -> list[Answer]:
        return answer(self._compare(queries), queries, curves=self.plotted, **rule)

    def with_curves(self, answers: list[Answer], rule: Ranked) -> list[Answer]:
        return answers

    def footage(self, moment: Moment) -> Footage | None:
        if len(self.searched[moment.video]) > 1:
            raise VideoError(f"{moment.video} names several videos, so it gets no clip. Search them apart.")
        return next(iter(self.searched[moment.video]))

    def _compare(self, queries: Sequence[Query]) -> Iterator[list[Similarity]]:
        seen = Seen()
        for each in self.counting(self.found):
            try:
                similarities = compare_pieces(self._read(each), queries)
            except OtherModelError as error:
                raise OtherModelError(f"{source_name(each.source)}: {error}") from error
            except (FeaturesError, VideoError) as error:
                if self.on_error is None:
                    raise
                self.on_error(error)
            else:
                if seen.is_new(each, similarities[0]):
                    first, *_ = similarities = named(each, similarities)
                    self.searched.setdefault(first.video, set()).add(_footage_of(first))
                    yield similarities
        seen.report()

    def _read(self, found: Found) -> Iterable[Features]:
        suffix = found.name.suffix.lower()
        if self.encode and suffix not in SEARCHABLE_SUFFIXES | {ARRAY_SUFFIX}:
            return [self.encode(found)]
        if is_url(found.source):
            raise FeaturesError(
                f"{source_name(found.source)} holds features, and is no local file. Download it."
            )
        if suffix == ARRAY_SUFFIX:
            raise FeaturesError(f"{found.source} has no times or fingerprint. To search, encode as npz.")
        return read_pieces(found.source, Features)


def _footage_of(video: Similarity) -> Footage | None:
    recorded = video.metadata.get("source_file")
    if not (path := recorded_path(recorded)) or not is_same_file(recorded, path):
        return None
    stream = video.metadata["settings"].get("video_stream")
    return Footage(Path(os.path.realpath(path)), stream, video.offset_seconds, video.fps)


def named(found: Found, similarities: list[Similarity]) -> list[Similarity]:
    """Replace a placeholder video name, such as <frames>, with the name of the feature file."""
    name = similarities[0].video
    if found.name.suffix.lower() in SEARCHABLE_SUFFIXES and re.fullmatch("(<.*>)?", name):
        return [replace(each, video=source_name(found.source)) for each in similarities]
    return similarities


class Seen:
    """Detects a video that has already been searched: through a link, in a copy or in another format."""

    def __init__(self) -> None:
        self._files: set[bytes] = set()
        self._formats: dict[bytes, str] = {}
        self._repeated: list[str] = []
        self._changed: list[str] = []

    def is_new(self, found: Found, video: Similarity) -> bool:
        if not self._add(found, video):
            self._repeated.append(found.source)
            return False
        if has_changed(video.metadata.get("source_file"), beside=_without_suffix(found)):
            self._changed.append(found.source)
        return True

    def report(self) -> None:
        if self._repeated:
            logger.info(
                "Passed over %d files whose video had been searched, such as %s.",
                len(self._repeated),
                source_name(self._repeated[0]),
            )
        if self._changed:
            logger.warning(
                "The videos of %d feature files, such as %s, have changed since they were encoded, so their "
                "moments may be wrong. Run encode again.",
                len(self._changed),
                source_name(self._changed[0]),
            )

    def _add(self, found: Found, video: Similarity) -> bool:
        metadata, settings = video.metadata, video.metadata["settings"]
        view = [
            settings.get("region"),
            settings.get("fit"),
            settings.get("video_stream") or 0,
            metadata.get("start_utc"),
            round(float(video.times_seconds[0]), 3),
            round(video.end_seconds, 3),
        ]
        path, before = recorded_path(metadata.get("source_file")), len(self._files)
        if path:
            self._files.add(_digest(metadata["source_file"] | {"path": os.path.realpath(path)}, view))
            return len(self._files) > before
        self._files.add(_digest(os.path.realpath(found.source)))
        # A URL has lost its query, so two videos may share it. With no name, files must lie side by side.
        key = _digest(video.video if is_url(video.video) else _without_suffix(found), view)
        suffix = sys.intern(found.name.suffix.lower())
        return len(self._files) > before and self._formats.setdefault(key, suffix) == suffix


def _without_suffix(found: Found) -> str:
    """The path without a feature file's suffix, which is where a video beside it would be."""
    searchable = found.name.suffix.lower() in SEARCHABLE_SUFFIXES
    return found.source.removesuffix(found.name.suffix) if searchable else found.source


def _digest(*values: object) -> bytes:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=16).digest()
