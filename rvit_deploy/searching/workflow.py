"""Searches videos, feature files and folders of either, and counts each video once."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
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
from rvit_deploy.library import EVERYTHING, Filter, Footage, LibraryReader, is_library
from rvit_deploy.utils import ARRAY_SUFFIX, SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES, logger
from rvit_deploy.video import has_changed, is_same_file, is_url, recorded_path, source_name

_OnError = Callable[[Exception], object]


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
    rule = Ranked(top=top, preset=preset, min_confidence=min_confidence)
    if not isinstance(videos, str | os.PathLike):
        return search_features(videos, query, **rule)
    if not isinstance(query, Query):
        raise OptionError("A search of files needs a Query, whose fingerprint is compared with theirs.")
    if is_library(videos):
        return LibraryReader(Path(videos)).answers([query], rule)[0].moments
    return Files(find_files(videos, SEARCHABLE_SUFFIXES)).answers([query], rule)[0].moments


def open_collection(
    sources: Sequence[str],
    options: Mapping[str, object],
    exact: bool,
    on_error: _OnError,
    where: Filter = EVERYTHING,
) -> "Files | LibraryReader":
    """A library, or videos and feature files, each once. A video is left out if its features are listed."""
    library = next(filter(is_library, sources), None)
    if library and len(sources) > 1:
        raise OptionError(f"{library} is a library. Search it alone, or index the others into it.")
    listed = [] if library else find_files(sources, VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES, unlisted=on_error)
    if encoded := library or next((each.source for each in listed if _holds_features(each)), None):
        for name in filter(options.get, ("end", "region", "start")):
            raise OptionError(f"{mention(name)} is for videos. {source_name(encoded)} is already encoded.")
    if library:
        return LibraryReader(Path(library), exact, on_error, where)
    if where != EVERYTHING:
        raise OptionError(
            "Only a library's videos have tags, folders and times to filter by. Run index first."
        )
    by_path = {os.path.abspath(each.source): each for each in listed}  # noqa: PTH100 (it folds `..`)
    covered = {path for path in by_path for suffix in SEARCHABLE_SUFFIXES if path + suffix in by_path}
    return Files([each for path, each in by_path.items() if path not in covered], on_error)


@dataclass
class Files:
    """Videos and feature files, which are searched as a `LibraryReader` is.

    Attributes:
        on_error: Is given the error of a file that cannot be read. Without it, that is raised.
        plotted: Whether answers keep their best videos' curves.
        encode: Makes the features of each of a video's films. Without it, every file is read as features.
        searched: By name and stream, what finds the file of each video that has been searched.
    """

    found: Iterable[Found]
    on_error: _OnError | None = None
    plotted: bool = False
    encode: Callable[[Found], list[Features]] | None = None
    searched: dict[tuple[str, int], list[Callable[[], Footage | None]]] = field(default_factory=dict)

    def answers(self, queries: Sequence[Query], rule: Ranked) -> list[Answer]:
        return answer(self._each_once(queries), queries, curves=self.plotted, **rule)

    def footage(self, moment: Moment) -> Footage | None:
        files = {find() for find in self.searched[moment.video, getattr(moment, "video_stream", 0)]}
        if len(files) > 1:
            raise VideoError(f"{moment.video} names several videos, so it gets no clip. Search them apart.")
        return files.pop()

    def _each_once(self, queries: Sequence[Query]) -> Iterator[list[Similarity]]:
        """Passes over a video that has been searched: through a link, in a copy or in another format."""
        seen, repeated, changed = dict[bytes, str](), [], []
        films = ((found, film) for found in self.found for film in self._compare(found, queries))
        for each, similarities in films:
            video, name = similarities[0], source_name(each.source)
            if any(seen.setdefault(key, value) != value for key, value in _identities(each, video)):
                repeated.append(name)
                continue
            recorded, settings = video.metadata.get("source_file"), video.metadata["settings"]
            if has_changed(recorded, beside=_without_suffix(each)):
                changed.append(name)
            stream = settings.get("video_stream")
            find = partial(_footage, recorded, stream, video.offset_seconds, video.fps)
            self.searched.setdefault((video.video, stream or 0), []).append(find)
            yield similarities
        if repeated:
            message = "Passed over %d files whose video had been searched, such as %s."
            logger.info(message, len(repeated), repeated[0])
        if changed:
            logger.warning(
                f"The videos of {len(changed)} feature files, such as {changed[0]}, have changed since they "
                "were encoded, so their moments may be wrong. Run encode again."
            )

    def _compare(self, found: Found, queries: Sequence[Query]) -> list[list[Similarity]]:
        """For each film. Empty, for a file that cannot be read."""
        try:
            films = [compare_pieces(pieces, queries) for pieces in self._read(found)]
        except OtherModelError as error:
            raise OtherModelError(f"{source_name(found.source)}: {error}") from error
        except (FeaturesError, VideoError) as error:
            if self.on_error is None:
                raise
            self.on_error(error)
            return []
        if _holds_features(found) and re.fullmatch("(<.*>)?", films[0][0].video):  # such as <frames>
            return [[replace(each, video=source_name(found.source)) for each in films[0]]]
        # An earlier release's features may name a URL with its secrets.
        return [
            [replace(each, video=source_name(each.video)) if is_url(each.video) else each for each in film]
            for film in films
        ]

    def _read(self, found: Found) -> list[Iterable[Features]]:
        path = found.source.partition("?")[0] if is_url(found.source) else found.source
        is_array = path.lower().endswith(ARRAY_SUFFIX)
        if self.encode and not (is_array or _holds_features(found)):
            return [[film] for film in self.encode(found)]
        if is_url(found.source):
            raise FeaturesError(f"{source_name(found.source)} holds features, and is a URL. Download it.")
        if is_array:
            raise FeaturesError(f"{found.source} has no times or fingerprint. To search, encode as npz.")
        return [read_pieces(found.source)]


def _footage(recorded: object, video_stream: int | None, offset_seconds: float, fps: float) -> Footage | None:
    if (path := recorded_path(recorded)) and is_same_file(recorded, path):
        return Footage(Path(os.path.realpath(path)), video_stream, offset_seconds, fps)
    return None


def _identities(found: Found, video: Similarity) -> Iterator[tuple[bytes, str]]:
    """Keys and values. A file repeats an earlier one that has the same key with another value."""
    metadata, settings = video.metadata, video.metadata["settings"]
    view = [settings.get("region"), settings.get("fit"), settings.get("video_stream") or 0]
    span = [metadata.get("start_utc"), round(float(video.times_seconds[0]), 3), round(video.end_seconds, 3)]
    if path := recorded_path(metadata.get("source_file")):
        yield _digest(metadata["source_file"] | {"path": os.path.realpath(path)}, view, span), found.source
        return
    yield _digest(os.path.realpath(found.source), view), found.source
    # A URL has lost its query, so two videos may share it. With no name, files must lie side by side.
    name = video.video if is_url(video.video) else _without_suffix(found)
    yield _digest(name, view, span), found.name.suffix.lower()


def _holds_features(found: Found) -> bool:
    return found.name.suffix.lower() in SEARCHABLE_SUFFIXES


def _without_suffix(found: Found) -> str:
    """The path without a feature file's suffix, which is where a video beside it would be."""
    return found.source.removesuffix(found.name.suffix) if _holds_features(found) else found.source


def _digest(*values: object) -> bytes:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=16).digest()
