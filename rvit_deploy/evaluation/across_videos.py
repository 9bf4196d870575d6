"""Searches all of a data set's videos for each query, and measures how well confidence tells absence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from rvit_deploy.batch import Found
from rvit_deploy.encoder import Encoder
from rvit_deploy.evaluation.annotations import Annotation
from rvit_deploy.evaluation.retrieval import Retrieved, encode_sentences, read_videos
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

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
_ELSEWHERE: Span = (-2, -1)  # stands for a moment of another video, and overlaps nothing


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
