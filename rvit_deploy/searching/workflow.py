"""Searches videos, feature files and folders of either."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from numpy.typing import ArrayLike

from rvit_deploy.batch.folders import STANDARD_INPUT, Found, Paths, find_files
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.features.reading import read_pieces
from rvit_deploy.features.results import Features, Query
from rvit_deploy.grounding.moments import Moment
from rvit_deploy.grounding.ranking import answer, search_features
from rvit_deploy.grounding.similarity import OtherModelError, Similarity, compare_pieces
from rvit_deploy.library.layout import is_library
from rvit_deploy.library.library import Library
from rvit_deploy.runtime.pipeline import Progress
from rvit_deploy.runtime.settings import SourceOptions
from rvit_deploy.searching.duplicates import Seen, named
from rvit_deploy.utils.suffixes import ARRAY_SUFFIX, SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES
from rvit_deploy.video.source.sources import is_url, source_name


def search(
    videos: Iterable[Features] | str | os.PathLike[str],
    query: Query | ArrayLike,
    *,
    preset: str | None = None,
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
    if is_library(videos):
        every = sys.maxsize if top is None else top
        return [
            *Library(videos).search(
                query, top=every, preset=preset, min_confidence=min_confidence, exact=top is None
            )
        ]
    found = find_files(videos, SEARCHABLE_SUFFIXES)
    compared = compare_sources(found, [query], lambda each: read_pieces(each.source, Features))
    return answer(compared, [query], preset=preset, top=top, min_confidence=min_confidence)[0].moments


def find_sources(sources: Paths, unlisted: Callable[[VideoError], object]) -> list[Found]:
    """The videos and feature files to search, each once. A video is left out if its features are listed."""
    by_path = {
        os.path.abspath(each.source): each  # noqa: PTH100 (it folds `..`)
        for each in find_files(sources, VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES, unlisted=unlisted)
    }
    return [
        each
        for path, each in by_path.items()
        if not any(path + suffix in by_path for suffix in SEARCHABLE_SUFFIXES)
    ]


def compare_sources(
    found: Iterable[Found],
    queries: list[Query],
    read: Callable[[Found], Iterable[Features]],
    unreadable: Callable[[Exception], object] | None = None,
) -> Iterator[list[Similarity]]:
    """Each video's similarity to each query. A source's error goes to `unreadable`, if that is given."""
    seen = Seen()
    for each in found:
        try:
            similarities = compare_pieces(read(each), queries)
        except OtherModelError as error:
            raise OtherModelError(f"{source_name(each.source)}: {error}") from error
        except (FeaturesError, VideoError) as error:
            if unreadable is None:
                raise
            unreadable(error)
        else:
            if seen.is_new(each, similarities[0]):
                yield named(each, similarities)
    seen.report()


def read_source(
    found: Found,
    encoder: Encoder,
    options: SourceOptions,
    video_progress: Callable[[str], AbstractContextManager[Progress | None]],
) -> Iterable[Features]:
    """Read a feature file in chunks, or encode a video."""
    suffix = found.name.suffix.lower()
    if suffix in SEARCHABLE_SUFFIXES | {ARRAY_SUFFIX} and is_url(found.source):
        raise FeaturesError(f"{source_name(found.source)} holds features, and is no local file. Download it.")
    if suffix == ARRAY_SUFFIX:
        raise FeaturesError(f"{found.source} has no times or fingerprint. To search, encode as npz.")
    if suffix in SEARCHABLE_SUFFIXES:
        if unused := [name for name in ("end", "region", "start") if options.get(name)]:
            raise OptionError(f"--{unused[0]} is for videos, and {found.source} is already encoded.")
        return read_pieces(found.source, Features)
    with video_progress(found.name.name) as progress:
        video = sys.stdin.buffer if found.source == STANDARD_INPUT else found.source
        return [encoder.encode(video, progress=progress, **options)]
