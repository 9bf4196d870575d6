"""Ranks the moments of one video or of many."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rvit_deploy.arrays import Array, Floats, Indices
from rvit_deploy.errors import FeaturesError, OptionError
from rvit_deploy.features import GAP_STEPS, Features, Query
from rvit_deploy.grounding import watershed
from rvit_deploy.grounding.presets import PRESETS, Preset, choose_preset
from rvit_deploy.validation import check_choice, check_count

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Moment:
    """`score` is the highest smoothed cosine in the span, so it compares across the videos of a search."""

    video: str
    start_seconds: float
    end_seconds: float
    score: float


@dataclass(frozen=True, kw_only=True)
class Similarity:
    """A query's cosine to each frame of a video: all that a search keeps of its features."""

    video: str
    times_seconds: Array
    cosines: Floats
    fps: float
    end_seconds: float
    metadata: dict[str, Any]

    @property
    def breaks(self) -> Indices:
        """The rows that follow a gap."""
        return np.flatnonzero(np.diff(self.times_seconds) > GAP_STEPS / self.fps) + 1


@dataclass(frozen=True, kw_only=True)
class Grounded:
    similarity: Similarity
    smoothed: watershed.Scores
    threshold: float
    moments: list[Moment]  # best first


@dataclass(frozen=True, kw_only=True)
class Answer:
    query: Query
    moments: list[Moment]  # of all the videos, best first
    videos: list[Grounded]


def ground(
    features: Features, query: Query | ArrayLike, *, preset: str | None = None, top: int | None = None
) -> list[Moment]:
    """The moments of one video that match the query, best first."""
    return search([features], query, preset=preset, top=top)


def search(
    videos: Iterable[Features], query: Query | ArrayLike, *, preset: str | None = None, top: int | None = None
) -> list[Moment]:
    """The moments of all the videos, best first. `videos` may be lazy: each is needed only once."""
    if isinstance(videos, Features):
        raise OptionError("search takes several Features. For one, use ground.")
    videos = iter(videos)
    if not isinstance(query, Query):  # a bare vector has no fingerprint: at least the videos must agree
        if (first := next(videos, None)) is None:
            return []
        videos = chain([first], videos)
        query = Query(vector=np.asarray(query), fingerprint=_checked(first).fingerprint)
    return answer_queries(videos, [query], preset=preset, top=top)[0].moments


def answer_queries(
    videos: Iterable[Features], queries: Sequence[Query], *, preset: str | None, top: int | None
) -> list[Answer]:
    """Ground several queries in one pass over the videos."""
    top = None if top is None else check_count("top", top)
    if preset is not None:
        check_choice("preset", preset, PRESETS)
    similarities: list[list[Similarity]] = [[] for _ in queries]
    for features in videos:
        for found, query in zip(similarities, queries, strict=True):
            found.append(compare(_checked(features), query))
    rule = settle_preset(preset, similarities[0])
    answers = []
    for found, query in zip(similarities, queries, strict=True):
        grounded = [find_moments(similarity, rule, top) for similarity in found]
        answers.append(Answer(query=query, moments=rank(grounded, top), videos=grounded))
    return answers


def _checked(features: Features) -> Features:
    if not isinstance(features, Features):
        raise OptionError(
            f"Grounding takes Features, not {type(features).__name__}. Use Features.load on a file."
        )
    return features


def compare(features: Features, query: Query) -> Similarity:
    if features.fingerprint != query.fingerprint:
        raise FeaturesError(
            f"The features of {features.source or 'this video'} come from another model "
            f"({features.metadata.get('model', 'unnamed')}, {features.fingerprint}) than the query "
            f"({query.fingerprint}). Use the bundle that made them, or encode the video again."
        )
    vector, size = np.asarray(query), features.features.shape[1]
    if vector.shape != (size,) or vector.dtype.kind not in "fiu" or not 0 < np.linalg.norm(vector) < np.inf:
        raise OptionError(
            f"The query must be one finite, non-zero vector of {size} numbers, such as "
            f"encoder.encode_text([...])[0], and not {vector.dtype} of shape {vector.shape}."
        )
    return Similarity(
        video=features.source,
        times_seconds=features.times_seconds,
        cosines=features.features @ (vector / np.linalg.norm(vector)).astype(np.float32),
        fps=features.fps,
        end_seconds=features.end_seconds,
        metadata=features.metadata,
    )


def settle_preset(name: str | None, similarities: list[Similarity]) -> Preset:
    if name is None:
        return choose_preset(len(each.cosines) / each.fps for each in similarities)
    preset = PRESETS[name]
    if rates := {each.fps for each in similarities} - {preset.fps}:
        logger.warning(
            "The %s preset is for %g frames a second, not %g: its window of %d frames covers another time.",
            name,
            preset.fps,
            min(rates),
            preset.window,
        )
    return preset


def find_moments(similarity: Similarity, preset: Preset, top: int | None) -> Grounded:
    times, step, breaks = similarity.times_seconds, 1 / similarity.fps, similarity.breaks
    smoothed = watershed.smooth(similarity.cosines, preset.window, breaks)
    level = watershed.threshold(smoothed, preset)
    first, last, peaks = watershed.runs(smoothed, level, breaks)
    ends = np.minimum(times[last] + step, similarity.end_seconds)
    best = np.argsort(-peaks, kind="stable")[:top]
    moments = [
        Moment(similarity.video, float(times[first[i]]), float(ends[i]), float(peaks[i])) for i in best
    ]
    return Grounded(similarity=similarity, smoothed=smoothed, threshold=level, moments=moments)


def rank(videos: Iterable[Grounded], top: int | None) -> list[Moment]:
    return sorted((moment for video in videos for moment in video.moments), key=lambda m: -m.score)[:top]
