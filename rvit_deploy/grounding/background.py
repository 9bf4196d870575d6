"""Judges a row against what one camera usually shows. docs/measurements.md has its figures."""

import math
from collections import deque
from statistics import median

import numpy as np

from rvit_deploy.features import Query
from rvit_deploy.utils import Floats

# Evidence is in log odds, and is the lesser of two. First: how far the match is over a line. A sentence that
# shares a word with something small in the usual scene is the commonest false alarm. So it needs more than a
# word does, unless its subject is in view. When the whole picture changes, its line falls again.
_MATCH_SLOPE = 2
_WORD_LINE, _SUBJECT_LINE, _SENTENCE_LINE = 0.2, 0.4, 1.25
_NEW_PICTURE, _NEW_PICTURE_LINE = (0.5, 0.75), -1.3  # in shares of the distance between unrelated pictures
# Second: the match's rise over the background's, so that the empty scene never fires however well it matches.
_RISE_SLOPE, _EVEN_RISE = 10, 0.4
# A picture's rise is this many times the share of the way to a perfect match.
_PICTURE_RISE, _LEAST_HEADROOM = 4 / 3, 0.25
# What is in view from the start never rises. So at first a match fires by itself, if an empty scene seldom
# gives as much. A sentence may name the place, and needs more than a word. A word that moves needs least.
_OPENING_SLOPE, _OPENING_WORD, _OPENING_SENTENCE, _OPENING_MOVING_WORD = 4, 1, 2.25, 0.2
_MOVING = 0.03  # of the distance between unrelated pictures


class Background:
    """The median match and the mean feature of the latest `rows` rows that it was given."""

    def __init__(self, rows: int) -> None:
        self._matches: deque[float] = deque(maxlen=rows)
        self._feature: Floats = np.zeros(1, np.float32)
        self.level: float | None = None

    def add(self, match: float, feature: Floats) -> None:
        self._matches.append(match)
        self._feature = self._feature + (feature - self._feature) / len(self._matches)  # older rows fade
        self.level = median(self._matches)

    def __len__(self) -> int:
        return len(self._matches)

    def distance(self, feature: Floats) -> float:
        if self.level is None:
            return 0
        return 1 - float(feature @ self._feature) / max(math.sqrt(self._feature @ self._feature), 1e-6)


class Judge:
    """Turns one query's match into evidence."""

    def __init__(self, query: Query) -> None:
        assert query.calibration
        self._calibration = query.calibration
        self._perfect = float(query.calibration.matches(query.vector[None] / np.linalg.norm(query.vector))[0])

    def evidence(
        self, match: float, distance: float, level: float | None, *, opening: bool, subject_shown: bool
    ) -> float:
        """`distance` and `level` are the background's. `opening` is whether that is only a moment's."""
        calibration, evidence = self._calibration, -math.inf
        change = min(distance / calibration.unrelated_distance, 1)
        if opening and calibration.bank:
            word = _OPENING_MOVING_WORD if change > _MOVING else _OPENING_WORD
            evidence = _OPENING_SLOPE * (match - word - calibration.wordiness * (_OPENING_SENTENCE - word))
        if level is None:
            return evidence
        rise = match - level
        if not calibration.bank:
            # One from the same camera matches the empty scene almost perfectly, which leaves little to gain.
            rise *= _PICTURE_RISE / max(self._perfect - level, _LEAST_HEADROOM)
        line = _WORD_LINE + calibration.wordiness**0.5 * (
            (_SUBJECT_LINE if subject_shown else _SENTENCE_LINE) - _WORD_LINE
        )
        strength = match - float(
            np.interp(change, _NEW_PICTURE, (line, _NEW_PICTURE_LINE * calibration.wordiness))
        )
        return max(evidence, min(_MATCH_SLOPE * strength, _RISE_SLOPE * (rise - _EVEN_RISE)))
