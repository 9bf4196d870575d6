"""A video's match to a query over time, on a player's clock and at a size that a page can draw."""

import numpy as np

from rvit_deploy.grounding.moments import Grounded, Moment
from rvit_deploy.grounding.presets import Preset
from rvit_deploy.grounding.similarity import Similarity

_MOST_POINTS = 800


class Curve:
    """Of what ranks the moments: the confidence, or else the score."""

    def __init__(self, similarity: Similarity, preset: Preset | None) -> None:
        video, self._fps = Grounded(similarity, preset), similarity.fps
        confidences = None if preset else video.confidences
        self.measure = "score" if confidences is None else "confidence"
        self.values = video.smoothed if confidences is None else confidences
        self._times = similarity.times_seconds + similarity.offset_seconds
        self.start_seconds = float(self._times[0])
        self.end_seconds = similarity.end_seconds + similarity.offset_seconds

    def best_seconds(self, moment: Moment) -> float:
        first, after = np.searchsorted(
            self._times, np.array([moment.start_seconds, moment.end_seconds]) - 1e-6
        )
        return float(self._times[first + self.values[first : max(after, first + 1)].argmax()])

    def points(self) -> list[float | None]:
        """The highest value in each of some equal steps, so that no peak is lost. None is a gap."""
        rows = np.round((self._times - self.start_seconds) * self._fps).astype(int)
        count = min(_MOST_POINTS, rows[-1] + 1)
        highest = np.full(count, -np.inf)
        np.maximum.at(highest, rows * count // (rows[-1] + 1), self.values)
        return [round(value, 4) if value > -np.inf else None for value in highest.tolist()]
