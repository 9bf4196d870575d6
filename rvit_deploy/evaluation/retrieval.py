"""Grounds every query of a data set in a folder of feature files: in its own video, or in all."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.batch import Found, find_files, match_videos
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.evaluation.annotations import Annotation
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import (
    RANKS,
    Grounded,
    Moment,
    Ranking,
    Span,
    check_min_confidence,
    compare_pieces,
    find_preset,
)
from rvit_deploy.options import FrameOptions, declared
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES, logger

_COMPARED_SETTINGS = (*declared(FrameOptions), "precision")
LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
_ELSEWHERE: Span = (-2, -1)  # stands for a moment of another video, and overlaps nothing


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


@dataclass(frozen=True, kw_only=True)
class Level:
    """What `min_confidence` does. Shares are in percent, and None where there is nothing to count."""

    min_confidence: float
    found_in_own_video: float | None  # of the queries
    found_in_other_video: float | None  # of the pairs of a query and another video
    false_hits_an_hour: float | None  # moments for each query, in an hour of other videos
    top_hit_right: float | None  # of the queries whose top hit reaches this level, as for `middle_in_window`


@dataclass(frozen=True, kw_only=True)
class AcrossVideos:
    middle_in_window: float  # percent of the queries whose top moment has its middle in a true window
    confidence: list[Level]  # empty if the bundle has no calibration


def retrieve_across(
    queries: Sequence[Annotation],
    files: dict[str, Found],
    encoder: Encoder,
    *,
    preset: str,
    min_confidence: float | None,
    progress: Callable[[int], object] = lambda videos: None,
) -> tuple[Retrieved, AcrossVideos]:
    """`min_confidence` is one more level to report."""
    vectors, rule = encode_sentences(encoder, list(queries)), find_preset(preset)
    levels = set(LEVELS) if vectors[0].calibration else set()
    if min_confidence is not None:
        levels.add(check_min_confidence(min_confidence, vectors))
    result, counts = Retrieved(ranked=[None] * len(queries)), _Counts(sorted(levels))
    rankings, read = [Ranking(rule, max(RANKS)) for _ in queries], set[str]()
    for video, features in read_videos(files, preset, result.unreadable):
        read.add(video)
        features.metadata["source"] = video
        for query, ranking, similarity in zip(
            queries, rankings, compare_pieces([features], vectors), strict=True
        ):
            ranking.add(similarity)
            if levels:
                counts.add(Grounded(similarity, rule), own=query.video == video)
        progress(1)
    tops: list[tuple[float, bool]] = []
    for index, (query, ranking) in enumerate(zip(queries, rankings, strict=True)):
        if query.video in read:
            best = ranking.best()
            result.ranked[index] = [
                (each.start_seconds, each.end_seconds) if each.video == query.video else _ELSEWHERE
                for each in best
            ]
            tops.append((best[0].confidence or 0, _is_right(best[0], query)))
    middle = 100 * sum(right for _, right in tops) / len(queries)
    return result, AcrossVideos(middle_in_window=round(middle, 2), confidence=counts.levels(tops))


class _Counts:
    """Each array has an entry for each level."""

    def __init__(self, levels: list[float]) -> None:
        self._levels = levels
        self._own, self._other, self._false_hits = np.zeros((3, len(levels)))
        self._own_pairs = self._other_pairs = self._other_hours = 0.0

    def add(self, video: Grounded, *, own: bool) -> None:
        moments = takewhile(
            lambda each: video.preset or (each.confidence or 0) >= self._levels[0], video.moments()
        )
        hits = (np.array([each.confidence for each in moments], float)[:, None] >= self._levels).sum(0)
        if own:
            self._own += hits > 0
            self._own_pairs += 1
        else:
            self._other += hits > 0
            self._false_hits += hits
            self._other_pairs += 1
            self._other_hours += len(video.similarity.cosines) / video.similarity.fps / 3600

    def levels(self, tops: list[tuple[float, bool]]) -> list[Level]:
        found = []
        for at, level in enumerate(self._levels):
            rights = [right for confidence, right in tops if confidence >= level]
            found.append(
                Level(
                    min_confidence=level,
                    found_in_own_video=_ratio(100 * self._own[at], self._own_pairs),
                    found_in_other_video=_ratio(100 * self._other[at], self._other_pairs),
                    false_hits_an_hour=_ratio(self._false_hits[at], self._other_hours),
                    top_hit_right=_ratio(100 * sum(rights), len(rights)),
                )
            )
        return found


def _ratio(part: float, whole: float) -> float | None:
    return round(float(part / whole), 2) if whole else None


def _is_right(moment: Moment, query: Annotation) -> bool:
    middle = (moment.start_seconds + moment.end_seconds) / 2
    return moment.video == query.video and any(start <= middle <= end for start, end in query.windows)
