"""Ranks the moments of one video or of many."""

import sys
from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from rvit_deploy.errors import OptionError
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding.moments import Grounded, Moment, check_min_confidence, merit
from rvit_deploy.grounding.presets import Preset, PresetName, find_preset
from rvit_deploy.grounding.similarity import Similarity, checked, compare_pieces
from rvit_deploy.utils import check_count

PLOTTED_VIDEOS = 4


class Ranked(TypedDict):
    """Which moments a search gives."""

    top: int | None
    preset: PresetName | None
    min_confidence: float | None


@dataclass(frozen=True)
class Answer:
    query: Query
    moments: list[Moment]  # of all the videos, best first
    videos: list[Grounded]  # those that a plot may show, the same in every answer of a search


def ground(
    features: Features,
    query: Query | ArrayLike,
    *,
    preset: PresetName | None = None,
    top: int | None = None,
    min_confidence: float | None = None,
) -> list[Moment]:
    """Find the moments of one video that match a query.

    Args:
        features: The video's features.
        query: From `Encoder.encode_text` or `encode_image`, or a bare vector.
        preset: `charades`, `activitynet` or `mad`: the paper's rule for that data set, ranked by `score`.
        top: The most moments to return.
        min_confidence: Drop the moments whose confidence is lower.

    Returns:
        The moments, best first. Without `min_confidence` there is always one at least.

    Raises:
        OptionError: An argument is not valid, or `min_confidence` is given for a query with no calibration.
        FeaturesError: The features are of another model than the query.
    """
    return search_features([features], query, preset=preset, top=top, min_confidence=min_confidence)


def search_features(
    videos: Iterable[Features], query: Query | ArrayLike, **rule: Unpack[Ranked]
) -> list[Moment]:
    """The moments of all the videos, best first. `videos` may be lazy: each is needed only once."""
    if isinstance(videos, Features):
        raise OptionError("search takes several Features. For one, use ground.")
    videos = iter(videos)
    if not isinstance(query, Query):  # a bare vector has no fingerprint: at least the videos must agree
        if (first := next(videos, None)) is None:
            return []
        videos = chain([first], videos)
        query = Query(vector=np.asarray(query), fingerprint=checked(first).fingerprint)
    compared = (compare_pieces([features], [query]) for features in videos)
    return answer(compared, [query], **rule)[0].moments


def answer(
    videos: Iterable[list[Similarity]],
    queries: Sequence[Query],
    *,
    preset: PresetName | None = None,
    top: int | None = None,
    min_confidence: float | None = None,
    curves: bool = False,
) -> list[Answer]:
    """Each video comes as its similarity to each query. With `top`, memory use is bounded."""
    top = None if top is None else check_count("top", top)
    least = 0 if min_confidence is None else check_min_confidence(min_confidence, queries)
    rule, rates = find_preset(preset), set[float]()
    rankings = [Ranking(rule, top, least) for _ in queries]
    # For each query its best videos, as (-merit, place, similarity to every query).
    plotted: list[list[tuple[float, int, list[Similarity]]]] = [[] for _ in queries]
    for place, similarities in enumerate(videos):
        rates.add(similarities[0].fps)
        for ranking, best_videos, similarity in zip(rankings, plotted, similarities, strict=True):
            insort(best_videos, (-merit(ranking.add(similarity), rule), place, similarities))
            del best_videos[PLOTTED_VIDEOS * curves :]
    if rule:
        rule.warn_of_rates(rates)
    kept = {place: similarities for best_videos in plotted for _, place, similarities in best_videos}
    return [
        Answer(query, ranking.best(), [Grounded(kept[place][index], rule) for place in sorted(kept)])
        for index, (query, ranking) in enumerate(zip(queries, rankings, strict=True))
    ]


class Ranking:
    """One query's best moments so far. Of equal ones, the earlier video's comes first."""

    def __init__(self, preset: Preset | None, top: int | None, min_confidence: float = 0) -> None:
        self._preset, self._least = preset, min_confidence
        self._top = top and min(top, sys.maxsize)  # the most that islice takes
        self._moments: list[Moment] = []
        self._to_beat = -np.inf

    def add(self, similarity: Similarity) -> Moment:
        """Returns the video's best moment, whether or not it ranks."""
        moments = Grounded(similarity, self._preset).moments()
        best = next(moments)
        better = takewhile(lambda each: merit(each, self._preset) > self._to_beat, chain([best], moments))
        select = filter if self._preset else takewhile  # the default rule's come in order of confidence
        self._moments += islice(select(lambda each: (each.confidence or 0) >= self._least, better), self._top)
        if self._top and len(self._moments) >= self._top:
            self._moments = self.best()
            self._to_beat = merit(self._moments[-1], self._preset)
        return best

    def best(self) -> list[Moment]:
        return sorted(self._moments, key=lambda moment: -merit(moment, self._preset))[: self._top]
