"""Grounds every query of a data set in a folder of feature files."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from rvit_deploy.batch import Found, find_files, match_videos
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.evaluation.annotations import Annotation
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import RANKS, Grounded, Span, compare_pieces, find_preset
from rvit_deploy.options import FrameOptions, declared
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES

logger = logging.getLogger(__name__)

_COMPARED_SETTINGS = (*declared(FrameOptions), "precision")


@dataclass(frozen=True, kw_only=True)
class Retrieved:
    ranked: list[list[Span] | None]  # for each query, best first; None if its video has no features
    unreadable: list[str] = field(default_factory=list)


def find_features(folder: Path, queries: Sequence[Annotation]) -> dict[str, Found]:
    """The feature file of each video that has one, in the folder or below it."""
    remedy = f"Make it with: rvit-deploy encode VIDEOS -o {folder}"
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise FeaturesError(f"{folder} is not a folder of feature files. {remedy}")
    try:
        found = find_files([str(folder.absolute())], VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES)
    except VideoError as error:
        if error.__cause__:  # it could not be listed, as opposed to being empty
            raise
        found = []
    files = [each for each in found if each.name.suffix.lower() in SEARCHABLE_SUFFIXES]
    if not files:
        raise FeaturesError(f"{folder} holds no .npz or .parquet feature file. {remedy}")
    return match_videos({query.video for query in queries}, files)


def retrieve(
    queries: Sequence[Annotation],
    files: dict[str, Found],
    encoder: Encoder,
    *,
    preset: str,
    progress: Callable[[int], object] = lambda queries: None,
) -> Retrieved:
    """Ground each query in its own video."""
    by_video: dict[str, list[int]] = defaultdict(list)
    for index, query in enumerate(queries):
        by_video[query.video].append(index)
    result, rule = Retrieved(ranked=[None] * len(queries)), find_preset(preset)
    for video, features in read_videos(files, preset, result.unreadable):
        vectors = encode_sentences(encoder, [queries[index] for index in by_video[video]])
        for index, similarity in zip(by_video[video], compare_pieces([features], vectors), strict=True):
            moments = islice(Grounded(similarity, rule).moments(), max(RANKS))
            result.ranked[index] = [(moment.start_seconds, moment.end_seconds) for moment in moments]
        progress(len(vectors))
    return result


def read_videos(
    files: dict[str, Found], preset: str, unreadable: list[str]
) -> Iterator[tuple[str, Features]]:
    """One video's features at a time. An unreadable file is logged and listed, and stops nothing."""
    settings_of_files, rates = [], set[float]()
    for video, file in sorted(files.items()):
        try:
            features = Features.load(file.source)
        except FeaturesError as error:
            logger.error("%s", error)
            unreadable.append(file.source)
        else:
            settings_of_files.append((file.source, features.metadata["settings"]))
            rates.add(features.fps)
            yield video, features
    _warn_of_settings(settings_of_files)
    if rule := find_preset(preset):
        rule.warn_of_rates(rates)


def _warn_of_settings(settings_of_files: list[tuple[str, dict[str, Any]]]) -> None:
    """Warn if the files were encoded with mixed settings, or only in part, since both distort the recall."""
    first_with: dict[str, dict[Any, str]] = defaultdict(dict)  # by setting, then by its value
    for file, settings in settings_of_files:
        for name in _COMPARED_SETTINGS:
            if isinstance(value := settings.get(name), str | int | float):
                first_with[name].setdefault(value, file)
    for name, files in first_with.items():
        if len(files) > 1:
            cases = " and ".join(f"{value} in {file}" for value, file in list(files.items())[:2])
            logger.warning("The figures mix settings: %s is %s. Encode all alike.", name, cases)
    if cut := [file for file, used in settings_of_files if used.get("start") or used.get("end") is not None]:
        logger.warning(
            "%s was encoded with --start or --end, so windows outside them miss. Files like it: %d.",
            cut[0],
            len(cut),
        )


def encode_sentences(encoder: Encoder, queries: list[Annotation]) -> list[Query]:
    try:
        return encoder.encode_text([query.sentence for query in queries])
    except OptionError as error:
        if len(queries) == 1:
            raise queries[0].line.error(str(error)) from None
    return [vector for query in queries for vector in encode_sentences(encoder, [query])]  # finds its line
