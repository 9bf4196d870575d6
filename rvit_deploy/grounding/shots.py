"""The default grounding rule, which is set in seconds.

The video is cut into shots where its features jump, and nothing is smoothed across a cut. A moment is the
span around a peak of the evidence that gains most: from rows that match, from edges where the picture
changes, and from a length like an action's. docs/measurements.md says what the constants were
fitted on.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from rvit_deploy.features import USUAL_DISTANCE
from rvit_deploy.grounding.similarity import Scores, Similarity, moving_average
from rvit_deploy.utils import Array, Indices

# These are shares of the step between unrelated pictures. On a still camera, a much smaller step than a cut
# ends a shot too, if it is some times the steps around it: something has come into view, or has left.
_CUT, _JUMP_RATIO, _NOISE = 0.35, 8, 0.005
_STILL = 0.002  # nothing moves where most steps are under this
_SHORT_SECONDS, _LONG_SECONDS = 1, 5
# Over the root of a window's seconds: a brief look matches by chance more easily than a long one.
_DOUBT = 0.25
# The spread of unrelated queries' cosines, for a query that has no calibration.
_USUAL_SPREAD = 0.04
# A row belongs to a moment if it lies this share of the peak's height above the video's mean.
_LEVEL = 0.3
_MOST_DROP = 3  # below the peak, however low the mean is
_TOLERANCE = 0.03  # under that level, so that an unchanging video is one moment
# In matches a second. Within its own shot a moment gains this up to the first length. Past the second it
# pays as much, but never so much that a level peak is cut short.
_LENGTH_WEIGHT, _LEAST_SECONDS, _MOST_SECONDS = 0.6, 6, 10
# In seconds at the peak's height, for each unit of the step: what an edge gains, and what a moment pays for
# the part of a step within it that is over the last. A film's cuts within one scene are smaller than that.
_EDGE_SECONDS, _CROSSING_SECONDS, _NEW_SCENE = 3, 1.5, 0.7
# A sentence often names an action, which one picture seldom shows. So its moments lean toward movement.
_MOTION_WEIGHT, _LEAST_MOTION = 0.15, 0.04
_LOOK_AHEAD_SECONDS = 15
_EDGES_A_SECOND = 3  # that are tried, besides the cuts


class Shots:
    """`evidence` is each row's match, averaged within its shot over a short and a long window."""

    def __init__(self, similarity: Similarity) -> None:
        self._similarity, self._fps, breaks = similarity, similarity.fps, similarity.breaks
        self._reaches = [int(seconds * self._fps / 2) for seconds in (_SHORT_SECONDS, _LONG_SECONDS)]
        unrelated = similarity.calibration.unrelated_distance if similarity.calibration else USUAL_DISTANCE
        steps = np.clip(similarity.steps / unrelated, 0, 1)
        usual = np.exp(moving_average(np.log(steps + _NOISE), self._reaches[1], breaks))
        self._still = moving_average(steps < _STILL, self._reaches[1], breaks) > 0.5
        # These three have an entry for the edge before each row, and one for the end.
        self._walls = np.zeros(len(steps) + 1, bool)
        self._walls[0] = self._walls[-1] = self._walls[breaks] = True
        self._cuts = self._walls | np.append(steps > np.minimum(_JUMP_RATIO * usual, _CUT), True)
        self._changes = np.maximum(np.append(steps, np.float32(1)), self._cuts * np.float32(_CUT))
        self._changes[self._walls] = 1
        self._edges = np.flatnonzero(self._cuts)

        matches = similarity.matches
        self._matches = similarity.cosines / _USUAL_SPREAD if matches is None else matches
        if (subject := similarity.subject_matches) is not None:
            # A place can match a sentence by itself. So where nothing moves, its subject must match too.
            # The limit rises steeply past zero, so that a subject which is there holds nothing back.
            most = np.where(self._still, np.maximum(subject, 5 * subject), np.inf)
            self._matches = np.minimum(self._matches, most)
        # Without a calibration `score` ranks, so the evidence must be in its order.
        self.evidence = self.smooth(self._matches, _DOUBT * self._fps**0.5 * (matches is not None))

    def smooth(self, scores: Array, penalty: float = 0) -> Scores:
        short, long = (moving_average(scores, reach, self._edges[1:-1], penalty) for reach in self._reaches)
        short += long
        short /= 2
        return short

    def score(self, row: int) -> float:
        """One row of the smoothed cosines."""
        first, after = self._shot_of(row)
        windows = (slice(max(row - reach, first), min(row + reach + 1, after)) for reach in self._reaches)
        return sum(float(self._similarity.cosines[each].mean(dtype=np.float64)) for each in windows) / 2

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """The first, last and best row of each moment, best first. No two overlap."""
        evidence, cuts = self.evidence, self._cuts[1:-1]
        is_peak = evidence >= min(evidence.mean(), evidence.max())
        is_peak[1:] &= cuts | (evidence[1:] >= evidence[:-1])
        is_peak[:-1] &= cuts | (evidence[:-1] >= evidence[1:])
        peaks, walls, taken = np.flatnonzero(is_peak), self._walls.copy(), np.zeros(len(evidence), bool)
        for peak in peaks[np.argsort(-evidence[peaks], kind="stable")].tolist():
            if not taken[peak]:
                first, after = self._span(peak, walls)
                taken[first:after] = walls[first] = walls[after] = True
                yield first, after - 1, peak

    @cached_property
    def _curve(self) -> Scores:
        """What a moment's edges are placed on. Its mean is zero, and motion raises no shot as a whole."""
        firsts, lengths = self._edges[:-1], np.diff(self._edges)
        motion = np.sqrt(np.where(self._cuts, 0, self._changes)[:-1])
        motion -= np.repeat(np.add.reduceat(motion, firsts) / lengths, lengths)
        motion /= max(motion.std(), _LEAST_MOTION)
        wordiness = self._similarity.calibration.wordiness if self._similarity.calibration else 0
        scores = self._matches + _MOTION_WEIGHT * wordiness * motion
        curve = np.where(self._still, scores, moving_average(scores, self._reaches[1], self._edges[1:-1]))
        curve -= curve.mean()
        return curve

    def _span(self, peak: int, walls: Array) -> tuple[int, int]:
        """The first row of the moment around a peak, and the row after its last."""
        height = max(float(self._curve[peak]), 0)
        cost = min(_LENGTH_WEIGHT, (1 - _LEVEL) * height)
        ahead, ahead_gains = self._ends(peak, 1, walls, height, cost)
        back, back_gains = self._ends(peak, -1, walls, height, cost)
        firsts, (shot_first, shot_after) = len(self._curve) - back[:, None], self._shot_of(peak)
        in_shot = (np.minimum(ahead, shot_after) - np.maximum(firsts, shot_first)) / self._fps
        gains = back_gains[:, None] + ahead_gains
        gains += _LENGTH_WEIGHT * np.minimum(in_shot, 0 if self._still[peak] else _LEAST_SECONDS)
        gains -= cost * np.maximum((ahead - firsts) / self._fps - _MOST_SECONDS, 0)
        best_back, best_ahead = np.unravel_index(gains.argmax(), gains.shape)
        return int(firsts[best_back, 0]), int(ahead[best_ahead])

    def _ends(self, peak: int, step: int, walls: Array, height: float, cost: float) -> tuple[Indices, Scores]:
        """The edges past a peak that could end its moment, and what each gains. A `step` of -1 reverses time.

        Those are the near ones, and the best for a long moment. That one moves forward to where it gains
        most, and again from there, until it stays.
        """
        curve, walls = self._curve[::step], walls[::step]
        changes: Array = self._changes[::step]
        start, still = peak + 1 if step > 0 else len(curve) - peak, bool(self._still[peak])
        level = max(min(_LEVEL * height, self._curve[peak]), self._curve[peak] - _MOST_DROP) - _TOLERANCE

        def gains(edge: int, end: int, level: float) -> Scores:
            found = (0 if still else _EDGE_SECONDS) * height * changes[edge : end + 1].astype(np.float64)
            crossed = _CROSSING_SECONDS * height * np.maximum(changes[edge:end] - _NEW_SCENE, 0)
            found[1:] += np.cumsum((curve[edge:end] - level) / self._fps - crossed)
            return found

        def reach(edge: int, seconds: float) -> int:
            stops = walls[edge : edge + int(seconds * self._fps) + 2]
            return edge + (int(stops.argmax()) if stops.any() else len(stops) - 1)

        far = start
        while move := int(gains(far, reach(far, _LOOK_AHEAD_SECONDS), level + cost).argmax()):
            far += move
        near = changes[start : reach(start, _MOST_SECONDS) + 1] >= _CUT
        near[:: max(1, int(self._fps / _EDGES_A_SECOND))] = near[-1] = True
        places = np.append(np.flatnonzero(near), far - start)
        return start + places, gains(start, start + int(places.max()), level)[places]

    def _shot_of(self, row: int) -> tuple[int, int]:
        shot = int(np.searchsorted(self._edges, row, side="right"))
        return int(self._edges[shot - 1]), int(self._edges[shot])
