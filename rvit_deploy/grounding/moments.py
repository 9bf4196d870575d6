"""The moments of one video with their confidence, by the default rule or by one of the paper's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.features import Query
from rvit_deploy.grounding import presets
from rvit_deploy.grounding.presets import Preset
from rvit_deploy.grounding.shots import Shots
from rvit_deploy.grounding.similarity import Scores, Similarity
from rvit_deploy.utils import Array, check_number, utc_text

WEAK = 0.5  # a hit under this is marked
_SLOPE = 2
_MOST_POINTS = 800


@dataclass(frozen=True)
class Moment:
    """A span of a video that matches a query.

    Attributes:
        video: The video's source, as it was given to `encode`.
        start_seconds, end_seconds: The span, as a player shows it.
        score: The smoothed cosine at the moment's best frame.
        confidence: From 0 to 1, and comparable between queries. Under 0.5 a hit is weak. None if the query
            is a bare vector, or comes from a bundle of format 1.
        start_utc, end_utc: The span in ISO 8601, if the video is a camera's.
    """

    video: str
    start_seconds: float
    end_seconds: float
    score: float
    confidence: float | None = None
    start_utc: str | None = None
    end_utc: str | None = None


@dataclass(frozen=True)
class StreamMoment(Moment):
    """One in another film of a file than its first, such as a second lens."""

    video_stream: int | None = None


def is_weak(moment: Moment) -> bool:
    return moment.confidence is not None and moment.confidence < WEAK


def merit(moment: Moment, preset: Preset | None) -> float:
    """What moments are ranked by, highest first."""
    return moment.score if preset or moment.confidence is None else moment.confidence


@dataclass(eq=False)
class Grounded:
    """One video under one rule. With no preset, that is the default rule."""

    similarity: Similarity
    preset: Preset | None

    def moments(self) -> Iterator[Moment]:
        """Best first, and at least one. Each costs time only when it is taken."""
        if self.preset is None:
            for first, last, peak in self._shots.spans():
                yield self._moment(first, last, self._shots.score(peak), slice(peak, peak + 1))
            return
        firsts, lasts, peaks = presets.runs(self.smoothed, self.preset, self.similarity.breaks)
        for at in np.argsort(-peaks, kind="stable"):
            yield self._moment(firsts[at], lasts[at], float(peaks[at]), slice(firsts[at], lasts[at] + 1))

    @cached_property
    def smoothed(self) -> Scores:
        """Each row's smoothed cosine."""
        if self.preset is None:
            return self._shots.smooth(self.similarity.cosines)
        return presets.smooth(self.similarity.cosines, self.preset.window, self.similarity.breaks)

    @property
    def confidences(self) -> Scores | None:
        """Each row's confidence, if that ranks the moments: under the default rule, with a calibration."""
        return None if self.preset or self.similarity.matches is None else confidence_of(self._shots.evidence)

    @cached_property
    def _shots(self) -> Shots:
        return Shots(self.similarity)

    def _moment(self, first: int, last: int, score: float, best: slice) -> Moment:
        video, confidence, utc = self.similarity, None, list[str]()
        after = min(float(video.times_seconds[last]) + 1 / video.fps, video.end_seconds)
        span = float(video.times_seconds[first]), after
        if video.matches is not None:
            confidence = float(confidence_of(self._shots.evidence[best].max()))
        if began := video.metadata.get("start_utc"):
            utc = [utc_text(datetime.fromisoformat(began).timestamp() + seconds) for seconds in span]
        start, end = (seconds + video.offset_seconds for seconds in span)
        moment = Moment(video.video, start, end, score, confidence, *utc)
        stream = video.metadata["settings"].get("video_stream")
        return StreamMoment(**vars(moment), video_stream=stream) if stream else moment


def confidence_of(evidence: Array | float) -> Array:
    """`evidence` is a match that is averaged over time, as in `shots.py`."""
    confidence: Array = np.exp(-np.logaddexp(0, -_SLOPE * evidence))
    return confidence


def check_min_confidence(value: object, queries: Iterable[Query]) -> float:
    least = check_number("min_confidence", value, 0, 1)
    if not all(query.calibration for query in queries):
        raise OptionError(
            "This query has no confidence, since it is a bare vector or its bundle has no calibration.",
            f"Export the bundle again, which keeps its features valid, or omit {mention('min_confidence')}.",
        )
    return least


class Curve:
    """What ranks a video's moments, over time: the confidence, or else the score."""

    def __init__(self, similarity: Similarity, preset: Preset | None) -> None:
        video, self._fps = Grounded(similarity, preset), similarity.fps
        confidences = video.confidences
        self.measure = "score" if confidences is None else "confidence"
        self.values = video.smoothed if confidences is None else confidences
        self._times = similarity.times_seconds + similarity.offset_seconds
        self.start_seconds = float(self._times[0])
        self.end_seconds = similarity.end_seconds + similarity.offset_seconds

    def best_seconds(self, moment: Moment) -> float:
        first, after = np.searchsorted(self._times, [moment.start_seconds - 1e-6, moment.end_seconds - 1e-6])
        return float(self._times[first + self.values[first : max(after, first + 1)].argmax()])

    def points(self) -> list[float | None]:
        """The highest value in each of some equal steps, so that no peak is lost. None is a gap."""
        rows = np.round((self._times - self.start_seconds) * self._fps).astype(int)
        count = min(_MOST_POINTS, rows[-1] + 1)
        highest = np.full(count, -np.inf)
        np.maximum.at(highest, rows * count // (rows[-1] + 1), self.values)
        return [round(value, 4) if value > -np.inf else None for value in highest.tolist()]
